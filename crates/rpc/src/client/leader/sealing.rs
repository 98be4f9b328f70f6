//! The client of the `Sealing` service. A node of the first release has none, and while there is such
//! a node, the region is at format level 1 and has chosen no key.

use forkyard_model::SealingKeyId;
use futures::future::join_all;
use tokio::time::{sleep, timeout};
use tonic::{Code, Response, Status};

use super::{ASK_AGAIN_AFTER, ATTEMPT_TIMEOUT, ControlError, Leader, QUICK, Wait, call};
use crate::control::Answer;
use crate::sealing::sealing_client::SealingClient;
use crate::sealing::{Choice, Follow, KeysByNode, View};

type Reply<T> = Result<Response<Answer<T>>, Status>;

fn or_default<T: Default>(reply: Reply<T>) -> Reply<T> {
    match reply {
        Err(status) if status.code() == Code::Unimplemented => Ok(Response::new(Ok(T::default()))),
        reply => reply,
    }
}

impl Leader {
    /// Returns the region's current choice of key, and reports that the caller has `keys`.
    pub async fn choice(&self, keys: Vec<SealingKeyId>) -> Result<Choice, ControlError> {
        self.follow_choice(QUICK, Follow { keys, waits: false, known: None }).await
    }

    /// Waits, through any outage, for a choice that is not `known`.
    pub async fn next_choice(&self, keys: Vec<SealingKeyId>, known: Choice) -> Choice {
        let request = Follow { keys, waits: true, known };
        loop {
            let rest = sleep(ASK_AGAIN_AFTER);
            match self.follow_choice(Wait::Poll, request.clone()).await {
                Ok(choice) if choice.is_some() && choice != known => return choice,
                _ => rest.await,
            }
        }
    }

    async fn follow_choice(&self, wait: Wait, request: Follow) -> Result<Choice, ControlError> {
        let send = |node, it| async move { or_default(SealingClient::new(node).follow(it).await) };
        call(&self.nodes, wait, request, send).await
    }

    pub async fn keys_by_node(&self) -> Result<KeysByNode, ControlError> {
        let send =
            |node, ()| async move { or_default(SealingClient::new(node).keys_by_node(()).await) };
        call(&self.nodes, QUICK, (), send).await
    }

    /// Returns the views of the control nodes that answer.
    pub async fn sealing_views(&self) -> Vec<View> {
        let ask = |channel| async move {
            let view = timeout(ATTEMPT_TIMEOUT, SealingClient::new(channel).view(())).await;
            Some(view.ok()?.ok()?.into_inner())
        };
        let asked = self.nodes.known().into_iter().map(|node| ask(node.channel.clone()));
        join_all(asked).await.into_iter().flatten().collect()
    }
}
