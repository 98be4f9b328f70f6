//! `/build`: one step of a template's build.

use std::io;

use forkyard_agent_protocol::build::{
    self, Description, MAX_REQUEST_BYTES, REVISION, Report, Step,
};
use forkyard_agent_protocol::envd::{Base64, RpcError};
use futures::{StreamExt, TryStreamExt, stream};
use http_body_util::BodyExt;
use tokio::io::{AsyncBufReadExt, AsyncReadExt};
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::connect::{Messages, invalid};
use super::{Api, Request};
use crate::build::Builder;

pub async fn step(api: &Api, request: Request) -> Result<Messages<Report>, RpcError> {
    let mut body =
        StreamReader::new(request.into_body().into_data_stream().map_err(io::Error::other));
    let mut line = Vec::new();
    (&mut body).take(MAX_REQUEST_BYTES).read_until(b'\n', &mut line).await.map_err(invalid)?;
    let build::Request { step, as_root, proxies } =
        serde_json::from_slice(&line).map_err(invalid)?;
    if step == Step::Describe {
        let description =
            Description { revision: REVISION, config: api.commands.defaults().config() };
        return Ok(stream::iter([Ok(Report::Described(description))]).boxed());
    }
    let takes_an_archive = matches!(step, Step::Layer | Step::Copy { .. } | Step::Unpack { .. });

    let (echo, mut output) = mpsc::channel(4);
    let Api { users, commands, startup, .. } = api.clone();
    let builder = Builder { users, commands, startup, as_root, proxies, echo: Some(echo) };
    let done = builder.run_step(step, SyncIoBridge::new(body));
    if takes_an_archive {
        // A proxy on the way may stop sending a request once it has been answered.
        return Ok(stream::iter([done.await.map(Report::Done)]).boxed());
    }
    let done = tokio::spawn(done);
    let output = stream::poll_fn(move |context| output.poll_recv(context));
    let done = stream::once(async { done.await.map_err(invalid)?.map(Report::Done) });
    Ok(output.map(|bytes| Ok(Report::Output(Base64(bytes)))).chain(done).boxed())
}
