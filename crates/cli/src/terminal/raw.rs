//! Handing the user's terminal to a program in a sandbox, and taking it back.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result};
use forkyard_agent_protocol::envd::PtySize;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

/// Leaves the alternate screen, shows the cursor, and turns off mouse reports, bracketed paste,
/// application keys and colours.
const PLAIN: &str = "\x1b[?1047l\x1b[?25h\x1b[?1000;1002;1003;1006;2004;1l\x1b>\x1b[0m\r\n";

/// While a `RawMode` lives, every key is passed on as it is typed. Dropping it restores the
/// terminal's settings.
pub struct RawMode {
    before: Termios,
    left_tidy: bool,
}

impl RawMode {
    pub fn enter() -> Result<Self> {
        let before = tcgetattr(io::stdin()).context("cannot read the terminal's settings")?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw).context("cannot set up the terminal")?;
        Ok(Self { before, left_tidy: false })
    }

    /// Leaves raw mode after a program that exited, and so had its chance to turn off what it had
    /// turned on.
    pub fn leave_tidy(mut self) {
        self.left_tidy = true;
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.before);
        if !self.left_tidy && io::stderr().is_terminal() {
            _ = io::stderr().write_all(PLAIN.as_bytes());
        }
    }
}

pub fn size() -> PtySize {
    match tcgetwinsize(io::stdin()) {
        Ok(size) if size.ws_col > 0 && size.ws_row > 0 => {
            PtySize { cols: size.ws_col, rows: size.ws_row }
        }
        _ => PtySize { cols: 80, rows: 24 },
    }
}
