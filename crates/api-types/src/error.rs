//! The body of every failure.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Error)]
pub struct ErrorBody {
    /// The HTTP status of the answer.
    pub code: u16,
    /// The message gives the cause, and what to do about it.
    pub message: String,
    pub kind: ErrorKind,
    /// E2B's name for the failure. It is left out where E2B has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_code: Option<String>,
}

/// Says whose fault a failure is. A command's own failure is an exit code, never an HTTP error.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ErrorKind {
    /// The caller made a mistake.
    Request,
    /// The region is full.
    Capacity,
    /// Forkyard or its host failed, so another try may work.
    #[serde(other)]
    Infrastructure,
}
