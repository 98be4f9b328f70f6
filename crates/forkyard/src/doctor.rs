//! `forkyard doctor`: whether this host can run its nodes, and how to mend what it lacks.
//!
//! A check does what a node would do, with the node's own code, and leaves running nodes alone. Like
//! a first start, it makes the bucket and the guests' image if they are missing.

mod clock;
mod finding;
mod host;
mod node;
mod sealing;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use forkyard_tls::Role;

use crate::node::config::{AnyConfig, CONFIG_FILE, HOST_FOLDER, STORE_ENV_FILE, read_variables};
use finding::{Finding, Report};

const KEY_ID: &str = "AWS_ACCESS_KEY_ID";

#[derive(clap::Args)]
pub struct Options {
    /// A node's config, or a host's folder from `forkyard init` [default: /etc/forkyard; if that has
    /// none, the host is checked as a worker's]
    #[arg(long, value_name = "PATH")]
    config: Option<PathBuf>,
    /// Also fail unless each node is running and ready
    #[arg(long)]
    ready: bool,
    /// Print the findings as one JSON array
    #[arg(long)]
    json: bool,
}

/// Call this before any thread is started, since it sets environment variables.
pub fn run(options: Options) -> anyhow::Result<ExitCode> {
    let path = options.config.clone().unwrap_or(HOST_FOLDER.into());
    let files = config_files(&path, options.config.is_some() || options.ready)?;
    let credentials = files.first().and_then(|file| load_credentials(file));
    crate::node::logging::init("doctor".to_owned());
    let mut report = Report::new(options.json);
    crate::block_on(examine(&files, credentials, options.ready, &mut report))?;
    _ = writeln!(io::stdout(), "{}", report.conclusion());
    Ok(if report.has_failures() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn config_files(path: &Path, needs_one: bool) -> anyhow::Result<Vec<PathBuf>> {
    if needs_one && !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let files = Role::ALL.map(|role| path.join(role.as_str()).join(CONFIG_FILE));
    // A file that this user may not look at stays in the list, and is reported when it is read.
    let files = Vec::from_iter(files.into_iter().filter(|file| file.try_exists().unwrap_or(true)));
    anyhow::ensure!(
        !needs_one || !files.is_empty(),
        "{} has no ROLE/{CONFIG_FILE}; name a node's config, or one host's folder",
        path.display()
    );
    Ok(files)
}

/// Sets in this process the variables that the systemd units give to the node of that config.
fn load_credentials(config: &Path) -> Option<Finding> {
    let config = std::path::absolute(config).ok().filter(|it| it.ends_with(CONFIG_FILE))?;
    let file = Some(config.ancestors().nth(2)?.join(STORE_ENV_FILE)).filter(|it| it.exists())?;
    let remedy = "Run this as root, and write each line as NAME='value'.";
    let variables = match read_variables(&file) {
        Ok(variables) => variables,
        Err(error) => return Some(Finding::error("credentials", &error, remedy)),
    };
    let text = std::fs::read_to_string(&file).unwrap_or_default();
    if let Some((number, problem)) = (1..).zip(text.lines()).find_map(systemd_incompatibility) {
        let found = format!("line {number} of {} has {problem}", file.display());
        return Some(Finding::fail("credentials", found, "Take that out."));
    }
    let is_in_file = variables.iter().any(|(name, _)| name == KEY_ID);
    if !is_in_file && std::env::var_os(KEY_ID).is_some() {
        let found = format!("{KEY_ID} is set in this shell, but not in {}", file.display());
        let remedy = "Put the key in that file, or unset it to see what a node would.";
        return Some(Finding::warn("credentials", found, remedy));
    }
    Some(match dotenvy::from_path_override(&file) {
        Ok(()) => Finding::ok("credentials", format!("{} in {}", variables.len(), file.display())),
        Err(error) => Finding::error("credentials", &error, remedy),
    })
}

/// Finds syntax in a line that a shell accepts, and that systemd reads differently.
fn systemd_incompatibility((number, line): (usize, &str)) -> Option<(usize, &'static str)> {
    let problem = match line.trim() {
        line if line.trim_start_matches('\u{feff}').starts_with('#') => return None,
        line if line.starts_with('\u{feff}') => "a byte-order mark, and systemd skips such lines",
        line if line.starts_with("export ") => "`export`, and systemd skips such lines",
        line if line.contains(" #") => "a comment, which systemd takes for part of the value",
        _ => return None,
    };
    Some((number, problem))
}

async fn examine(
    files: &[PathBuf],
    credentials: Option<Finding>,
    ready: bool,
    report: &mut Report,
) {
    report.about("host");
    report.extend(credentials);
    report.extend([clock::check_synchronised(), host::open_files()]);
    if files.is_empty() {
        host::for_sandboxes(None, report).await;
    }
    for file in files {
        report.about(&file.display().to_string());
        match AnyConfig::read(file) {
            Ok(config) => node::examine(&config, ready, report).await,
            Err(error) => {
                let remedy = "Correct the file. If it may not be read, run this as root.";
                report.add(Finding::error("config", &error, remedy));
            }
        }
    }
}
