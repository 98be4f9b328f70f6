//! Converts the store's credentials from a file in a shell's syntax to one in systemd's.

use std::path::Path;

use anyhow::{Result, ensure};
use forkyard_store::Location;

use crate::node::config::read_variables;

const HEADING: &str = "# The store's credentials, as NAME='value', for every node on this host.\n";

pub fn for_hosts(file: Option<&Path>, store: &Location) -> Result<String> {
    let variables = file.map(read_variables).transpose()?.unwrap_or_default();
    let file = file.unwrap_or(Path::new("")).display();
    let mut text = HEADING.to_owned();
    for (name, value) in &variables {
        ensure!(!value.is_empty(), "{name} is empty in {file}; give its value, or leave it out");
        ensure!(!value.contains('\''), "{name} in {file} has a ', which cannot be passed on");
        text += &format!("{name}='{value}'\n");
    }
    let has = |wanted| variables.iter().any(|(name, _)| name == wanted);
    let id = has("AWS_ACCESS_KEY_ID");
    let secret = has("AWS_SECRET_ACCESS_KEY");
    // A store with an endpoint of its own needs a key, because only AWS itself knows a host's role.
    ensure!(
        id == secret && (id || store.endpoint().is_none()),
        "the store {store} needs credentials: give --store-env a file that sets both \
         AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    );
    Ok(text)
}
