//! What the region said went wrong, or that it said nothing.

use reqwest::{Response, StatusCode};
use serde::{Deserialize, Serialize};

use super::small_json;

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    #[serde(default)]
    pub kind: Kind,
    pub message: String,
    #[serde(skip)]
    status: Option<StatusCode>,
}

/// Whose failure it is. A command's own failure is an exit code, and none of these.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Request,
    Capacity,
    #[default]
    #[serde(other)]
    Infrastructure,
}

/// The agent's errors have no `kind`.
#[derive(Deserialize)]
struct Body {
    kind: Option<Kind>,
    message: String,
}

impl Failure {
    pub fn new(kind: Kind, message: impl ToString) -> Self {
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
            return Self::new(Kind::Infrastructure, message);
        };
        let callers = status.is_client_error() || status == StatusCode::INSUFFICIENT_STORAGE;
        let implied = if callers { Kind::Request } else { Kind::Infrastructure };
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
        Self::new(Kind::Infrastructure, message)
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        let kind = error.downcast_ref::<Self>().map(|failure| failure.kind);
        Self::new(kind.unwrap_or_default(), format!("{error:#}"))
    }
}
