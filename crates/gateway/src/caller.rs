//! The team, key and scopes that a request has been authenticated as.

use std::collections::BTreeSet;

use forkyard_model::{KeyRef, Scope, TeamName};

use crate::tokens::TokenOwner;

pub const API_KEY_HEADER: &str = "x-api-key";

#[derive(Clone)]
pub struct Caller {
    pub team: TeamName,
    pub key: KeyRef,
    /// The owner that is named in the tokens which this caller is given.
    pub token_owner: TokenOwner,
    pub scopes: BTreeSet<Scope>,
}

impl Caller {
    pub fn may(&self, needed: Scope) -> bool {
        self.scopes.iter().any(|scope| scope.covers(needed))
    }
}
