//! The files of a multipart form, in bounded memory.
//!
//! Multer buffers all that its input has ready, and all of a part's headers however long they are.
//! So it is given a chunk only when it cannot go on without one.

use std::io;
use std::pin::pin;
use std::task::Poll;

use bytes::Bytes;
use futures::channel::mpsc;
use futures::stream::{self, BoxStream, StreamExt};
use multer::Multipart;

/// The most bytes that may pass with no file contents among them.
const MAX_HEADER_BYTES: usize = 1 << 20;

type Chunks<'a> = BoxStream<'a, io::Result<Bytes>>;

pub struct Form<'a> {
    parser: Multipart<'static>,
    feeder: Feeder<'a>,
}

struct Feeder<'a> {
    body: Chunks<'a>,
    parser_input: mpsc::UnboundedSender<io::Result<Bytes>>,
}

impl<'a> Form<'a> {
    pub fn new(content_type: &str, body: Chunks<'a>) -> multer::Result<Self> {
        let (parser_input, chunks) = mpsc::unbounded();
        let parser = Multipart::new(chunks, multer::parse_boundary(content_type)?);
        Ok(Self { parser, feeder: Feeder { body, parser_input } })
    }

    /// The next file's name and contents.
    pub async fn next_file(&mut self) -> io::Result<Option<(Option<String>, Chunks<'_>)>> {
        while let Some(mut field) = self.feeder.drive(self.parser.next_field()).await? {
            if field.name() != Some("file") {
                while self.feeder.drive(field.chunk()).await?.is_some() {}
                continue;
            }
            let name = field.file_name().map(unescape);
            let state = (field, &mut self.feeder);
            let contents = stream::try_unfold(state, |(mut field, feeder)| async {
                let chunk = feeder.drive(field.chunk()).await?;
                Ok(chunk.map(|chunk| (chunk, (field, feeder))))
            });
            return Ok(Some((name, contents.boxed())));
        }
        Ok(None)
    }
}

impl Feeder<'_> {
    async fn drive<T>(&mut self, step: impl Future<Output = multer::Result<T>>) -> io::Result<T> {
        let mut step = pin!(step);
        let mut fed = 0;
        while fed <= MAX_HEADER_BYTES {
            if let Poll::Ready(result) = futures::poll!(&mut step) {
                return result.map_err(io::Error::other);
            }
            let Some(chunk) = self.body.next().await.transpose()? else {
                self.parser_input.close_channel();
                return step.await.map_err(io::Error::other);
            };
            fed += chunk.len();
            let _ = self.parser_input.unbounded_send(Ok(chunk));
        }
        Err(io::Error::other(format!("a part's headers are over {MAX_HEADER_BYTES} bytes")))
    }
}

/// Undoes what the SDKs' HTTP libraries do to a filename.
fn unescape(name: &str) -> String {
    name.replace("%22", "\"").replace("%0A", "\n").replace("%0D", "\r").replace("\\\\", "\\")
}
