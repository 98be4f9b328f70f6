//! Each team's share of the catalog's bytes.

use std::collections::BTreeMap;

use forkyard_catalog::*;
use forkyard_model::limits::{MAX_METADATA_BYTES, MAX_VOLUME_NODES};
use forkyard_model::*;

use crate::region::*;

const GIB: u64 = 1 << 30;

fn team(name: &str) -> TeamName {
    name.parse().unwrap()
}

fn admits(catalog: &Catalog, budget: u64, command: &Command) -> bool {
    let check = |growth| catalog.check_budget(budget, &growth, &BTreeMap::new()).is_ok();
    catalog.growth(command).is_none_or(check)
}

fn large_sandbox(region: &mut Region) -> Sandbox {
    let metadata = pairs(&[("k", &"v".repeat(MAX_METADATA_BYTES - 1))]);
    region.create_from("base", Spec { metadata, ..Spec::default() }, Placement::Auto).unwrap()
}

fn keep(region: &mut Region, sandbox: &Sandbox) -> Command {
    let id = sandbox.id.clone();
    let snapshot = region.snapshot_id();
    let now = region.now();
    let contents = Contents::Everything;
    let expires_at = UnixMillis::NEVER;
    Command::Keep { id, snapshot, contents, name: None, now, expires_at }
}

fn volume_change(name: &str, volume: u8, change: VolumeChange) -> Command {
    let requester = Requester::Team(team(name));
    let volume = VolumeId([volume; 16]);
    Command::Volume { requester, volume, change, now: UnixMillis(0) }
}

fn make(inode: Inode, name: &str) -> VolumeChange {
    let name = name.into();
    let content = Content::File(None);
    let attributes = Attributes::default();
    VolumeChange::Make { inode, parent: ROOT, name, content, attributes, replace: true }
}

#[test]
fn each_greedy_team_stops_at_half_of_what_the_others_leave() {
    let mut region = Region::even(&["a"], 8);
    let budget = 8 << 20;
    for name in ["first", "second", "third"] {
        let share = (budget - region.catalog.bytes()) / 2;
        region.act_as(name, Quotas::default());
        let sandbox = large_sandbox(&mut region);
        region.pause(&sandbox);
        loop {
            let command = keep(&mut region, &sandbox);
            if !admits(&region.catalog, budget, &command) {
                break;
            }
            region.commit(command.clone());
            assert_eq!(region.catalog.growth(&command), None, "a repeat needs no room");
        }
        let used = region.catalog.bytes_of(&team(name));
        assert!((share - 70_000..=share).contains(&used), "{name} has {used} of {share}");
    }
    assert_eq!(region.catalog.largest_team().unwrap().0, &team("first"));
}

#[test]
fn a_team_with_no_room_can_free_save_and_overwrite_but_make_nothing() {
    let mut region = Region::even(&["a"], 8);
    let sandbox = large_sandbox(&mut region);
    let kept = region.keep(&sandbox, "");
    let create_volume =
        |id| volume_change("default", id, VolumeChange::Create("v".parse().unwrap()));
    region.commit(create_volume(1));
    region.commit(volume_change("default", 1, make(2, "file")));
    let id = sandbox.id.clone();
    let now = region.now();
    let snapshot = region.snapshot_id();
    let source = Source::Sandbox(id.clone());
    let children = [region.new_sandbox(), region.new_sandbox()];
    let fork = region.planner().fork(&source, snapshot, &children, MINUTE, Placement::Auto);
    let fork = fork.unwrap().unwrap();
    assert!(region.catalog.growth(&fork).unwrap().bytes > 2 * MAX_METADATA_BYTES as u64);
    let new_file = volume_change("default", 1, make(3, "other"));
    for command in [fork, keep(&mut region, &sandbox), create_volume(2), new_file] {
        assert!(!admits(&region.catalog, 0, &command), "{command:?}");
    }

    let cut_off = Network { internet: false, ..Network::default() }.into();
    for command in [
        volume_change("default", 1, make(3, "file")),
        volume_change("default", 1, VolumeChange::Delete),
        Command::SetNetwork { id: id.clone(), request: 1, network: cut_off },
        Command::Pause { id: id.clone(), snapshot, contents: Contents::Everything, now },
        Command::DeleteSnapshot { team: team("default"), name: called(kept) },
        Command::End { id, epoch: None, reason: EndReason::Killed { request: 1 }, now },
    ] {
        assert!(admits(&region.catalog, 0, &command), "{command:?}");
        region.commit(command);
    }
    assert_eq!(region.catalog.bytes(), 0);
}

#[test]
fn two_full_volumes_of_one_team_stop_no_other_teams_files() {
    let mut region = Region::even(&["a"], 8);
    region.commit(Command::RaiseLevel { level: 2 });
    for (name, volume) in [("big", 1), ("big", 2), ("small", 3)] {
        region.act_as(name, Quotas::default());
        let create = VolumeChange::Create(format!("v{volume}").parse().unwrap());
        region.commit(volume_change(name, volume, create));
    }
    let files = [1, 2].into_iter().flat_map(|volume| {
        let root = region.catalog.node(VolumeId([volume; 16]), ROOT).unwrap().clone();
        (2..=MAX_VOLUME_NODES as Inode).map(move |inode| {
            let name = inode.to_string();
            let content = Content::File(None);
            Row::Node(Node { inode, parent: ROOT, name, content, ..root.clone() }.into())
        })
    });
    region.catalog = region.catalog.rows().chain(files).collect();

    let one_too_many = region.apply(volume_change("big", 1, make(Inode::MAX, "file"))).result;
    assert!(matches!(one_too_many, Err(Rejection::OverQuota(_))), "{one_too_many:?}");
    let file = volume_change("small", 3, make(2, "file"));
    assert!(admits(&region.catalog, GIB, &file));
    region.commit(file);
}
