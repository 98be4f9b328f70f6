//! Adds and removes control nodes, one at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use forkyard_catalog::Command;
use forkyard_rpc::control::{Answer, POLL_WAIT};
use forkyard_rpc::operator::*;
use openraft::async_runtime::WatchReceiver;
use openraft::{ChangeMembers, EmptyNode};
use tokio::time::{sleep, timeout};

use super::{ASK_WITHIN, OperatorService};
use crate::context::RequestContext;

/// How long the two commits of a change of voters may take, or the handing over of the lead.
const STEP_WITHIN: Duration = Duration::from_secs(4);
const CHECK_EVERY: Duration = Duration::from_millis(50);
/// A learner that is this few entries behind the leader would not delay commits as a voter.
const CAUGHT_UP_ENTRIES: u64 = 256;
/// The room for a host's name and a port.
const MAX_ADDRESS_BYTES: usize = 260;

impl OperatorService {
    pub(super) async fn add_node(
        &self,
        context: &RequestContext,
        Add { id, address }: Add,
    ) -> Answer<Added> {
        let address = address.trim().to_owned();
        let changing = self.changing.lock().await;
        self.finish_joint_change().await?;
        if let Err(why) = self.check_new_member(id, &address).await {
            return Ok(Err(why));
        }
        self.record_addresses(context).await?;
        self.node
            .commit(context, Command::SetControl { id, address: Some(address.clone()) })
            .await?;
        if self.membership().voter_ids().any(|voter| voter == id) {
            return Ok(Ok(true));
        }
        if self.membership().get_node(&id).is_none() {
            self.change(ChangeMembers::AddNodes([(id, EmptyNode {})].into())).await?;
        }
        // A learner that never catches up must not keep anyone from removing it.
        drop(changing);
        match timeout(POLL_WAIT, self.catch_up(id)).await {
            Ok(caught_up) => caught_up?,
            Err(_) => return Ok(Ok(false)),
        }
        let _changing = self.changing.lock().await;
        self.change(ChangeMembers::AddVoterIds([id].into())).await?;
        tracing::info!(id, address, "added a control node");
        Ok(Ok(true))
    }

    async fn check_new_member(&self, id: NodeId, address: &str) -> Result<(), MembershipError> {
        let ours = self.brief_report();
        let member = ours.members.iter().find(|member| member.id == id);
        if ours.removed.contains(&id) {
            return Err(MembershipError::IdUsed(id));
        }
        if member.is_none() && ours.members.len() >= MAX_CONTROLS {
            return Err(MembershipError::TooMany);
        }
        let address = address.to_owned();
        let channel =
            self.node.addresses.dial(&address).filter(|_| address.len() <= MAX_ADDRESS_BYTES);
        let channel = channel.ok_or_else(|| MembershipError::Address(address.clone()))?;
        let theirs = ask(channel, Detail::Brief, ASK_WITHIN).await;
        let theirs = theirs
            .map_err(|cause| MembershipError::Unreachable { address: address.clone(), cause })?;
        let is_ours = theirs.cluster == ours.cluster;
        match member {
            _ if theirs.id != id => {
                Err(MembershipError::OtherNode { address, found: theirs.id, id })
            }
            _ if theirs.cluster.is_some() && !is_ours => Err(MembershipError::OtherRegion(address)),
            _ if theirs.supported_level < ours.level => Err(MembershipError::TooOld {
                level: ours.level,
                supported: theirs.supported_level,
            }),
            // A member may move to a new address with its folder. Any other node would be a second
            // node with the same id.
            Some(member) if is_ours || member.address.as_ref() == Some(&address) => Ok(()),
            Some(_) => Err(MembershipError::IdUsed(id)),
            None if is_ours => Err(MembershipError::IdUsed(id)),
            None if !theirs.filling || theirs.last_index.is_some() => {
                Err(MembershipError::OtherRegion(address))
            }
            None => Ok(()),
        }
    }

    async fn catch_up(&self, id: NodeId) -> Answer<()> {
        loop {
            self.node.leading()?;
            let goal =
                self.brief_report().applied_index.map(|at| at.saturating_sub(CAUGHT_UP_ENTRIES));
            if let Ok(theirs) = self.report_of(id).await
                && !theirs.filling
                && theirs.applied_index >= goal
            {
                return Ok(());
            }
            sleep(CHECK_EVERY).await;
        }
    }

    pub(super) async fn remove_node(
        &self,
        context: &RequestContext,
        id: NodeId,
    ) -> Answer<Removed> {
        let _changing = self.changing.lock().await;
        self.finish_joint_change().await?;
        let membership = self.membership();
        if membership.voter_ids().any(|voter| voter == id) {
            let others = membership.voter_ids().filter(|voter| *voter != id).collect();
            let successor = match best_successor(&others, &self.member_reports().await, id) {
                Ok(successor) => successor,
                Err(why) => return Ok(Err(why)),
            };
            self.record_addresses(context).await?;
            if id == self.id() {
                // The caller then asks the next leader, which completes the removal.
                self.hand_over(successor).await;
                return Err(self.node.not_leader());
            }
            self.change(ChangeMembers::RemoveVoters([id].into())).await?;
        } else if membership.get_node(&id).is_some() {
            self.change(ChangeMembers::RemoveNodes([id].into())).await?;
        } else if !self.node.replica.catalog().controls().contains_key(&id) {
            return Ok(Err(MembershipError::NoSuchNode(id)));
        }
        self.node.commit(context, Command::SetControl { id, address: None }).await?;
        tracing::info!(id, "removed a control node");
        Ok(Ok(()))
    }

    async fn hand_over(&self, successor: NodeId) {
        tracing::info!(successor, "handing over the lead");
        _ = self.node.raft.trigger().transfer_leader(successor).await;
        let mut raft = self.node.raft.server_metrics();
        let replaced = async {
            while raft.borrow_and_update().current_leader.is_none_or(|leader| leader == self.id()) {
                raft.changed().await.ok()?;
            }
            Some(())
        };
        _ = timeout(STEP_WITHIN, replaced).await;
    }

    /// Records the members' addresses in the catalog, since a node that joins does not have the
    /// founders in its `peers`.
    async fn record_addresses(&self, context: &RequestContext) -> Answer<()> {
        for Member { id, address, .. } in self.brief_report().members {
            let is_recorded = self.node.replica.catalog().controls().contains_key(&id);
            if address.is_some() && !is_recorded {
                // With an actor, the audit log would show this as a node that the operator added.
                self.node.commit(&context.unaudited(), Command::SetControl { id, address }).await?;
            }
        }
        Ok(())
    }

    /// Checks that this node leads, and finishes a change of voters that was left half done. In
    /// that state a commit needs a quorum of both the old voters and the new.
    pub(super) async fn finish_joint_change(&self) -> Answer<()> {
        self.node.read(|_| Ok(())).await?;
        if self.membership().get_joint_config().len() > 1 {
            self.change(ChangeMembers::AddVoterIds(BTreeSet::new())).await?;
        }
        Ok(())
    }

    async fn change(&self, change: ChangeMembers<NodeId, EmptyNode>) -> Answer<()> {
        match timeout(STEP_WITHIN, self.node.raft.change_membership(change, false)).await {
            Ok(Ok(_)) => Ok(()),
            _ => Err(self.node.not_leader()),
        }
    }
}

/// Of the voters that would be `left` without node `id`, returns the one with the longest log.
/// Fails if too few of them answer to form a quorum.
fn best_successor(
    left: &BTreeSet<NodeId>,
    reports: &BTreeMap<NodeId, Result<Report, String>>,
    id: NodeId,
) -> Result<NodeId, MembershipError> {
    let present = |id: &NodeId| reports.get(id)?.as_ref().ok().filter(|report| !report.filling);
    let absent: BTreeSet<_> = left.iter().copied().filter(|id| present(id).is_none()).collect();
    match left.iter().filter_map(present).max_by_key(|report| report.last_index) {
        Some(best) if absent.len() * 2 < left.len() => Ok(best.id),
        _ if left.is_empty() => Err(MembershipError::LastVoter(id)),
        _ => Err(MembershipError::NoQuorum { id, absent }),
    }
}
