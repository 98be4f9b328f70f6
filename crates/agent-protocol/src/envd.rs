//! The in-sandbox API that the E2B SDKs call "envd": the Connect protocol with its JSON codec.
//!
//! To run a command, POST one [`frame`] containing a [`StartRequest`] to [`START_PATH`] as
//! [`STREAM_CONTENT_TYPE`], and read the answer as [`Messages`](crate::streamed::Messages). They
//! are [`ProcessResponse`]s: `start`, then `data` or `keepalive`, then `end`.

mod error;
mod framing;
mod process;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

pub use error::{Code, RpcError};
pub use framing::{
    EndOfStream, Frame, FrameDecoder, FrameError, MAX_MESSAGE_BYTES, Position, end_frame, frame,
    starts_with_end_frame,
};
pub use process::*;

/// The version of E2B's daemon whose features the agent has. The SDKs gate on it.
pub const VERSION: &str = "0.6.4";

/// Who owns commands and files when a request names nobody.
pub const DEFAULT_USER: &str = "user";

pub const START_PATH: &str = "/process.Process/Start";
pub const UNARY_CONTENT_TYPE: &str = "application/json";
pub const STREAM_CONTENT_TYPE: &str = "application/connect+json";

/// On `Start`, this header gives the command's deadline. Without it the command has none.
pub const TIMEOUT_HEADER: &str = "connect-timeout-ms";

/// The `Authorization` header that makes an RPC act as `user`.
pub fn authorization(user: &str) -> String {
    format!("Basic {}", STANDARD.encode(format!("{user}:")))
}

/// The user that an `Authorization` header names, if it is well formed.
pub fn authorized_user(header: &str) -> Option<String> {
    let (scheme, encoded) = header.split_once(' ')?;
    let decoded = String::from_utf8(STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let user = decoded.split(':').next()?;
    scheme.eq_ignore_ascii_case("basic").then(|| user.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_survives_the_authorization_header() {
        assert_eq!(authorization("root"), "Basic cm9vdDo=");
        assert_eq!(authorized_user("basic cm9vdDo=").as_deref(), Some("root"));
        assert_eq!(authorized_user("Bearer cm9vdDo="), None);
    }
}
