//! A worker's checks and the template's build, on the host, where apt has a route.
//!
//! They run in a child process, which a signal can end at once and whole.

use std::io::{self, Seek};
use std::process::{Command, ExitCode};
use std::time::Duration;

use forkyard_model::Accelerator;
use forkyard_worker::Config;

use super::error::{Error, cannot};
use super::processes::Processes;
use crate::node;

/// Under a working KVM a guest boots in about a second. A failure is not remembered, so each start
/// of `dev` waits this long again.
const TRY_KVM_FOR: Duration = Duration::from_secs(10);

/// Chooses for a region whose accelerator was not named: KVM if a guest boots under it, and
/// otherwise TCG.
pub async fn choose_accelerator(
    worker: &Config,
    processes: &mut Processes,
) -> Result<Accelerator, Error> {
    let mut worker = Config { cpu_baseline: None, ..worker.clone() };
    // An old image is not rebuilt here, because a slow mirror would be mistaken for a slow KVM.
    worker.image.max_age_days = 0;
    let under = |accelerator| Config { accelerator, ..worker.clone() };
    // The run under TCG builds the image, and reports every fault of the host that is not KVM's.
    run(&under(Accelerator::Tcg), processes).await?;
    match check(&under(Accelerator::Kvm), Some(TRY_KVM_FOR), processes).await {
        Ok(()) => Ok(Accelerator::Kvm),
        Err(Error::Preflight(why)) => {
            tracing::warn!("guests are emulated, which is slow and no security boundary: {why}");
            Ok(Accelerator::Tcg)
        }
        Err(error) => Err(error),
    }
}

pub async fn run(worker: &Config, processes: &mut Processes) -> Result<(), Error> {
    check(worker, None, processes).await
}

/// Runs the checks in a child process. The child writes its progress to standard error, and its
/// reason for refusing the host to standard output.
async fn check(
    worker: &Config,
    deadline: Option<Duration>,
    processes: &mut Processes,
) -> Result<(), Error> {
    let check = async {
        let mut refusal = tempfile::tempfile()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("preflight").arg(serde_json::to_string(worker)?).stdout(refusal.try_clone()?);
        command.args(deadline.map(|it| it.as_secs().to_string()));
        processes.spawn("preflight", command)?;
        let (_, status) = processes.next_exit().await;
        refusal.rewind()?;
        io::Result::Ok((status, io::read_to_string(refusal)?))
    };
    match check.await.map_err(cannot("check this host"))? {
        (status, _) if status.success() => Ok(()),
        (status, refusal) if refusal.is_empty() => {
            Err(Error::Preflight(format!("the check of this host ended early ({status})")))
        }
        (_, refusal) => Err(Error::Preflight(refusal.trim_end().to_owned())),
    }
}

/// The hidden `preflight` command, which is the child process of [`check`].
pub async fn serve(config: &str, seconds: Option<u64>) -> ExitCode {
    node::logging::init("dev".to_owned());
    let deadline = seconds.map_or(Duration::MAX, Duration::from_secs);
    let refusal = match serde_json::from_str(config) {
        Ok(config) => {
            let check = forkyard_worker::preflight(&config, node::EMBEDDED);
            match tokio::time::timeout(deadline, check).await {
                Ok(Ok(())) => return ExitCode::SUCCESS,
                Ok(Err(error)) => forkyard_rpc::chain(&error),
                Err(_) => format!("no guest booted under {} in {deadline:?}", config.accelerator),
            }
        }
        Err(error) => format!("the argument is not a worker's config: {error}"),
    };
    println!("{refusal}");
    ExitCode::FAILURE
}
