//! Checks what one config names: its certificates, its addresses, the control nodes and the store.
//! Nothing else is contacted.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::time::{Duration, SystemTime};

use forkyard_store::Location;
use forkyard_tls::{Connector, Credentials, Expected, Role};
use tower::ServiceExt;

use super::finding::{Finding, Report, Verdict};
use super::{clock, host, sealing};
use crate::node::config::{AnyConfig, NodeConfig, STORE_ENV_FILE};

const SEE_THE_LOG: &str = "See its log: journalctl --unit='forkyard-*'";
const TIMEOUT: Duration = Duration::from_secs(5);
/// A node itself begins to warn this long before its certificate expires.
const RENEW_WITHIN: Duration = Duration::from_secs(21 * 86_400);

/// What the roles have in common.
struct Node<'a> {
    kind: Role,
    role: Expected,
    certificate: &'a Path,
    dir: &'a Path,
    metrics: SocketAddr,
    must_be_ready: bool,
    listens: Vec<(&'static str, SocketAddr)>,
    /// The other control nodes.
    controls: Vec<String>,
    store: Option<&'a Location>,
}

pub async fn examine(config: &AnyConfig, must_be_ready: bool, report: &mut Report) {
    let valid = "its keys and values are valid";
    let remedy = "Correct the file.";
    match config {
        AnyConfig::Control(config) => {
            let NodeConfig { metrics_listen, role } = &**config;
            report.add(Finding::of("config", &role.check(), valid, remedy));
            let others = role.peers.iter().filter(|peer| peer.id != role.id);
            let node = Node {
                kind: Role::Control,
                role: Expected::CONTROL,
                certificate: &role.node_certificate,
                dir: &role.dir,
                metrics: *metrics_listen,
                must_be_ready,
                listens: vec![("listen", role.listen)],
                controls: others.map(|peer| peer.address.clone()).collect(),
                store: role.store.as_ref(),
            };
            node.examine(report).await;
            report.extend(host::disk(&role.dir));
        }
        AnyConfig::Gateway(config) => {
            let NodeConfig { metrics_listen, role } = &**config;
            report.add(Finding::of("config", &role.check(), valid, remedy));
            let node = Node {
                kind: Role::Gateway,
                role: Expected::GATEWAY,
                certificate: &role.node_certificate,
                dir: &role.dir,
                metrics: *metrics_listen,
                must_be_ready,
                listens: vec![("listen", role.listen)],
                controls: role.controls.clone(),
                store: role.store.as_ref(),
            };
            node.examine_client(report).await;
            if role.plain_http && role.tls_certificate.is_none() && !role.listen.ip().is_loopback()
            {
                let found = format!("clients' keys reach {} as plain HTTP", role.listen);
                let remedy =
                    "Set `tls_certificate`, unless a proxy ends TLS or the network is yours.";
                report.add(Finding::warn("tls", found, remedy));
            }
        }
        AnyConfig::Worker(config) => {
            let NodeConfig { metrics_listen, role } = &**config;
            report.add(Finding::of("config", &role.check(), valid, remedy));
            let node = Node {
                kind: Role::Worker,
                role: Expected::Worker(role.name.clone()),
                certificate: &role.node_certificate,
                dir: &role.dir,
                metrics: *metrics_listen,
                must_be_ready,
                listens: vec![("listen", role.listen), ("proxy_listen", role.proxy_listen)],
                controls: role.controls.clone(),
                store: Some(&role.store),
            };
            node.examine_client(report).await;
            report.extend(host::disk(&role.dir));
            host::for_sandboxes(Some(role), report).await;
        }
    }
}

impl Node<'_> {
    /// Examines a gateway or a worker, which must list at least one control node.
    async fn examine_client(&self, report: &mut Report) {
        if self.controls.is_empty() {
            report.add(Finding::fail("peers", "`controls` is empty", "List the control nodes."));
        }
        self.examine(report).await;
    }

    async fn examine(&self, report: &mut Report) {
        let http = reqwest::Client::builder().no_proxy().timeout(TIMEOUT);
        let http = http.redirect(reqwest::redirect::Policy::none()).build();
        let http = match http {
            Ok(http) => http,
            Err(error) => {
                return report.add(Finding::error(
                    "tls",
                    &error,
                    "apt-get install ca-certificates",
                ));
            }
        };
        report.extend(self.addresses(&http).await);
        let credentials = Credentials::load_renewed(self.certificate, self.dir, self.role.clone());
        if self.kind != Role::Control || self.store.is_some() {
            let own = self.listens.iter().filter(|_| self.kind == Role::Control);
            let own = own.filter(|(_, at)| !at.ip().is_unspecified()).map(|(_, at)| at.to_string());
            let controls = Vec::from_iter(self.controls.iter().cloned().chain(own));
            let credentials = credentials.as_ref().ok();
            report.add(sealing::examine(self.kind, self.certificate, credentials, &controls).await);
        }
        match credentials {
            Ok(credentials) => {
                report.extend([expiry(&credentials), renewal(&credentials)]);
                let handshakes =
                    self.controls.iter().map(|control| check_handshake(control, &credentials));
                report.extend(tolerate_a_minority(futures::future::join_all(handshakes).await));
            }
            Err(error) => {
                let remedy = "Copy this node's file and ca.pem here from the CA's folder, where \
                            `forkyard certs ls` lists them.";
                report.add(Finding::error("certificate", &error, remedy));
            }
        }
        if let Some(store) = self.store {
            report.extend(clock::compare_with_store(store, &http).await);
            let written = write_to(store).await;
            let is_usable = written.verdict == Verdict::Ok;
            report.add(written);
            if is_usable && matches!(store.keeps_deleted().await, Ok(Some(true))) {
                let found = "the bucket keeps, and bills for, what is deleted or replaced";
                let remedy =
                    "Turn its soft delete and its versioning off, unless you want those copies.";
                report.add(Finding::warn("retention", found, remedy));
            }
        }
    }

    /// Checks that each listening address is this host's, and is free unless the node is running.
    async fn addresses(&self, http: &reqwest::Client) -> Vec<Finding> {
        let all = self.listens.iter().copied().chain([("metrics_listen", self.metrics)]);
        let refused = |(key, address)| Some((key, address, TcpListener::bind(address).err()?));
        let mut refusals = Vec::from_iter(all.filter_map(refused));
        let in_use = |error: &std::io::Error| error.kind() == ErrorKind::AddrInUse;
        let may_run = refusals.iter().any(|(_, at, error)| *at == self.metrics && in_use(error));
        let running = if may_run { self.running(http).await } else { None };
        refusals.retain(|(.., error)| running.is_none() || !in_use(error));
        let failures = refusals.into_iter().map(|(key, address, error)| {
            let remedy = match error.kind() {
                ErrorKind::AddrInUse => format!("Stop what uses that port, or change `{key}`."),
                _ => format!("Is this the config of another host? If not, change `{key}`."),
            };
            Finding::fail("listen", format!("cannot listen on {address}: {error}"), remedy)
        });
        let mut findings = Vec::from_iter(failures.chain(running));
        if findings.is_empty() {
            let found = "the node is not running, and its ports are free";
            findings.push(match self.must_be_ready {
                true => Finding::fail("listen", found, format!("Start it. {SEE_THE_LOG}")),
                false => Finding::ok("listen", found),
            });
        }
        findings
    }

    /// Reports whether the running node is ready. Returns `None` if the metrics port is not served
    /// by a node of this role.
    async fn running(&self, http: &reqwest::Client) -> Option<Finding> {
        let get = |page| http.get(format!("http://{}/{page}", self.metrics)).send();
        let page = get("metrics").await.ok()?.text().await.ok()?;
        page.contains(&format!("forkyard_build_info{{kind=\"{}\"", self.kind.as_str()))
            .then_some(())?;
        let answer = get("readyz").await.ok()?;
        if answer.status().is_success() {
            return Some(Finding::ok("listen", "the node is running, and ready"));
        }
        let why = answer.text().await.ok()?;
        let found = format!("the node is running, but is not ready: {:.200}", why.trim());
        let judge = if self.must_be_ready { Finding::fail } else { Finding::warn };
        Some(judge("listen", found, SEE_THE_LOG))
    }
}

fn expiry(credentials: &Credentials) -> Finding {
    let identity = credentials.identity();
    let expires = credentials.expires();
    let found = format!("{identity}, until {}", humantime::format_rfc3339_seconds(expires));
    if expires > SystemTime::now() + RENEW_WITHIN {
        return Finding::ok("certificate", found);
    }
    let remedy = "Run `forkyard certs renew`, and copy its file here. Its log says why it has not \
                renewed itself.";
    Finding::warn("certificate", found, remedy)
}

fn renewal(credentials: &Credentials) -> Finding {
    if credentials.is_renewable() {
        return Finding::ok("renewal", "its files let the node renew its certificate");
    }
    let remedy = "Run `forkyard certs renew`, and copy ca.pem and its own file to every node.";
    Finding::warn("renewal", "its files do not let the node renew its certificate", remedy)
}

/// Makes the handshake that the node would, and sends no call.
async fn check_handshake(address: &str, credentials: &Credentials) -> Finding {
    let uri = format!("http://{}", address.trim()).parse().ok();
    let Some(uri) = uri.filter(|_| forkyard_rpc::check_address(address).is_ok()) else {
        return Finding::fail("peers", format!("{address:?} is no address"), "Write HOST:PORT.");
    };
    let link = Connector::new(credentials, Expected::CONTROL, TIMEOUT).oneshot(uri);
    let cause = match tokio::time::timeout(2 * TIMEOUT, link).await {
        Ok(Ok(link)) => {
            let peer = &link.inner().peer().name;
            return Finding::ok("peers", format!("{address} is {peer}, and accepts this node"));
        }
        Ok(Err(error)) if forkyard_rpc::is_refusal(&*error) => {
            let found = format!("{address}: its host answers, but no node listens there");
            return Finding::warn("peers", found, "Start it, unless you have yet to start any.");
        }
        Ok(Err(error)) => forkyard_rpc::chain(&*error),
        Err(_) => "it does not answer".to_owned(),
    };
    let remedy = "Check the address, that the host is up and no firewall closes the port, and that \
                both nodes' certificates are from one CA.";
    Finding::fail("peers", format!("{address}: {cause}"), remedy)
}

/// Turns failed handshakes into warnings if at least half succeeded. A region serves without a
/// minority of its control nodes, so their absence must not delay the upgrade of the rest.
fn tolerate_a_minority(mut handshakes: Vec<Finding>) -> Vec<Finding> {
    let accepted = handshakes.iter().filter(|it| it.verdict == Verdict::Ok).count();
    if 2 * accepted >= handshakes.len() {
        handshakes.iter_mut().for_each(|it| it.verdict = it.verdict.min(Verdict::Warn));
    }
    handshakes
}

async fn write_to(store: &Location) -> Finding {
    // A missing folder is not made here, because it could then belong to another user than the
    // node's.
    if matches!(store, Location::Folder(folder) if !folder.exists()) {
        return Finding::ok("store", format!("the first node to start makes {store}"));
    }
    let remedy = format!(
        "Check `store`, and that the credentials in {STORE_ENV_FILE} or the environment may write \
         and delete there."
    );
    Finding::of("store", &store.prepare().await, format!("{store} takes a write"), &remedy)
}
