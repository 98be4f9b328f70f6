//! Each node's config, for a person to read and edit. A key that has a default is left out, so that
//! it follows the release.

use forkyard_tls::Role;
use toml::Value;

use super::plan::{Node, Plan};
use crate::bootstrap::{API_PORT, CONTROL_PORT, PROXY_PORT, WORKER_PORT};
use crate::node::config::STORE_ENV_FILE;

pub fn of(node: &Node, plan: &Plan) -> String {
    let role = node.identity.role;
    let name = &node.identity.name;
    let own = match role {
        Role::Control => control(node, plan),
        Role::Gateway => gateway(node, plan),
        Role::Worker => worker(node, plan),
    };
    format!(
        r#"# {name}, on {host}. After a change: systemctl restart forkyard-{role}

node_certificate = "{name}.pem"
metrics_listen = "{metrics}"
# The same on every node. Its credentials are in ../{STORE_ENV_FILE}.
store = {store}

{own}"#,
        host = node.host,
        role = role.as_str(),
        metrics = node.metrics(),
        store = Value::from(plan.store.to_string()),
    )
}

fn control(node: &Node, plan: &Plan) -> String {
    let entry = |peer: &Node| {
        format!("    {{ id = {}, address = \"{}\" }},\n", peer.number, peer.at(CONTROL_PORT))
    };
    format!(
        r#"id = {id}
dir = "/var/lib/forkyard/control"
listen = "{listen}"
peers = [
{peers}]
"#,
        id = node.number,
        listen = node.at(CONTROL_PORT),
        peers = plan.all(Role::Control).map(entry).collect::<String>(),
    )
}

fn gateway(node: &Node, plan: &Plan) -> String {
    format!(
        r#"listen = "{listen}"
controls = {controls}

# The same on every gateway. These keys have every scope, and sandboxes' tokens derive from the secret.
api_keys = ["{key}"]
token_secret = "{secret}"

# Preview URLs are PORT-ID.domain, so point *.domain at the gateways.
# domain = "sandboxes.example.com:{API_PORT}"

# From the region's CA, for the gateways' addresses. With a domain, use one that covers *.domain too.
tls_certificate = "site.pem"
# tls_key = "privkey.pem"
"#,
        listen = node.at(API_PORT),
        controls = controls(plan),
        key = plan.api_key,
        secret = plan.token_secret,
    )
}

fn worker(node: &Node, plan: &Plan) -> String {
    format!(
        r#"name = "{name}"
dir = "/var/lib/forkyard/worker"
listen = "{listen}"
proxy_listen = "{proxy}"
controls = {controls}

# "kvm", or "tcg" for emulation, which is slow and no security boundary.
accelerator = "{accelerator}"

# If the workers' processors differ, name one of QEMU's models that all of them can provide.
# cpu_baseline = "EPYC-Milan-v1"
"#,
        accelerator = plan.accelerator,
        name = node.identity.name,
        listen = node.at(WORKER_PORT),
        proxy = node.at(PROXY_PORT),
        controls = controls(plan),
    )
}

fn controls(plan: &Plan) -> Value {
    Vec::from_iter(plan.all(Role::Control).map(|node| node.at(CONTROL_PORT).to_string())).into()
}
