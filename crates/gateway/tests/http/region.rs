//! A real gateway in front of the fakes.

use std::collections::BTreeMap;

use forkyard_encryption::Keys;
use forkyard_gateway::Config;
use forkyard_model::SandboxId;
use forkyard_rpc::control::control_server::ControlServer;
use forkyard_tls::{Authority, Credentials, Expected, Listener};
use http::{HeaderMap, Method};
use parking_lot::MutexGuard;
use reqwest::RequestBuilder;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tonic::service::Routes;

use crate::fake_control::{ControlState, FakeControl};
use crate::fake_worker::{self, Waiting};

pub const KEY: &str = "e2b_test";

pub struct Region {
    control: FakeControl,
    control_address: String,
    pub gateway: String,
    http: reqwest::Client,
    pub authority: Authority,
    pub certs: TempDir,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Value,
}

impl Reply {
    /// Checks that this is an error in the API's form.
    #[track_caller]
    pub fn refused(&self, status: u16, words: &str) -> &Self {
        assert_eq!((self.status, &self.body["code"]), (status, &json!(status)), "{self:?}");
        assert!(text(&self.body["message"]).contains(words), "{words:?} is not in {self:?}");
        self
    }

    pub fn forbids_retry(&self) -> bool {
        self.headers.get("should-retry").is_some_and(|value| value == "false")
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().expect("a string")
}

pub fn id_of(sandbox: &Value) -> SandboxId {
    text(&sandbox["sandboxID"]).parse().expect("an id")
}

fn credentials(authority: &Authority, node: &str) -> Credentials {
    authority.credentials(&node.parse().expect("a node")).expect("credentials")
}

pub async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
    let address = listener.local_addr().expect("an address").to_string();
    (listener, address)
}

pub async fn send(request: RequestBuilder) -> Reply {
    let response = request.send().await.expect("an answer");
    let status = response.status().as_u16();
    let headers = response.headers().clone();
    Reply { status, headers, body: response.json().await.unwrap_or_default() }
}

impl Region {
    /// Starts a region with one worker, `home`, whose runs are ready at once.
    pub async fn start() -> Self {
        let control = FakeControl::default();
        let (listener, control_address) = listen().await;
        let certs = TempDir::new().expect("a folder");
        let authority = Authority::create_or_open(certs.path()).expect("a CA");
        credentials(&authority, "gateway");
        authority.keep_secret(Keys::FILE, Keys::generate).expect("sealing keys");
        let listener =
            Listener::for_nodes(listener, &credentials(&authority, "control"), Expected::GATEWAY);
        tokio::spawn(forkyard_rpc::serve(
            listener,
            Routes::new(ControlServer::new(control.clone())),
        ));
        let home =
            fake_worker::start(control.clone(), credentials(&authority, "worker:home"), None).await;
        control.state.lock().workers.push_back(("home", home));
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build();
        let http = http.expect("a client");
        let mut region =
            Self { control, control_address, gateway: String::new(), http, authority, certs };
        region.change_gateway().await;
        region
    }

    /// Later requests go to a new gateway, which has nothing cached.
    pub async fn change_gateway(&mut self) {
        self.configure_gateway(|_| {}).await;
    }

    pub async fn configure_gateway(&mut self, change: impl FnOnce(&mut Config)) {
        let (listener, address) = listen().await;
        let mut config = Config {
            listen: listener.local_addr().expect("an address"),
            node_certificate: self.certs.path().join("gateway.pem"),
            dir: self.certs.path().into(),
            tls_certificate: None,
            tls_key: None,
            plain_http: false,
            controls: vec![self.control_address.clone()],
            api_keys: vec!["another".into(), KEY.into()],
            token_secret: "a secret that is long enough".into(),
            domain: None,
            max_lifetime_seconds: None,
            wait_for_room_seconds: 0,
            store: None,
            registries: Default::default(),
        };
        change(&mut config);
        tokio::spawn(forkyard_gateway::serve(listener, config, forkyard_rpc::Health::default()));
        self.gateway = address;
    }

    /// Later runs go to the worker `away`, and wait for the test's verdict.
    pub async fn intercept_starts(&self) -> mpsc::UnboundedReceiver<Waiting> {
        let (sender, starts) = mpsc::unbounded_channel();
        let away = fake_worker::start(
            self.control.clone(),
            credentials(&self.authority, "worker:away"),
            Some(sender),
        )
        .await;
        self.state().workers = [("away", away)].into();
        starts
    }

    pub fn state(&self) -> MutexGuard<'_, ControlState> {
        self.control.state.lock()
    }

    /// A sandbox's environment, opened as its worker would open it.
    pub fn env_of(&self, id: &SandboxId) -> BTreeMap<String, String> {
        let sandbox = self.state().sandboxes[id].sandbox.clone();
        let keys = Keys::beside(&self.certs.path().join("gateway.pem")).expect("the keys");
        keys.open_env(&sandbox.team, &sandbox.spec.env).expect("sealed values")
    }

    pub async fn until(&self, condition: impl Fn(&ControlState) -> bool) {
        while !condition(&self.state()) {
            self.control.called.notified().await;
        }
    }

    pub fn keyless(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("http://{}{path}", self.gateway))
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.keyless(method, path).header("X-API-KEY", KEY)
    }

    pub fn inside(&self, sandbox: &Value, path: &str) -> RequestBuilder {
        (self.keyless(Method::POST, path))
            .header("E2b-Sandbox-Id", text(&sandbox["sandboxID"]))
            .header("X-Access-Token", text(&sandbox["envdAccessToken"]))
    }

    pub async fn get(&self, path: &str) -> Reply {
        send(self.request(Method::GET, path)).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Reply {
        send(self.request(Method::POST, path).json(&body)).await
    }

    pub async fn create(&self) -> Value {
        let reply = self.post("/v2/sandboxes", json!({"templateID": "base"})).await;
        assert_eq!(reply.status, 201, "{reply:?}");
        reply.body
    }
}
