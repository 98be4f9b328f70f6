//! The gateways that this node has heard from lately, for service discovery and upgrades.
//!
//! Nothing is stored: a node that restarts hears from each living gateway within seconds.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use forkyard_rpc::operator::Gateway;
use parking_lot::Mutex;
use tokio::time::Instant;

/// How long a silent gateway stays listed, which is long enough for its alert to be seen. Nobody
/// tells a region that a gateway is retired.
const REMEMBER_FOR: Duration = Duration::from_secs(3600);
/// A gateway announces itself every 2 s, so one that is quiet for this long has stopped.
const RUNNING_FOR: Duration = Duration::from_secs(10);
const MAX_GATEWAYS: usize = 256;

#[derive(Default)]
pub struct Gateways(Mutex<BTreeMap<SocketAddr, (Gateway, Instant)>>);

impl Gateways {
    pub fn heard(&self, gateway: Gateway, now: Instant) {
        let mut known = self.0.lock();
        known.insert(gateway.metrics, (gateway, now));
        if known.len() > MAX_GATEWAYS
            && let Some((&quietest, _)) = known.iter().min_by_key(|(_, (_, at))| *at)
        {
            known.remove(&quietest);
        }
    }

    pub fn known(&self, now: Instant) -> Vec<Gateway> {
        self.heard_within(REMEMBER_FOR, now)
    }

    pub fn running(&self, now: Instant) -> Vec<Gateway> {
        self.heard_within(RUNNING_FOR, now)
    }

    fn heard_within(&self, time: Duration, now: Instant) -> Vec<Gateway> {
        let known = self.0.lock();
        let recent = known.values().filter(|(_, at)| now.duration_since(*at) < time);
        recent.map(|(gateway, _)| gateway.clone()).collect()
    }
}

#[test]
fn the_quietest_is_forgotten_first_and_any_after_an_hour() {
    let gateways = Gateways::default();
    let began = Instant::now();
    for port in 0..=MAX_GATEWAYS as u16 {
        let name = "gateway".parse().unwrap();
        let metrics = ([127, 0, 0, 1], port).into();
        gateways
            .heard(Gateway { name, metrics, level: 1 }, began + Duration::from_secs(port.into()));
    }
    let first_port = |after| gateways.known(began + after)[0].metrics.port();
    assert_eq!(first_port(REMEMBER_FOR / 2), 1);
    assert_eq!(first_port(REMEMBER_FOR + Duration::from_secs(9)), 10);
}
