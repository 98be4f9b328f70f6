//! Prometheus's HTTP service discovery: where each node serves its metrics.
//!
//! A node that is down stays listed, or no alert could say so. Workers are in the catalog, control
//! nodes speak for themselves, and gateways announce themselves to every control node. So any one
//! of those is enough for an answer.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use forkyard_api_types::{ErrorBody, TargetGroup, TargetLabels};
use forkyard_catalog::FORMAT_LEVEL;
use forkyard_model::WorkerName;
use forkyard_rpc::Leader;
use forkyard_rpc::operator::{Detail, Gateway, NodeId, Report};
use forkyard_tls::Credentials;
use http::StatusCode;
use parking_lot::Mutex;
use tokio::net::UdpSocket;

use super::{Answer, Operator};
use crate::Config;
use crate::api_error::ApiError;

const ANNOUNCE_EVERY: Duration = Duration::from_secs(2);

/// The address listed for a control node that this gateway has never heard from. Nothing listens
/// there, so the node shows as down.
const UNKNOWN: SocketAddr = SocketAddr::new(IpAddr::V4(std::net::Ipv4Addr::UNSPECIFIED), 0);

#[derive(Default)]
pub struct Targets {
    /// What each member last gave as its `metrics_listen`.
    controls: Mutex<BTreeMap<NodeId, SocketAddr>>,
}

fn group(role: &'static str, node: String, address: String) -> TargetGroup {
    TargetGroup { targets: vec![address], labels: TargetLabels { role: role.into(), node } }
}

impl Targets {
    /// Starts announcing this gateway's `metrics` address to the control nodes.
    pub fn start(
        control: &Leader,
        credentials: &Credentials,
        config: &Config,
        metrics: Option<SocketAddr>,
    ) -> Arc<Self> {
        if let Some(metrics) = metrics {
            let name = credentials.identity().name;
            tokio::spawn(announce(control.clone(), name, metrics, config.controls.clone()));
        }
        Arc::default()
    }

    /// Returns `None` if no report is from a node that knows the region.
    fn list(&self, reports: &[Report]) -> Option<Vec<TargetGroup>> {
        let informed = reports.iter().filter(|it| it.cluster.is_some() && !it.filling);
        let view = informed.max_by_key(|it| (it.leads, it.term, it.last_index))?;
        let ours = reports.iter().filter(|it| it.cluster.is_none() || it.cluster == view.cluster);

        let mut controls = self.controls.lock();
        controls.extend(ours.clone().filter_map(|it| Some((it.id, it.metrics?))));
        controls.retain(|id, _| view.members.iter().any(|member| member.id == *id));
        let mut groups = Vec::new();
        for member in &view.members {
            let Some(address) = &member.address else { continue };
            let metrics = reachable(controls.get(&member.id).copied().unwrap_or(UNKNOWN), address);
            groups.push(group("control", format!("control-{}", member.id), metrics));
        }

        let gateways: BTreeMap<_, _> =
            ours.flat_map(|it| &it.gateways).map(|it| (it.metrics, &it.name)).collect();
        for (metrics, name) in gateways {
            groups.push(group("gateway", name.to_string(), metrics.to_string()));
        }
        for worker in &view.workers {
            let Some(metrics) = &worker.offer.metrics else { continue };
            groups.push(group("worker", worker.offer.name.to_string(), metrics.clone()));
        }
        Some(groups)
    }
}

/// A node that listens on every address is reached at the host of `known_as`.
fn reachable(listens: SocketAddr, known_as: &str) -> String {
    match known_as.rsplit_once(':') {
        Some((host, _)) if listens.ip().is_unspecified() => format!("{host}:{}", listens.port()),
        _ => listens.to_string(),
    }
}

async fn announce(
    control: Leader,
    name: WorkerName,
    mut metrics: SocketAddr,
    controls: Vec<String>,
) {
    for address in controls.iter().cycle() {
        if metrics.ip().is_unspecified()
            && let Ok(own) = source_towards(address.trim()).await
        {
            metrics.set_ip(own);
        }
        if !metrics.ip().is_unspecified() {
            control.announce(&Gateway { name: name.clone(), metrics, level: FORMAT_LEVEL }).await;
        }
        tokio::time::sleep(ANNOUNCE_EVERY).await;
    }
}

/// Connecting a UDP socket chooses a route, and sends nothing.
async fn source_towards(address: &str) -> io::Result<IpAddr> {
    let peer = tokio::net::lookup_host(address).await?.next().ok_or(io::ErrorKind::NotFound)?;
    let socket = UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).await?;
    socket.connect(peer).await?;
    Ok(socket.local_addr()?.ip())
}

/// List every node's metrics page, for Prometheus's `http_sd_configs`
///
/// A key with the scope `monitor` is enough, and it may be sent as `Authorization: Bearer`.
#[utoipa::path(get, path = "/region/targets", responses(
    (status = 200, description = "The targets, which are listed with or without a quorum", body = Vec<TargetGroup>),
    (status = 503, description = "No control node answers", body = ErrorBody),
))]
pub async fn list_targets(
    Operator { control, targets, .. }: Operator,
) -> Answer<Json<Vec<TargetGroup>>> {
    let reports = control.reports(Detail::Nodes).await;
    let reports: Vec<_> = reports.into_iter().filter_map(|(_, report)| report.ok()).collect();
    // Prometheus keeps its last list after an error, and would drop it for an empty one.
    let unknown = "no control node answers; check that they are running";
    let groups = targets.list(&reports);
    groups.map(Json).ok_or_else(|| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, unknown))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_node_that_listens_on_every_address_is_listed_by_one_that_reaches_it() {
        let listed = |listens: &str, known_as| reachable(listens.parse().unwrap(), known_as);
        assert_eq!(listed("0.0.0.0:9", "control.example:1"), "control.example:9");
        assert_eq!(listed("[::]:9", "[fd00::1]:1"), "[fd00::1]:9");
        assert_eq!(listed("10.1.0.1:9", "10.0.0.1:1"), "10.1.0.1:9");
        assert!(source_towards("127.0.0.1:1").await.unwrap().is_loopback());
    }
}
