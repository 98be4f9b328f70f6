//! Which port of which sandbox a request is for.

use std::num::NonZeroU16;

use axum::extract::Request;
use forkyard_agent_protocol::link::AGENT_PORT;
use forkyard_model::SandboxId;
use http::header::HOST;

use super::refusal;
use crate::api_error::ApiError;

pub const ID_HEADER: &str = "e2b-sandbox-id";
const PORT_HEADER: &str = "e2b-sandbox-port";

#[derive(Debug, PartialEq, Eq)]
pub struct Address {
    pub id: SandboxId,
    pub port: u16,
}

impl Address {
    /// Reads the address from the headers, or else from the host name. `None` means that the
    /// request is for the gateway itself.
    pub fn of(request: &Request) -> Result<Option<Self>, ApiError> {
        let text = |name: &str| {
            request.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()))
        };
        let host = text(HOST.as_str());
        let in_host = request.uri().host().or(host.as_deref()).and_then(split_host);
        let id = match (text(ID_HEADER), &in_host) {
            (Some(id), _) => id.parse().map_err(|error| {
                refusal::not_found(format_args!("the sandbox was not found: {error}"))
            })?,
            (None, Some((_, id))) => id.clone(),
            (None, None) => return Ok(None),
        };
        let port = match text(PORT_HEADER).as_deref().or(in_host.map(|(port, _)| port)) {
            None => AGENT_PORT,
            Some(port) => port.parse().map(NonZeroU16::get).map_err(|_| {
                ApiError::bad_request(format_args!("{port:?} is not a port: use 1 to 65535"))
            })?,
        };
        Ok(Some(Self { id, port }))
    }
}

/// Takes `PORT-ID.anything` apart.
fn split_host(host: &str) -> Option<(&str, SandboxId)> {
    let (port, id) = host.split_once('.')?.0.split_once('-')?;
    let is_number = !port.is_empty() && port.bytes().all(|byte| byte.is_ascii_digit());
    Some((is_number.then_some(port)?, id.to_ascii_lowercase().parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(headers: &[(&str, &str)]) -> Result<Option<(String, u16)>, ApiError> {
        let request = headers.iter().fold(Request::builder(), |r, (name, v)| r.header(*name, *v));
        let address = Address::of(&request.body(Default::default()).unwrap())?;
        Ok(address.map(|Address { id, port }| (id.to_string(), port)))
    }

    #[test]
    fn a_host_names_a_sandbox_only_in_the_preview_form() {
        let named = address(&[("host", "8080-ABC1.localhost:7700")]);
        assert_eq!(named.unwrap(), Some(("abc1".into(), 8080)));
        for host in ["127.0.0.1:7700", "api-eu.example", "10-0-0-1.example", "-a.b", "80-a", ""] {
            assert_eq!(address(&[("host", host)]).unwrap(), None, "{host}");
        }
        for host in ["0-abc.localhost", "65536-abc.localhost"] {
            assert!(address(&[("host", host)]).is_err(), "{host}");
        }
    }

    #[test]
    fn the_headers_come_before_the_host() {
        let both = [("host", "80-a.localhost"), (ID_HEADER, "b"), (PORT_HEADER, "81")];
        assert_eq!(address(&both).unwrap(), Some(("b".into(), 81)));
        assert_eq!(address(&[(ID_HEADER, "b")]).unwrap(), Some(("b".into(), AGENT_PORT)));
    }
}
