//! Log lines on standard error, each naming its node.

use std::fmt;
use std::io::{self, IsTerminal};

use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

/// A target matches by prefix, so `forkyard` covers every crate of the workspace. openraft logs
/// errors for as long as a peer is away, which is routine.
const DEFAULT_FILTER: &str = "warn,forkyard=info,fuser=error,openraft=off";

pub fn init(node: String) {
    let set = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
    let filter = set("RUST_LOG").unwrap_or_else(|| DEFAULT_FILTER.to_owned());
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(filter.trim()))
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal() && set("NO_COLOR").is_none())
        .with_timer(LinePrefix { node })
        .with_target(false)
        // The subscriber would report a closed terminal on that same terminal, and panic.
        .log_internal_errors(false)
        .init();
}

/// Writes the time and the node's name at the start of a line. A span could not carry the name into
/// spawned tasks.
struct LinePrefix {
    node: String,
}

impl FormatTime for LinePrefix {
    fn format_time(&self, line: &mut Writer<'_>) -> fmt::Result {
        SystemTime.format_time(line)?;
        write!(line, " {}", self.node)
    }
}
