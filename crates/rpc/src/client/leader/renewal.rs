//! Keeps a gateway's or a worker's certificate renewed.

use std::convert::Infallible;

use forkyard_tls::{Credentials, Expected};
use tokio::time::timeout;

use super::{ATTEMPT_TIMEOUT, Leader};
use crate::certificates::certificates_client::CertificatesClient;
use crate::{chain, node_channel};

impl Leader {
    pub async fn keep_renewed(self, credentials: Credentials) -> Infallible {
        credentials.keep_renewed(|| self.renewal()).await
    }

    /// Gets a renewed certificate from the first control node that gives one. Nodes of the first
    /// release do not have the call.
    pub async fn renewal(&self) -> Result<Vec<u8>, String> {
        let mut refusals = Vec::new();
        for node in self.nodes.known() {
            // The usual connection may have been opened with a file that has since been replaced.
            let channel = node_channel(&node.address, &self.nodes.credentials, Expected::CONTROL);
            let mut client = CertificatesClient::new(channel.map_err(|error| chain(&error))?);
            let why = match timeout(ATTEMPT_TIMEOUT, client.renew(())).await {
                Ok(Ok(renewal)) => return Ok(renewal.into_inner().into_vec()),
                Ok(Err(status)) => chain(&status),
                Err(_) => "no answer".to_owned(),
            };
            refusals.push(format!("{}: {why}", node.address));
        }
        Err(refusals.join("; "))
    }
}
