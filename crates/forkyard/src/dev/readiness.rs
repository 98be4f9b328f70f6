//! Waiting until the region can take a sandbox on any of its workers.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use forkyard_model::TemplateName;
use forkyard_rpc::Leader;
use forkyard_tls::{Credentials, Expected};
use tokio::sync::oneshot;

use super::error::{Error, cannot};
use super::folder::Folder;
use super::region::Region;

/// The deadline is long enough to boot `base` under emulation on a busy machine.
const DEADLINE: Duration = Duration::from_secs(600);
const POLL: Duration = Duration::from_millis(50);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const REPORT_EVERY: Duration = Duration::from_secs(5);

/// Something to wait for, and the node whose log would explain its absence.
struct Step {
    awaited: String,
    node: String,
    probe: Probe,
}

enum Probe {
    /// The page answers 200.
    Page(String),
    BaseTemplate,
}

pub async fn wait(region: &Region, folder: &Folder) -> Result<(), Error> {
    let steps = steps(region);
    let gateway = region.gateway.config.role.clone();
    let namespace = region.gateway.host.namespace().clone();
    let (sender, receiver) = oneshot::channel();
    // The probes run on a thread inside the region's network, since control's port must not be open
    // on the host.
    std::thread::spawn(move || {
        let follow = || {
            forkyard_sys::namespace::enter(namespace.as_fd())?;
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(first_timed_out(steps, &gateway))
        };
        _ = sender.send(follow());
    });
    let watched = receiver.await.map_err(cannot("watch the region start"))?;
    match watched.map_err(cannot("watch the region start"))? {
        None => Ok(()),
        Some(Step { awaited, node, .. }) => {
            let last_lines = folder.last_lines(&node);
            Err(Error::NotReady { awaited, seconds: DEADLINE.as_secs(), node, last_lines })
        }
    }
}

fn steps(region: &Region) -> Vec<Step> {
    let page = |node: &String, address: SocketAddr, path: &str| Step {
        awaited: node.clone(),
        node: node.clone(),
        probe: Probe::Page(format!("http://{address}{path}")),
    };
    let controls = &region.controls;
    let gateway = &region.gateway;
    let workers = &region.workers;
    let mut steps = Vec::new();
    steps.extend(controls.iter().map(|c| page(&c.name, c.config.metrics_listen, "/metrics")));
    steps.push(page(&gateway.name, gateway.config.metrics_listen, "/readyz"));
    steps.push(Step {
        awaited: "the base template to be booted and stored".to_owned(),
        node: region.first_worker().name.to_string(),
        probe: Probe::BaseTemplate,
    });
    steps.extend(workers.iter().map(|w| page(&w.name, w.config.metrics_listen, "/readyz")));
    steps
}

/// Follows the steps in order, and returns the one at which the deadline passed.
async fn first_timed_out(
    steps: Vec<Step>,
    gateway: &forkyard_gateway::Config,
) -> Result<Option<Step>, Box<dyn std::error::Error + Send + Sync>> {
    let http = reqwest::Client::builder().no_proxy().timeout(REQUEST_TIMEOUT);
    // The pages are plain HTTP, and a bare machine may have no root certificates to load.
    let http = http.tls_certs_only([]).build()?;
    let credentials = Credentials::load(&gateway.node_certificate, Expected::GATEWAY)?;
    let leader = Leader::new(&gateway.controls, &credentials)?;
    let is_there = async |probe: &Probe| match probe {
        Probe::Page(url) => http.get(url).send().await.is_ok_and(|page| page.status().is_success()),
        Probe::BaseTemplate => {
            leader.region(()).await.is_ok_and(|r| r.templates.contains(&TemplateName::base()))
        }
    };
    let started = Instant::now();
    let mut reported = Instant::now();
    for step in steps {
        while !is_there(&step.probe).await {
            if started.elapsed() > DEADLINE {
                return Ok(Some(step));
            }
            if reported.elapsed() > REPORT_EVERY {
                tracing::info!("waiting for {} ({} s)", step.awaited, started.elapsed().as_secs());
                reported = Instant::now();
            }
            tokio::time::sleep(POLL).await;
        }
    }
    Ok(None)
}
