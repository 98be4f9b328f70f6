//! What the region said went wrong, or that it said nothing.

use forkyard_api_types::ErrorKind;
use reqwest::{Response, StatusCode};
use serde::Deserialize;

use super::small_json;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: ErrorKind,
    pub message: String,
    status: Option<StatusCode>,
}

/// What the gateway's errors and the agent's have in common. The agent's have no `kind`.
#[derive(Deserialize)]
struct Body {
    kind: Option<ErrorKind>,
    message: String,
}

impl Failure {
    pub fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string(), status: None }
    }

    /// The status of the answer that caused `error`, if one did.
    pub fn status(error: &anyhow::Error) -> Option<StatusCode> {
        error.downcast_ref::<Self>()?.status
    }

    pub(super) async fn answered(gateway: &str, response: Response) -> Self {
        let status = response.status();
        let Ok(Body { kind, message }) = small_json(response).await else {
            let message =
                format!("{gateway} answered {status}; check that it is a Forkyard gateway");
            return Self::new(ErrorKind::Infrastructure, message);
        };
        let callers = status.is_client_error() || status == StatusCode::INSUFFICIENT_STORAGE;
        let implied = if callers { ErrorKind::Request } else { ErrorKind::Infrastructure };
        Self { kind: kind.unwrap_or(implied), message, status: Some(status) }
    }

    pub(super) fn unanswered(gateway: &str, error: reqwest::Error) -> Self {
        let connected = !error.is_connect();
        let error = anyhow::Error::new(error);
        let cause = error.root_cause();
        let message = match connected {
            true => format!("the request to {gateway} broke off: {cause}"),
            false => format!(
                "cannot reach a gateway at {gateway}: {cause}; start a region with `forkyard \
                 dev`, or name one with --url or FORKYARD_URL"
            ),
        };
        Self::new(ErrorKind::Infrastructure, message)
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        let kind = error.downcast_ref::<Self>().map(|failure| failure.kind);
        Self::new(kind.unwrap_or(ErrorKind::Infrastructure), format!("{error:#}"))
    }
}
