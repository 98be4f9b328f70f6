//! `logs`.

use anyhow::Result;
use forkyard_agent_protocol::envd;
use forkyard_agent_protocol::logs::{Line, Stream};
use forkyard_model::SandboxId;
use futures::TryStreamExt;

use crate::options::Shared;
use crate::terminal::{print, printable};

const MAX_TIME_CHARS: usize = 40;

#[derive(clap::Args)]
pub struct Logs {
    /// The sandbox whose commands to show
    id: SandboxId,
    /// Go on showing them as they come
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    shared: Shared,
}

/// Output comes in pieces that end anywhere, and from several commands at once.
#[derive(Default)]
struct Transcript {
    /// The process and stream whose line has been begun and not ended.
    open: Option<(u32, Stream)>,
}

impl Logs {
    pub async fn run(self) -> Result<()> {
        let guest = self.shared.api()?.open(&self.id, envd::DEFAULT_USER).await?;
        let mut lines = guest.logs(self.follow).await?;
        let mut transcript = Transcript::default();
        let end = loop {
            match lines.try_next().await {
                Ok(Some(line)) => self.shared.report(&line, || transcript.add(&line))?,
                end => break end,
            }
        };
        print(transcript.close())?;
        if self.follow { Err(guest.disconnect_cause().await) } else { end.map(drop) }
    }
}

impl Transcript {
    fn add(&mut self, Line { time, pid, stream, text }: &Line) -> String {
        let (mark, is_output) = match stream {
            Stream::Start => ('$', false),
            Stream::Stdout => ('|', true),
            Stream::Stderr => ('!', true),
            Stream::End => ('=', false),
        };
        // The time is cut short, since the guest chooses it and it is repeated on each line.
        let time = printable(&time.chars().take(MAX_TIME_CHARS).collect::<String>());
        let mut shown = String::new();
        for piece in text.split_inclusive('\n') {
            if self.open != Some((*pid, *stream)) {
                shown += self.close();
                shown += &format!("{time} {pid:>5} {mark} ");
                self.open = Some((*pid, *stream));
            }
            let columns = piece.trim_end_matches(['\r', '\n']).split('\t');
            shown += &columns.map(printable).collect::<Vec<_>>().join("\t");
            if piece.ends_with('\n') || !is_output {
                shown += self.close();
            }
        }
        shown
    }

    fn close(&mut self) -> &'static str {
        self.open.take().map_or("", |_| "\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_time_is_not_repeated_whole() {
        let time = "T".repeat(1000);
        let text = "\n".repeat(1000);
        let shown = Transcript::default().add(&Line { time, pid: 7, stream: Stream::Stdout, text });
        assert!(shown.len() < 100 * 1000);
    }

    #[test]
    fn pieces_are_joined_into_lines_that_a_terminal_does_not_obey() {
        let mut transcript = Transcript::default();
        let shown = [
            (7, Stream::Start, "make"),
            (7, Stream::Stdout, "one\r\ntw"),
            (7, Stream::Stdout, "o\t\x1b[2J"),
            (8, Stream::Stderr, "other\n"),
            (7, Stream::End, "exit status 0"),
        ]
        .map(|(pid, stream, text)| {
            transcript.add(&Line { time: "T".into(), pid, stream, text: text.into() })
        });
        assert_eq!(
            shown.concat(),
            "T     7 $ make\nT     7 | one\nT     7 | two\t\\u{1b}[2J\nT     8 ! other\n\
             T     7 = exit status 0\n"
        );
    }
}
