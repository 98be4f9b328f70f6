//! An answer that is a JSON value a line.

use std::io;
use std::marker::PhantomData;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use reqwest::Response;
use serde::de::DeserializeOwned;
use tokio_util::codec::{FramedRead, LinesCodec, LinesCodecError};
use tokio_util::io::StreamReader;

use super::MAX_SMALL_BODY_BYTES;

pub struct JsonLines<T> {
    lines: FramedRead<StreamReader<BoxStream<'static, io::Result<Bytes>>, Bytes>, LinesCodec>,
    item: PhantomData<T>,
}

impl<T: DeserializeOwned> JsonLines<T> {
    pub(super) fn new(response: Response) -> Self {
        let body = StreamReader::new(response.bytes_stream().map_err(io::Error::other).boxed());
        let codec = LinesCodec::new_with_max_length(MAX_SMALL_BODY_BYTES);
        Self { lines: FramedRead::new(body, codec), item: PhantomData }
    }

    pub async fn next(&mut self) -> Result<Option<T>> {
        loop {
            return match self.lines.next().await {
                Some(Ok(line)) if line.trim().is_empty() => continue,
                Some(Ok(line)) => serde_json::from_str(&line).context("the answer is malformed"),
                Some(Err(LinesCodecError::Io(_))) => bail!("the answer broke off"),
                Some(Err(_)) => bail!("a line of the answer is implausibly long"),
                None => Ok(None),
            };
        }
    }
}
