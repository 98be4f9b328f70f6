//! A client of the gateway.

pub mod command;
mod failure;
pub mod guest;
pub mod lineage;
pub mod region;
pub mod sandboxes;
pub mod snapshots;
mod store;
pub mod stories;
pub mod teams;
pub mod templates;
pub mod volumes;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use forkyard_agent_protocol::streamed;
use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use reqwest::header::HeaderValue;
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, redirect};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, json};
use url::{Host, Url};

pub use failure::Failure;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a request waits for its answer. It is longer than the five minutes that the gateway
/// gives a start.
const ANSWER_WITHIN: Duration = Duration::from_secs(360);
/// The wait of a request that may also wait for an upload, which goes on while it makes progress.
const SLOW_ANSWER_WITHIN: Duration = forkyard_store::LONGEST_UPLOAD.saturating_add(ANSWER_WITHIN);
/// The limit on an answer that may come from a guest.
const MAX_SMALL_BODY_BYTES: usize = 1 << 20;
const NOT_A_GATEWAY: &str = "the answer is not a Forkyard gateway's; check --url";

#[derive(Clone)]
pub struct Api {
    http: Client,
    url: Url,
    key: HeaderValue,
}

/// An answer, parsed and as it came. It is serialized as it came, so `--json` also prints the fields
/// that only a later gateway has.
pub struct Answer<T> {
    pub fields: T,
    json: Value,
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Answer<T> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Value::deserialize(deserializer)?;
        Ok(Self { fields: T::deserialize(&json).map_err(serde::de::Error::custom)?, json })
    }
}

impl<T> Serialize for Answer<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.json.serialize(serializer)
    }
}

impl Api {
    pub fn new(url: &Url, key: Option<&str>) -> Result<Self> {
        let key = key.map(str::trim).filter(|key| !key.is_empty()).context(
            "there is no API key; pass --api-key or set FORKYARD_API_KEY (after `forkyard dev \
             --dir D`, run `. D/env`)",
        )?;
        let mut key = HeaderValue::from_str(key)
            .map_err(|_| anyhow!("the API key holds control characters; copy it again"))?;
        key.set_sensitive(true);

        // A guest writes some of the answers, and must not steer this client elsewhere. Only
        // HTTP/1.1 has upgrades.
        let mut http = Client::builder().redirect(redirect::Policy::none()).http1_only();
        if is_loopback(url) {
            http = http.no_proxy();
        }
        if url.scheme() == "http" {
            // Loading the system's roots is slow, and fails where there are none.
            http = http.tls_certs_only([]);
        }
        Ok(Self { http: http.connect_timeout(CONNECT_TIMEOUT).build()?, url: url.clone(), key })
    }

    /// A request to the API, with the key and a deadline.
    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.keyless(method, path).header("x-api-key", &self.key).timeout(ANSWER_WITHIN)
    }

    /// A POST that may have to wait for the object store.
    fn slow_post(&self, path: &str, body: &impl Serialize) -> RequestBuilder {
        self.request(Method::POST, path).timeout(SLOW_ANSWER_WITHIN).json(&without_nulls(body))
    }

    /// A request to the API that has a body.
    fn with_body(&self, method: Method, path: &str, body: &impl Serialize) -> RequestBuilder {
        self.request(method, path).json(&without_nulls(body))
    }

    /// A request with no key and no deadline.
    fn keyless(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.url.as_str().trim_end_matches('/')))
    }

    /// Sends a request. The lack of an answer, or a status of failure, becomes a [`Failure`].
    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let gateway = self.url.origin().ascii_serialization();
        let response =
            request.send().await.map_err(|error| Failure::unanswered(&gateway, error))?;
        if response.status().is_success() || response.status() == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        Err(Failure::answered(&gateway, response).await.into())
    }

    async fn call<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        self.send(request).await?.json().await.context(NOT_A_GATEWAY)
    }

    /// Reads a list's pages, until there are no more or they contain `enough` items.
    async fn pages<T: DeserializeOwned>(
        &self,
        request: impl Fn() -> RequestBuilder,
        enough: usize,
    ) -> Result<Vec<T>> {
        let mut all = Vec::new();
        let mut token = None;
        loop {
            let page = self.send(request().query(&[("nextToken", &token)])).await?;
            let next = page.headers().get("x-next-token").and_then(|token| token.to_str().ok());
            token = next.map(str::to_owned);
            all.extend(page.json::<Vec<T>>().await.context(NOT_A_GATEWAY)?);
            if token.is_none() || all.len() >= enough {
                return Ok(all);
            }
        }
    }
}

/// A gateway refuses a field that it does not know even if it is null, so a request names only the
/// fields that it sets. An older gateway then refuses only what it really cannot do.
fn without_nulls(body: &impl Serialize) -> Value {
    fn prune(value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(prune),
            Value::Object(fields) => {
                fields.retain(|_, field| !field.is_null());
                fields.values_mut().for_each(prune);
            }
            _ => {}
        }
    }
    let mut body = json!(body);
    prune(&mut body);
    body
}

/// The API's seconds are signed. A count that does not fit is out of range either way.
pub fn signed_seconds(seconds: u64) -> i64 {
    seconds.try_into().unwrap_or(i64::MAX)
}

pub type JsonLines<T> = BoxStream<'static, Result<T>>;

fn json_lines<T: DeserializeOwned + 'static>(response: Response) -> JsonLines<T> {
    streamed::json_lines(response.bytes_stream(), MAX_SMALL_BODY_BYTES).err_into().boxed()
}

async fn small_json<T: DeserializeOwned>(mut response: Response) -> Result<T> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
        ensure!(body.len() <= MAX_SMALL_BODY_BYTES, "the answer is implausibly long");
    }
    Ok(serde_json::from_slice(&body)?)
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => {
            name.trim_end_matches('.').rsplit('.').next() == Some("localhost")
        }
        Some(Host::Ipv4(address)) => address.is_loopback() || address.is_unspecified(),
        Some(Host::Ipv6(address)) => address.to_canonical().is_loopback(),
        None => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_names_no_field_that_it_leaves_unset() {
        let step = forkyard_api_types::BuildStep { r#type: "ENV".into(), ..Default::default() };
        let request = forkyard_api_types::StartBuildRequest {
            steps: Some(vec![step]),
            force: Some(false),
            ..Default::default()
        };
        assert_eq!(without_nulls(&request), json!({"steps": [{"type": "ENV"}], "force": false}));
    }

    #[test]
    fn loopback_is_known_by_each_of_its_names() {
        let check = |host| is_loopback(&format!("http://{host}:7700").parse().unwrap());
        assert!(["localhost", "a.localhost", "127.0.0.2", "[::1]"].into_iter().all(check));
        assert!(!["localhost.invalid", "192.0.2.1"].into_iter().any(check));
    }
}
