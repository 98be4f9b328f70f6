//! Raises the region's format level.

use forkyard_catalog::Command;
use forkyard_rpc::control::Answer;
use forkyard_rpc::operator::{Levels, MembershipError, Upgraded};
use tokio::time::Instant;

use super::OperatorService;
use crate::context::RequestContext;

impl OperatorService {
    pub(super) async fn raise_level(&self, context: &RequestContext) -> Answer<Upgraded> {
        let _changing = self.changing.lock().await;
        self.finish_joint_change().await?;
        let reports = self.member_reports().await.into_iter();
        let controls = reports.map(|(id, report)| {
            (format!("control node {id}"), report.ok().map(|report| report.supported_level))
        });
        let mut supported: Vec<_> = controls.collect();
        let gateways = self.gateways.running(Instant::now()).into_iter();
        supported
            .extend(gateways.map(|it| (format!("gateway {}", it.name), Some(it.level.max(1)))));
        let before = {
            let catalog = self.node.replica.catalog();
            let offers = catalog.workers().map(|worker| &worker.offer);
            supported.extend(offers.map(|it| (format!("worker {}", it.name), Some(it.level))));
            catalog.level()
        };
        let after = match common_level(before, &supported) {
            Ok(level) => level,
            Err(why) => return Ok(Err(why)),
        };
        if after > before {
            self.node.check_keys().await?;
            self.node.commit(context, Command::RaiseLevel { level: after }).await?;
            self.node.begin_to_encrypt(context).await?;
            tracing::info!(level = after, "raised the format level");
        }
        Ok(Ok(Levels { before, after }))
    }
}

/// Returns the highest format level that all nodes support. A node that gave no answer is known to
/// support only the current `level`. It is an error if such a node, or one that supports no more
/// while others do, keeps the region at that level.
fn common_level(level: u32, supported: &[(String, Option<u32>)]) -> Result<u32, MembershipError> {
    let levels = supported.iter().map(|(_, theirs)| theirs.unwrap_or(level).max(level));
    let lowest = levels.clone().min().unwrap_or(level);
    let highest = levels.max().unwrap_or(level);
    let behind = supported.iter().filter_map(|(node, theirs)| match theirs {
        Some(theirs) if *theirs > level || highest == level => None,
        Some(theirs) => Some(format!("{node} supports only level {theirs}")),
        None => Some(format!("{node} does not answer")),
    });
    let nodes: Vec<_> = behind.collect();
    if nodes.is_empty() { Ok(lowest) } else { Err(MembershipError::Behind { level, nodes }) }
}

#[test]
fn the_level_is_the_highest_that_all_support_or_those_behind_are_named() {
    let common = |levels: [Option<u32>; 3]| {
        let nodes: Vec<_> = ["a", "b", "c"].map(String::from).into_iter().zip(levels).collect();
        common_level(1, &nodes).map_err(|why| why.to_string())
    };
    assert_eq!(common([Some(1); 3]), Ok(1));
    assert_eq!(common([Some(3), Some(2), Some(4)]), Ok(2));
    let why = common([Some(2), Some(1), None]).unwrap_err();
    assert!(why.contains("level 1: b supports only level 1, c does not answer;"), "{why}");
}
