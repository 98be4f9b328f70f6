//! The actor, on whose behalf a call is made. It travels in the request's metadata, so every call
//! can carry it.

use forkyard_model::Actor;
use tonic::metadata::MetadataValue;
use tonic::{Request, Status};

const KEY: &str = "forkyard-actor-bin";

pub(crate) fn attach<T>(actor: Option<&Actor>, message: T) -> Request<T> {
    let mut request = crate::trace::attach(Request::new(message));
    if let Some(actor) = actor {
        // Control refuses an empty value, so a failure to encode cannot free a call from its team's
        // limits.
        let bytes = rmp_serde::to_vec_named(actor).unwrap_or_default();
        request.metadata_mut().insert_bin(KEY, MetadataValue::from_bytes(&bytes));
    }
    request
}

/// Reads a request's actor, which is `None` for a call that a node makes for itself.
pub fn of<T>(request: &Request<T>) -> Result<Option<Actor>, Status> {
    let Some(value) = request.metadata().get_bin(KEY) else { return Ok(None) };
    let actor = value.to_bytes().ok().and_then(|bytes| rmp_serde::from_slice(&bytes).ok());
    actor.map(Some).ok_or_else(|| Status::invalid_argument("the call's actor cannot be read"))
}
