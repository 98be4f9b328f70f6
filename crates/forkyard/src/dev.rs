//! `forkyard dev`: a whole region on one machine, each node a process in a network of its own.
//!
//! This process owns the region's folder, its namespaces and the relays into them, and is the
//! parent or subreaper of every other process. It ends them all before it returns. If it is killed
//! instead, the kernel kills the nodes and frees the namespaces, and only the folder is left.

mod error;
mod folder;
mod options;
pub mod preflight;
mod processes;
mod readiness;
mod region;
mod store_route;

use std::convert::Infallible;
use std::io::{self, Write};
use std::net::Ipv4Addr;

use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::{bootstrap, node};
use error::{Error, cannot};
use folder::Folder;
pub use options::Options;
use processes::Processes;
use region::Region;
use store_route::StoreRoute;

pub async fn run(options: Options) -> Result<(), Error> {
    node::logging::init("dev".to_owned());
    if !rustix::process::geteuid().is_root() {
        return Err(Error::NotRoot);
    }
    node::raise_open_file_limit();
    let stop = stop_signal().map_err(cannot("handle signals"))?;
    let mut processes = Processes::new().map_err(cannot("supervise processes"))?;
    let api = TcpListener::bind((Ipv4Addr::LOCALHOST, options.port)).await;
    let api = api.map_err(|source| Error::Port { port: options.port, source })?;
    let mut folder = Folder::lock(&options.dir)?;

    let outcome = tokio::select! {
        biased;
        () = stop => Ok(()),
        Err(error) = serve(&options, api, &mut folder, &mut processes) => Err(error),
    };
    let removed = folder.remove_ready_files();
    let ended = processes.end_all().await;
    forkyard_worker::clear_abandoned_jails();
    outcome.and(ended).and(removed)
}

async fn serve(
    options: &Options,
    api: TcpListener,
    folder: &mut Folder,
    processes: &mut Processes,
) -> Result<Infallible, Error> {
    let identity = folder.identity(options)?;
    let store = options.store.clone().unwrap_or_else(|| folder.default_store());
    let route = StoreRoute::to(&store, options.offline)?;
    // A store on a server is checked before the template's long build. A store in a folder is made
    // only after that build, so that a failed preflight leaves no folder behind.
    if !store.is_folder() {
        store.prepare().await?;
    }
    let port = api.local_addr().map_err(cannot("find the API's port"))?.port();
    let mut region = Region::lay_out(options, folder, &identity, &store, port).await?;
    if options.accelerator.is_none() && options.firecracker.is_none() {
        let chosen = preflight::choose_accelerator(region.first_worker(), processes).await?;
        region.workers.iter_mut().for_each(|worker| worker.config.role.accelerator = chosen);
    }
    preflight::run(region.first_worker(), processes).await?;
    if store.is_folder() {
        store.prepare().await?;
    }

    folder.persist(&identity)?;
    let roots = options.tls.then(|| folder.certify_site(options.domain())).transpose()?;
    let address = region.start(api, route, folder, processes).await?;
    let url = format!("{}://{address}", if options.tls { "https" } else { "http" });
    tokio::select! {
        ready = readiness::wait(&region, folder) => ready?,
        (node, status) = processes.next_exit() => {
            return Err(Error::NodeEnded { last_lines: folder.last_lines(&node), node, status });
        }
    }
    let mut variables =
        bootstrap::client_variables(&url, &identity.api_key, options.domain(), port);
    variables += &bootstrap::keys_variable(&folder.sealing_keys());
    variables.extend(roots.as_deref().map(bootstrap::trust_variables));
    let env = folder.write_ready_files(region.started_nodes(), &variables)?;
    let ready = format!("The region is ready at {url}. To use it, run: . {}", env.display());
    _ = writeln!(io::stdout(), "{ready}");

    loop {
        let (node, status) = processes.next_exit().await;
        let log = folder.log_path(&node);
        tracing::warn!("{node} ended ({status}) and is not restarted; see {}", log.display());
    }
}

/// Catches the signals from this call on, and completes at the first.
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
        tracing::info!("stopping the region");
    })
}
