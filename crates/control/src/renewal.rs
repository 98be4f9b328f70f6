//! Renews the certificates of gateways and workers, and this node's own.

use std::convert::Infallible;
use std::sync::Arc;

use forkyard_rpc::certificates::Renewal;
use forkyard_rpc::certificates::certificates_server::{Certificates, CertificatesServer};
use forkyard_rpc::{calling_worker, chain};
use forkyard_tls::{Credentials, Peer};
use tonic::{Request, Response, Status};

use crate::replica::Replica;

pub struct Service {
    credentials: Credentials,
    replica: Arc<Replica>,
}

pub fn service(credentials: &Credentials, replica: &Arc<Replica>) -> CertificatesServer<Service> {
    CertificatesServer::new(Service { credentials: credentials.clone(), replica: replica.clone() })
}

pub async fn keep_own_renewed(credentials: &Credentials) -> Infallible {
    let renew = || std::future::ready(credentials.own_renewal().map_err(|error| chain(&error)));
    credentials.clone().keep_renewed(renew).await
}

#[tonic::async_trait]
impl Certificates for Service {
    async fn renew(&self, request: Request<()>) -> Result<Response<Renewal>, Status> {
        let peer = request.extensions().get::<Peer>();
        let peer = peer.ok_or_else(|| Status::permission_denied("the caller is not a node"))?;
        // A removed worker gets no renewal, so that the certificate on a retired host expires.
        if let Some(name) = calling_worker(&request)
            && self.replica.catalog().worker(name).is_none()
        {
            return Err(Status::permission_denied(format!("{name} is not in this region")));
        }
        let renewal = self.credentials.renewal_for(peer);
        let renewal = renewal.map_err(|error| Status::failed_precondition(chain(&error)))?;
        tracing::info!(node = %peer.identity(), "renewed a certificate");
        Ok(Response::new(renewal.into()))
    }
}
