//! A client of the gateway.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::header::HeaderValue;
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, redirect};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::{Host, Url};

use crate::options::Shared;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the five minutes that the gateway gives a start.
const ANSWER_WITHIN: Duration = Duration::from_secs(360);
/// For an answer that may come from a guest.
const MAX_SMALL_BODY_BYTES: usize = 1 << 20;

pub struct Api {
    http: Client,
    url: Url,
    key: HeaderValue,
}

/// An answer with a status of failure.
#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    message: String,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {}

#[derive(Deserialize)]
pub struct Failure {
    pub message: String,
}

impl Api {
    pub fn new(Shared { url, api_key, .. }: &Shared) -> Result<Self> {
        let key = api_key.as_deref().map(str::trim).filter(|key| !key.is_empty()).context(
            "there is no API key; pass --api-key or set FORKYARD_API_KEY (after `forkyard dev \
             --dir D`, run `. D/env`)",
        )?;
        let mut key = HeaderValue::from_str(key)
            .map_err(|_| anyhow!("the API key holds control characters; copy it again"))?;
        key.set_sensitive(true);

        // A guest writes some of the answers, and must not steer this client elsewhere.
        let mut http =
            Client::builder().redirect(redirect::Policy::none()).connect_timeout(CONNECT_TIMEOUT);
        if is_loopback(url) {
            http = http.no_proxy();
        }
        if url.scheme() == "http" {
            // Loading the system's roots is slow, and fails where there are none.
            http = http.tls_certs_only([]);
        }
        Ok(Self { http: http.build()?, url: url.clone(), key })
    }

    /// A request to the control API.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.keyless(method, path).header("x-api-key", &self.key).timeout(ANSWER_WITHIN)
    }

    /// A request with no key and no deadline.
    pub fn keyless(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.url.as_str().trim_end_matches('/')))
    }

    /// A status of failure becomes a [`Refusal`].
    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let gateway = self.url.origin().ascii_serialization();
        let response = request.send().await.map_err(|error| {
            let connected = !error.is_connect();
            let error = anyhow::Error::new(error);
            let cause = error.root_cause();
            if connected {
                return anyhow!("the request to {gateway} broke off: {cause}");
            }
            anyhow!(
                "cannot reach a gateway at {gateway}: {cause}; start a region with `forkyard \
                 dev`, or name one with --url or FORKYARD_URL"
            )
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let message = match small_json(response).await {
            Ok(Failure { message }) => message,
            Err(_) => format!("{gateway} answered {status}; check that it is a Forkyard gateway"),
        };
        Err(Refusal { status, message }.into())
    }

    pub async fn call<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        self.send(request).await?.json().await.context(NOT_A_GATEWAY)
    }
}

pub const NOT_A_GATEWAY: &str = "the answer is not a Forkyard gateway's; check --url";

pub async fn small_json<T: DeserializeOwned>(mut response: Response) -> Result<T> {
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
    fn loopback_is_known_by_each_of_its_names() {
        let check = |host| is_loopback(&format!("http://{host}:7700").parse().unwrap());
        assert!(["localhost", "a.localhost", "127.0.0.2", "[::1]"].into_iter().all(check));
        assert!(!["localhost.invalid", "192.0.2.1"].into_iter().any(check));
    }
}
