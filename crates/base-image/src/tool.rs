//! Running the host's programs.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::Error;

/// A `PATH` of the system's own programs only, whatever the caller has put ahead of them.
pub const PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";
/// The only variables that apt inherits. Any other could leak into the image.
const INHERITED: [&str; 5] = ["APT_CONFIG", "ftp_proxy", "http_proxy", "https_proxy", "no_proxy"];
const QUOTED_LINES: usize = 20;

pub fn is_installed(tool: &str) -> bool {
    which::which_in(tool, Some(PATH), "/").is_ok()
}

pub fn require(tool: &'static str, package: &'static str) -> Result<(), Error> {
    is_installed(tool).then_some(()).ok_or(Error::MissingTool { tool, package })
}

/// A command with a clean environment, which dies with the calling thread.
pub fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", PATH).env("LC_ALL", "C").stdin(Stdio::null());
    command.envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
    forkyard_sys::namespace::die_with_parent(&mut command);
    command
}

/// Runs `command` for its standard output.
pub fn output(what: &'static str, command: &mut Command) -> Result<String, Error> {
    let output = command.output().map_err(|source| Error::Spawn { what, source })?;
    if !output.status.success() {
        let last_lines = last_lines(&output.stderr[..]);
        return Err(Error::Tool { what, status: output.status, last_lines });
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Runs `command`, logging its progress as it goes, and returns the last lines that it wrote.
pub fn run(what: &'static str, mut command: Command) -> Result<String, Error> {
    let run = move || {
        let (reader, writer) = io::pipe()?;
        let mut child = command.stdout(writer.try_clone()?).stderr(writer).spawn()?;
        // The command owns the pipe's writing ends, so the reader sees no end until it is dropped.
        drop(command);
        let last_lines = last_lines(BufReader::new(reader));
        Ok((child.wait()?, last_lines))
    };
    let (status, last_lines) = run().map_err(|source| Error::Spawn { what, source })?;
    if status.success() { Ok(last_lines) } else { Err(Error::Tool { what, status, last_lines }) }
}

fn last_lines(output: impl BufRead) -> String {
    let mut last = VecDeque::new();
    for line in output.split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line).trim_end().to_owned();
        // Stages end in dots; mmdebstrap's other notes are about its own workings.
        match line.strip_prefix("I: ").and_then(|note| note.strip_suffix("...")) {
            Some(stage) => tracing::info!("base template: {stage}"),
            None => tracing::debug!("{line}"),
        }
        if last.len() == QUOTED_LINES {
            last.pop_front();
        }
        last.push_back(line);
    }
    Vec::from(last).join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_quotes_the_last_lines_of_both_streams() {
        let mut failing = command("sh");
        failing.args(["-c", r"seq 100; printf 'no \377 space\n' >&2; exit 3"]);
        let message = run("the tool", failing).unwrap_err().to_string();
        assert!(message.starts_with("the tool failed (exit status: 3). Its last lines:\n82\n"));
        assert!(message.ends_with("100\nno \u{fffd} space"), "{message}");
    }

    #[test]
    fn a_missing_tool_names_its_package() {
        require("sh", "dash").unwrap();
        let message = require("absent-tool", "its-package").unwrap_err().to_string();
        assert!(message.contains("install the package `its-package`"), "{message}");
    }
}
