//! Sends a large request for as long as it makes progress.
//!
//! `object_store` gives a whole request 30 s, in which a slow link cannot carry an upload's part,
//! and it does not say how much of a body has gone. So large bodies go through a client of ours.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use http_body_util::BodyDataStream;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use object_store::{ClientConfigKey, ClientOptions};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep_until};

/// A request with a longer body is judged by its progress.
pub(crate) const SMALL_BYTES: usize = 256 << 10;

/// Progress is seen each time that the socket has taken this much.
const STEP_BYTES: usize = 64 << 10;

/// A request has stalled when no upload of this process has made progress for this long.
const PROCESS_STALL_TIMEOUT: Duration = Duration::from_secs(30);

/// A request has also stalled when it alone has made no progress for this long. While others move,
/// the link is busy, and what the kernel has buffered may take longer to leave.
const REQUEST_STALL_TIMEOUT: Duration = Duration::from_secs(120);

const CONNECT_WITHIN: Duration = Duration::from_secs(5);

/// An answer to an upload is empty, or else a short error.
const MAX_ANSWER_BYTES: usize = 1 << 20;

static ANY_UPLOAD: LazyLock<Progress> = LazyLock::new(Progress::new);

/// When something last moved.
struct Progress(Mutex<Instant>);

impl Progress {
    fn new() -> Self {
        Self(Mutex::new(Instant::now()))
    }

    fn note(&self) {
        *self.0.lock() = Instant::now();
    }

    /// Returns when this request has stalled, given the progress of `all`.
    async fn stalled(&self, all: &Self) {
        loop {
            let own = *self.0.lock();
            let any = *all.0.lock();
            let deadline = (own + REQUEST_STALL_TIMEOUT).min(own.max(any) + PROCESS_STALL_TIMEOUT);
            if deadline <= Instant::now() {
                return;
            }
            sleep_until(deadline).await;
        }
    }
}

#[derive(Debug)]
pub(crate) struct Connector;

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let small = ReqwestConnector::default().connect(options)?;
        Ok(HttpClient::new(Transport { small, large: OnceCell::new(), options: options.clone() }))
    }
}

#[derive(Debug)]
struct Transport {
    small: HttpClient,
    /// This client is made at first use, since most processes never upload.
    large: OnceCell<reqwest::Client>,
    options: ClientOptions,
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if request.body().content_length() <= SMALL_BYTES {
            return self.small.execute(request).await;
        }
        let client = self.large.get_or_try_init(async || client(&self.options)).await;
        let client = client.map_err(failed)?;
        let progress = Arc::new(Progress::new());
        tokio::select! {
            biased;
            answer = send(client, request, progress.clone()) => answer.map_err(failed),
            () = progress.stalled(&ANY_UPLOAD) => {
                let cause = std::io::Error::other("the upload has stopped making progress");
                Err(HttpError::new(HttpErrorKind::Timeout, cause))
            }
        }
    }
}

async fn send(
    client: &reqwest::Client,
    request: HttpRequest,
    progress: Arc<Progress>,
) -> reqwest::Result<HttpResponse> {
    let (head, body) = request.into_parts();
    let steps = BodyDataStream::new(body).map_ok(|bytes| {
        let starts = (0..bytes.len()).step_by(STEP_BYTES);
        let step = move |at| Ok::<_, HttpError>(bytes.slice(at..bytes.len().min(at + STEP_BYTES)));
        stream::iter(starts.map(step))
    });
    let steps = steps.try_flatten().inspect(move |_| {
        progress.note();
        ANY_UPLOAD.note();
    });
    let request = client.request(head.method, head.uri.to_string()).headers(head.headers);
    let mut answer = request.body(reqwest::Body::wrap_stream(steps)).send().await?;
    let mut body = Vec::new();
    while body.len() < MAX_ANSWER_BYTES
        && let Some(chunk) = answer.chunk().await?
    {
        body.extend_from_slice(&chunk);
    }
    ANY_UPLOAD.note();
    let mut response = HttpResponse::new(body.into());
    *response.status_mut() = answer.status();
    *response.headers_mut() = answer.headers().clone();
    Ok(response)
}

/// Makes a client that reaches the store as `object_store`'s own does.
fn client(options: &ClientOptions) -> reqwest::Result<reqwest::Client> {
    let setting = |key| options.get_config_value(&key);
    let mut client = reqwest::Client::builder()
        .user_agent(concat!("forkyard/", env!("CARGO_PKG_VERSION")))
        .http1_only()
        .connect_timeout(CONNECT_WITHIN)
        .https_only(!is_true(setting(ClientConfigKey::AllowHttp)))
        .danger_accept_invalid_certs(is_true(setting(ClientConfigKey::AllowInvalidCertificates)));
    if let Some(url) = setting(ClientConfigKey::ProxyUrl) {
        let excluded = setting(ClientConfigKey::ProxyExcludes);
        let excluded = excluded.and_then(|hosts| reqwest::NoProxy::from_string(&hosts));
        client = client.proxy(reqwest::Proxy::all(url)?.no_proxy(excluded));
        if let Some(pem) = setting(ClientConfigKey::ProxyCaCertificate) {
            client = client.tls_certs_merge([reqwest::Certificate::from_pem(pem.as_bytes())?]);
        }
    }
    client.build()
}

/// Every large request is safe to repeat.
fn failed(error: reqwest::Error) -> HttpError {
    HttpError::new(HttpErrorKind::Request, error.without_url())
}

/// Reads a boolean setting as `object_store` does.
pub(crate) fn is_true(setting: Option<String>) -> bool {
    setting.is_some_and(|it| matches!(&*it.to_ascii_lowercase(), "1" | "true" | "on" | "yes" | "y"))
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    /// When a request is called stalled, if it moves until `own` seconds and others until `others`.
    async fn stalls_at(own: u64, others: u64) -> u64 {
        let began = Instant::now();
        let progress = Progress::new();
        let all = Progress::new();
        let moving = async {
            for second in (10..).step_by(10) {
                sleep(Duration::from_secs(10)).await;
                if second <= own {
                    progress.note();
                }
                if second <= own.max(others) {
                    all.note();
                }
            }
        };
        tokio::select! {
            () = progress.stalled(&all) => began.elapsed().as_secs(),
            () = moving => unreachable!(),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_is_given_up_for_silence_and_never_for_its_length() {
        assert_eq!(stalls_at(0, 0).await, 30);
        assert_eq!(stalls_at(3600, 0).await, 3630);
        assert_eq!(stalls_at(10, 50).await, 80);
        assert_eq!(stalls_at(10, 3600).await, 130);
    }
}
