//! Whether a node's keys are the region's, as far as the control nodes can tell.

use std::path::Path;

use forkyard_encryption::{ControlKeys, Keys};
use forkyard_model::SealingKeyId;
use forkyard_rpc::Leader;
use forkyard_rpc::sealing::View;
use forkyard_tls::{Credentials, Role};

use super::finding::Finding;

/// Checks a node's key file. `credentials` are absent if the node's certificate is unusable, which
/// has a finding of its own.
pub async fn examine(
    role: Role,
    certificate: &Path,
    credentials: Option<&Credentials>,
    controls: &[String],
) -> Finding {
    let (file, ids) = match role {
        Role::Control => (ControlKeys::FILE, ControlKeys::beside(certificate).map(|it| it.ids())),
        _ => (Keys::FILE, Keys::beside(certificate).map(|keys| keys.ids().collect())),
    };
    let remedy = format!("Copy the region's {file} here from the CA's folder.");
    let ids = match ids {
        Ok(ids) => ids,
        Err(error) => return Finding::error("sealing", &error, &remedy),
    };
    let views = match credentials.and_then(|it| Leader::new(controls, it).ok()) {
        Some(control) => control.sealing_views().await,
        None => Vec::new(),
    };
    match wanted(&views) {
        Some(key) if ids.contains(&key) => {
            Finding::ok("sealing", format!("{file} has the region's key, {key}"))
        }
        Some(key) => {
            Finding::fail("sealing", format!("{file} lacks the region's key, {key}"), remedy)
        }
        None => Finding::ok(
            "sealing",
            format!("{file} has key {}; no control node names another", ids[0]),
        ),
    }
}

/// The key that the region has chosen, or else the one that it will.
fn wanted(views: &[View]) -> Option<SealingKeyId> {
    let chosen = views.iter().find_map(|view| Some(view.choice?.key));
    chosen.or_else(|| views.iter().find_map(|view| view.keys.as_ref()?.first().copied()))
}
