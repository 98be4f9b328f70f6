//! Sandboxes' stories, their events as they happen, and what has been used.

use anyhow::{Context, Result};
use forkyard_api_types::{Story, StoryLine, Usage};
use forkyard_model::SandboxId;
use futures::{Stream, TryStreamExt};
use reqwest::Method;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;

use super::{Answer, Api, MAX_SMALL_BODY_BYTES, NOT_A_GATEWAY};
use crate::terminal::note;

/// With `all`, each of these methods asks as an operator, about any team.
impl Api {
    pub async fn story(&self, id: &SandboxId, all: bool) -> Result<Vec<Answer<StoryLine>>> {
        let mut pages = Vec::new();
        let mut before = None;
        loop {
            let request = self.request(Method::GET, &path(all, &format!("/sandboxes/{id}/story")));
            let Answer::<Story> { fields: page, mut json } =
                self.call(request.query(&[("before", &before)])).await?;
            before = page.lines.first().filter(|_| page.omitted > 0).map(|line| line.at);
            for absent in &page.unreachable {
                note(&format!("{absent} did not answer, so lines may be missing"));
            }
            pages.push(serde_json::from_value::<Vec<_>>(json["lines"].take())?);
            if before.is_none() {
                return Ok(pages.into_iter().rev().flatten().collect());
            }
        }
    }

    /// A `None` in the stream stands for events that were missed.
    pub async fn follow_events(
        &self,
        all: bool,
    ) -> Result<impl Stream<Item = Result<Option<Answer<StoryLine>>>>> {
        let request = self.keyless(Method::GET, &path(all, "/events"));
        let body = self.send(request.header("x-api-key", &self.key)).await?.bytes_stream();
        let body = StreamReader::new(body.map_err(std::io::Error::other));
        let lines = FramedRead::new(body, LinesCodec::new_with_max_length(MAX_SMALL_BODY_BYTES));
        Ok(lines.map_err(anyhow::Error::new).try_filter_map(async |line| {
            Ok(match line.strip_prefix("data: ") {
                None => None,
                Some("{}") => Some(None),
                Some(json) => Some(serde_json::from_str(json).context(NOT_A_GATEWAY)?),
            })
        }))
    }

    pub async fn usage(&self, id: Option<&SandboxId>, all: bool) -> Result<Vec<Answer<Usage>>> {
        let of = id.map(|id| format!("/sandboxes/{id}")).unwrap_or_default();
        let request = self.request(Method::GET, &path(all, &format!("{of}/usage")));
        match id {
            None if all => self.call(request).await,
            _ => Ok(vec![self.call(request).await?]),
        }
    }
}

fn path(all: bool, own: &str) -> String {
    format!("{}{own}", if all { "/region" } else { "" })
}
