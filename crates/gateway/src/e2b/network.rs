//! A sandbox's network settings. Guests have no route out, so a rule that denies holds already, and
//! one that allows cannot.

use http::StatusCode;
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::extract::{Id, Object};
use super::fields::{asks, refuse_any};
use super::{Answer, Api};

pub const NO_ROUTE: &str = "guests have no route out";

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Network {
    /// With false, preview URLs need the sandbox's `trafficAccessToken`. Only create takes it.
    allow_public_traffic: Option<bool>,
    /// Anything is accepted, since everything is denied.
    #[serde(rename = "denyOut")]
    _deny_out: Option<Vec<String>>,
    /// Must not be true.
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    /// Must not be false.
    expose_localhost_ports: Option<bool>,
    /// Must be empty.
    #[serde(default)]
    allow_out: Value,
    /// Must be empty.
    #[serde(default)]
    dns_servers: Value,
    /// Must be empty.
    #[serde(default)]
    egress_proxy: Value,
    /// Must be empty.
    #[serde(default)]
    rules: Value,
    /// Must be empty.
    #[serde(default)]
    mask_request_host: Value,
    /// Must be empty.
    #[serde(default)]
    https_ports: Value,
}

impl Network {
    /// Whether preview URLs are to need a token, if the rest can be had.
    pub fn is_private(&self) -> Answer<bool> {
        let hides_loopback = self.expose_localhost_ports == Some(false);
        refuse_any([
            ("network.allow_internet_access", self.allow_internet_access == Some(true), NO_ROUTE),
            ("network.allowOut", asks(&self.allow_out), NO_ROUTE),
            ("network.dnsServers", asks(&self.dns_servers), NO_ROUTE),
            ("network.egressProxy", asks(&self.egress_proxy), NO_ROUTE),
            ("network.rules", asks(&self.rules), NO_ROUTE),
            ("network.maskRequestHost", asks(&self.mask_request_host), "Host is not rewritten"),
            ("network.httpsPorts", asks(&self.https_ports), "previews speak plain HTTP to guests"),
            ("network.exposeLocalhostPorts", hides_loopback, "previews reach a guest's loopback"),
        ])?;
        Ok(self.allow_public_traffic == Some(false))
    }
}

/// Set a sandbox's egress rules, which can only deny
#[utoipa::path(put, path = "/sandboxes/{sandboxID}/network", request_body = Network,
    params(("sandboxID" = String, Path)),
    responses((status = 204, description = "They hold")),
)]
pub async fn set_network(
    api: Api,
    Id(id): Id,
    Object(network): Object<Network>,
) -> Answer<StatusCode> {
    let changes_previews = network.allow_public_traffic.is_some();
    refuse_any([("network.allowPublicTraffic", changes_previews, "only create sets it")])?;
    network.is_private()?;
    api.operations.get(id).await?;
    Ok(StatusCode::NO_CONTENT)
}
