//! A worker's checks and the template's build, on the host, where apt has a route.
//!
//! They run in a child process, which a signal can end at once and whole. A thread that saw only
//! its probe being killed might live to remember that KVM does not work.

use std::io::{self, Seek};
use std::process::{Command, ExitCode};

use super::error::{Error, cannot};
use super::processes::Processes;
use crate::node;

/// The parent's side. Progress goes to standard error, and a refusal comes back on standard output.
pub async fn run(worker: &forkyard_worker::Config, processes: &mut Processes) -> Result<(), Error> {
    let check = async {
        let mut refusal = tempfile::tempfile()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("preflight").arg(serde_json::to_string(worker)?).stdout(refusal.try_clone()?);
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

/// The child's side.
pub async fn serve(config: &str) -> ExitCode {
    node::logging::init("dev".to_owned());
    let refusal = match serde_json::from_str(config) {
        Ok(config) => match forkyard_worker::preflight(&config, node::EMBEDDED).await {
            Ok(()) => return ExitCode::SUCCESS,
            Err(error) => forkyard_rpc::chain(&error),
        },
        Err(error) => format!("the argument is not a worker's config: {error}"),
    };
    println!("{refusal}");
    ExitCode::FAILURE
}
