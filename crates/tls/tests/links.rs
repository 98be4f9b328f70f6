//! Real handshakes on loopback, between nodes whose files the tests make and spoil.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use forkyard_tls::*;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

const TIMEOUT: Duration = Duration::from_secs(60);

struct Region {
    dir: TempDir,
    authority: Authority,
}

fn node(name: &str) -> Identity {
    name.parse().expect("a node")
}

impl Region {
    fn new() -> Self {
        let dir = TempDir::new().expect("a folder");
        Self { authority: Authority::create_or_open(dir.path()).expect("a CA"), dir }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn credentials(&self, name: &str) -> Credentials {
        self.authority.credentials(&node(name)).expect("credentials")
    }

    /// Returns the credentials of a host that has its own copies of the files, as they are now.
    fn copy_for(&self, name: &str) -> Credentials {
        self.authority.add(&node(name), DEFAULT_VALIDITY).expect("a certificate");
        let host = self.path(name);
        let file = format!("{name}.pem");
        fs::create_dir_all(&host).expect("a folder");
        for file in [&file, "ca.pem"] {
            fs::copy(self.path(file), host.join(file)).expect("a copy");
        }
        Credentials::load(&host.join(file), Expected::AnyOf(&Role::ALL)).expect("credentials")
    }
}

/// Starts a server that answers each byte with the first letter of its caller's role.
async fn serve(credentials: &Credentials, callers: Expected) -> SocketAddr {
    let tcp = TcpListener::bind("127.0.0.1:0").await.expect("a port");
    let address = tcp.local_addr().expect("an address");
    let mut listener = Listener::for_nodes(tcp, credentials, callers);
    tokio::spawn(async move {
        loop {
            let (mut link, _) = listener.next().await;
            tokio::spawn(async move {
                while link.read_u8().await.is_ok() {
                    _ = link.write_u8(link.peer().role.as_str().as_bytes()[0]).await;
                }
            });
        }
    });
    address
}

async fn connect(from: &Credentials, to: SocketAddr, expected: Expected) -> Result<Link, String> {
    let uri = format!("http://{to}").parse().expect("a URI");
    let link = Connector::new(from, expected, TIMEOUT).oneshot(uri).await;
    link.map(|link| link.into_inner()).map_err(|error| error.to_string())
}

async fn ping(link: &mut Link) -> std::io::Result<char> {
    link.write_u8(0).await?;
    link.read_u8().await.map(char::from)
}

#[track_caller]
fn refused<T>(outcome: Result<T, impl ToString>, words: &str) {
    let error = outcome.err().expect("a refusal").to_string();
    assert!(error.contains(words), "{words:?} is not in {error:?}");
}

async fn closes(link: &mut Link) {
    timeout(TIMEOUT, link.read_u8()).await.expect("it ends").expect_err("it is cut");
}

#[tokio::test]
async fn each_side_checks_the_others_ca_role_and_name() {
    let region = Region::new();
    let other = Region::new();
    let address = serve(&region.credentials("worker-1"), Expected::GATEWAY).await;
    let gateway = region.credentials("gateway-1");
    let worker = |name| Expected::Worker(node(name).name);
    // A caller that says nothing delays no other.
    let _silent = TcpStream::connect(address).await.unwrap();
    let mut link = connect(&gateway, address, worker("worker-1")).await.unwrap();
    assert_eq!(ping(&mut link).await.unwrap(), 'g');

    let not_it = "is that of worker:worker-1, not of";
    refused(connect(&gateway, address, worker("worker-2")).await, not_it);
    refused(connect(&gateway, address, Expected::CONTROL).await, not_it);
    let wrong_role = connect(&region.credentials("worker-2"), address, worker("worker-1")).await;
    refused(wrong_role, "this node's certificate is that of worker:worker-2, not of a gateway");
    let stranger = connect(&other.credentials("gateway-1"), address, worker("worker-1")).await;
    refused(stranger, "the peer's certificate is from another CA");

    // A stranger that trusts this region's CA is refused too.
    let both = [&region, &other].map(|it| fs::read(it.path("ca.pem")).unwrap()).concat();
    fs::write(other.path("ca.pem"), both).unwrap();
    let stranger = connect(&other.credentials("gateway-1"), address, worker("worker-1")).await;
    refused(stranger, "this node's certificate is from another CA");
}

#[tokio::test]
async fn a_caller_with_no_certificate_or_no_tls_is_told_nothing() {
    let region = Region::new();
    let address = serve(&region.credentials("control-1"), Expected::AnyOf(&Role::ALL)).await;
    let mut plain = TcpStream::connect(address).await.unwrap();
    plain.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await.unwrap();
    const ALERT: u8 = 21;
    assert_eq!(plain.read_u8().await.unwrap(), ALERT);

    let mut roots = rustls::RootCertStore::empty();
    let ca = pem::parse(fs::read(region.path("ca.pem")).unwrap()).unwrap();
    roots.add(ca.into_contents().into()).unwrap();
    let anonymous = rustls::ClientConfig::builder_with_provider(
        rustls::crypto::aws_lc_rs::default_provider().into(),
    );
    let anonymous =
        anonymous.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let tls =
        tokio_rustls::TlsConnector::from(std::sync::Arc::new(anonymous.with_no_client_auth()));
    let socket = TcpStream::connect(address).await.unwrap();
    let mut stream =
        tls.connect("node.forkyard.invalid".try_into().unwrap(), socket).await.unwrap();
    refused(stream.read_u8().await, "CertificateRequired");
}

#[tokio::test]
async fn a_node_does_not_start_with_files_that_others_would_refuse() {
    let region = Region::new();
    let other = Region::new();
    let load = |file: &Path| Credentials::load(file, Expected::GATEWAY);
    let text = |region: &Region, name| {
        region.credentials(name);
        fs::read_to_string(region.authority.file_of(&node(name).name)).unwrap()
    };
    let with = |text: &str| {
        fs::write(region.path("tried"), text).unwrap();
        load(&region.path("tried"))
    };
    let ours = text(&region, "gateway-1");
    let theirs = text(&other, "gateway-1");
    let split = |text: &str| text.find("-----BEGIN CERTIFICATE").unwrap();
    assert_eq!(with(&ours.replace('\n', "\r\n")).unwrap().identity(), node("gateway-1"));
    refused(with(&theirs), "is from another CA");
    refused(with(&text(&region, "worker-1")), "is that of worker:worker-1, not of a gateway");
    refused(with(&ours[..split(&ours)]), "holds no usable certificate");
    refused(with(&ours[split(&ours)..]), "holds no usable private key");
    refused(with(&[&theirs[..split(&theirs)], &ours[split(&ours)..]].concat()), "does not suit");
    let site = region.authority.certify_site(&["example.com".into()], DEFAULT_VALIDITY).unwrap();
    refused(load(&site), "is not a node's");
    refused(load(&region.path("absent.pem")), "cannot read");
    refused(load(Path::new("/dev/zero")), "cannot read");
    fs::remove_file(region.path("ca.pem")).unwrap();
    refused(with(&ours), "ca.pem");
}

#[tokio::test]
async fn expiry_ends_a_link_and_a_renewal_needs_no_restart() {
    let region = Region::new();
    let address = serve(&region.credentials("control-1"), Expected::GATEWAY).await;
    let name = node("gateway-1");
    region.authority.add(&name, Duration::from_secs(4)).unwrap();
    let gateway = region.credentials("gateway-1");
    closes(&mut connect(&gateway, address, Expected::CONTROL).await.unwrap()).await;
    refused(connect(&gateway, address, Expected::CONTROL).await, "has expired");
    refused(region.authority.credentials(&name), "expired at 20");

    region.authority.renew(&name.name, DEFAULT_VALIDITY).unwrap();
    let renewed = async {
        while connect(&gateway, address, Expected::CONTROL).await.is_err() {
            sleep(Duration::from_millis(100)).await;
        }
    };
    timeout(TIMEOUT, renewed).await.unwrap();
}

#[tokio::test]
async fn a_node_that_renews_itself_outlives_its_file_until_it_is_revoked() {
    const VALIDITY: Duration = Duration::from_secs(12);
    let region = Region::new();
    let [control, gateway] = ["control-1", "gateway-1"].map(node);
    let load = |node: &Identity| {
        region.authority.add(node, VALIDITY).unwrap();
        let file = region.authority.file_of(&node.name);
        let dir = region.path("state");
        Credentials::load_renewed(&file, &dir, Expected::AnyOf(&Role::ALL))
    };
    let renewing = load(&control).unwrap();
    let renewed = load(&gateway).unwrap();
    let file = fs::read(region.path("gateway-1.pem")).unwrap();
    let end = renewed.expires();

    let tcp = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = tcp.local_addr().unwrap();
    let mut listener = Listener::for_nodes(tcp, &renewing, Expected::GATEWAY);
    let itself = renewing.clone();
    let ask = move || std::future::ready(Ok(itself.own_renewal().unwrap()));
    tokio::spawn(renewing.clone().keep_renewed(ask));
    tokio::spawn(async move {
        loop {
            let (mut link, _) = listener.next().await;
            _ = link.write_all(&renewing.renewal_for(link.certified_peer()).unwrap()).await;
            _ = link.shutdown().await;
        }
    });
    let ask = move |from: Credentials| async move {
        let mut link = connect(&from, address, Expected::CONTROL).await?;
        let mut answer = vec![];
        link.read_to_end(&mut answer).await.map_err(|error| error.to_string())?;
        Ok(answer)
    };
    let itself = renewed.clone();
    tokio::spawn(renewed.clone().keep_renewed(move || ask(itself.clone())));

    sleep(end.elapsed().unwrap_err().duration() + Duration::from_millis(1100)).await;
    refused(region.authority.credentials(&gateway), "expired at");
    assert_eq!(fs::read(region.path("gateway-1.pem")).unwrap(), file);
    ask(renewed.clone()).await.unwrap();
    ask(load(&gateway).unwrap()).await.expect("it starts again with the renewal that it saved");
    region.authority.credentials(&control).expect("a control node needs no saved renewal");
    refused(renewed.own_renewal(), "has no key");

    region.authority.revoke(&gateway.name).unwrap();
    let ended = async {
        loop {
            match ask(renewed.clone()).await {
                Err(why) if why.contains("has been revoked") => break,
                _ => sleep(Duration::from_millis(100)).await,
            }
        }
    };
    timeout(TIMEOUT, ended).await.unwrap();
    assert!(load(&gateway).unwrap().is_renewable(), "a new key ignores the old one's renewal");
}

#[tokio::test]
async fn a_first_release_folder_gains_a_renewer_and_its_nodes_still_meet() {
    let region = Region::new();
    // The first release's folder had the CA's key and certificate, and no renewer.
    for (name, blocks) in [("ca.key", 2), ("ca.pem", 1)] {
        let all = pem::parse_many(fs::read(region.path(name)).unwrap()).unwrap();
        fs::write(region.path(name), pem::encode_many(&all[..blocks])).unwrap();
    }
    let control = region.copy_for("control-1");
    let old = region.copy_for("gateway-1");
    assert!(!control.is_renewable() && !old.is_renewable());
    refused(control.own_renewal(), "forkyard certs renew");

    assert!(region.authority.add_renewer().unwrap() && !region.authority.add_renewer().unwrap());
    assert!(!region.credentials("control-1").is_renewable());
    region.authority.renew(&node("control-1").name, DEFAULT_VALIDITY).unwrap();
    let control = region.credentials("control-1");
    assert!(control.is_renewable() && region.credentials("gateway-1").is_renewable());
    connect(&old, serve(&control, Expected::GATEWAY).await, Expected::CONTROL).await.unwrap();
}

#[tokio::test]
async fn revoking_a_key_ends_its_links_and_no_others() {
    let region = Region::new();
    let address = serve(&region.credentials("control-1"), Expected::AnyOf(&Role::ALL)).await;
    let thief = region.copy_for("worker-1");
    let name = node("worker-1").name;
    let mut stolen = connect(&thief, address, Expected::CONTROL).await.unwrap();
    let mut other =
        connect(&region.copy_for("gateway-1"), address, Expected::CONTROL).await.unwrap();
    region.authority.renew(&name, DEFAULT_VALIDITY).unwrap();
    region.authority.revoke(&name).unwrap();
    closes(&mut stolen).await;
    refused(connect(&thief, address, Expected::CONTROL).await, "has been revoked");
    assert_eq!(ping(&mut other).await.unwrap(), 'g');
    connect(&region.credentials("worker-1"), address, Expected::CONTROL).await.unwrap();
}

#[tokio::test]
async fn a_ca_is_replaced_with_no_moment_at_which_nodes_refuse_each_other() {
    let region = Region::new();
    let old = region.copy_for("gateway-2");
    let meet = async |gateway: &Credentials| {
        let address = serve(&region.credentials("control-1"), Expected::GATEWAY).await;
        connect(gateway, address, Expected::CONTROL).await
    };
    meet(&old).await.unwrap();
    region.credentials("gateway-1");
    region.authority.rotate().unwrap();
    meet(&old).await.unwrap();
    for name in ["control-1", "gateway-1", "gateway-2"] {
        refused(region.authority.retire(), &format!("{name} still has a certificate"));
        region.authority.renew(&node(name).name, DEFAULT_VALIDITY).unwrap();
        meet(&region.credentials("gateway-1")).await.unwrap();
    }
    region.authority.retire().unwrap();
    meet(&region.credentials("gateway-1")).await.unwrap();
    refused(meet(&old).await, "another CA");
}

#[test]
fn adding_replaces_nothing_and_keys_are_private() {
    let region = Region::new();
    let add = |name| region.authority.add(&node(name), DEFAULT_VALIDITY);
    let files =
        || ["ca.key", "ca.pem", "worker-1.pem"].map(|it| fs::read(region.path(it)).unwrap());
    assert!(add("worker-1").unwrap());
    let before = files();
    assert!(!add("worker-1").unwrap() && add("worker:gpu.7").unwrap());
    for taken in ["control:worker-1", "worker:ca", "worker:site"] {
        refused(add(taken), "that name is taken");
    }
    assert_eq!(files(), before);
    for file in ["ca.key", "worker-1.pem"] {
        assert_eq!(fs::metadata(region.path(file)).unwrap().permissions().mode() & 0o777, 0o600);
    }
    let listed = region.authority.list().unwrap();
    assert!(listed.iter().map(|it| it.identity.name.as_str()).eq(["gpu.7", "worker-1"]));

    drop(region.authority);
    fs::remove_file(region.dir.path().join("ca.key")).unwrap();
    refused(Authority::create_or_open(region.dir.path()), "has no ca.key");
}
