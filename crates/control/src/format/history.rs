//! Two regions' logs, which between them use every command and leave every kind of row, state, role
//! and end reason.

use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::*;
use forkyard_model::Contents::{DiskOnly, Everything};
use forkyard_model::*;

const NOW: UnixMillis = UnixMillis(1_700_000_000_000);
const DEADLINE: UnixMillis = UnixMillis(1_700_000_300_000);
const SHAPE: Shape = Shape { vcpus: 1, memory_mib: 512, disk_mib: 4096 };
const INCARNATION: Incarnation = Incarnation([2; 16]);
const BASE: SnapshotId = SnapshotId([3; 16]);
const FORKED: SnapshotId = SnapshotId([4; 16]);

fn id(text: &str) -> SandboxId {
    text.parse().unwrap()
}

fn worker() -> WorkerName {
    "worker-1".parse().unwrap()
}

fn layers() -> Vec<LayerUse> {
    vec![LayerUse { id: LayerId { snapshot: BASE, part: 1 }, stored_bytes: 70_000 }]
}

fn sealed(byte: u8) -> Sealed {
    Sealed(vec![byte; Sealed::OVERHEAD + 1])
}

fn network() -> Arc<Network> {
    let list = |texts: &[&str]| texts.iter().map(|text| text.parse().unwrap()).collect();
    let secrets = [SecretRef([40; 16])].into();
    let header = HeaderRule { name: "authorization".into(), value: sealed(3), secrets };
    Arc::new(Network {
        internet: false,
        allow: list(&["192.0.2.1", "*.a.test"]),
        deny: list(&["2001:db8::/32"]),
        dns_servers: vec![[192, 0, 2, 53].into()],
        rules: [("b.a.test".parse().unwrap(), vec![header])].into(),
    })
}

fn child(name: &str, worker: WorkerName) -> Child {
    let metadata = [("n".into(), name.into())].into();
    let env = [("B".into(), sealed(1))].into();
    let token = TokenDigest::of(b"token");
    let settings = vec![Setting::WakeOnTraffic(true)];
    let team = TeamName::default();
    let network = (name == "g").then(network);
    Child {
        new_sandbox: NewSandbox { id: id(name), team, token, metadata, env, settings, network },
        worker,
    }
}

fn fork(source: Source, snapshot: SnapshotId, children: Vec<Child>) -> Command {
    Command::Fork { source, snapshot, children, now: NOW, deadline: DEADLINE }
}

fn publish(byte: u8) -> Command {
    let snapshot = SnapshotId([byte; 16]);
    Command::Publish { snapshot, incarnation: INCARNATION, layers: layers(), now: NOW }
}

fn pause(name: &str, byte: u8, contents: Contents) -> Command {
    Command::Pause { id: id(name), snapshot: SnapshotId([byte; 16]), contents, now: NOW }
}

fn checkpoint(byte: u8) -> Command {
    let checkpoint = Checkpoint {
        snapshot: SnapshotId([byte; 16]),
        at: NOW,
        label: "ls".into(),
        sealed_label: None,
    };
    Command::TakeCheckpoint { id: id("a"), checkpoint }
}

fn keep(of: &str, byte: u8, name: Option<SnapshotName>) -> Command {
    let id = id(of);
    let snapshot = SnapshotId([byte; 16]);
    let expires_at = UnixMillis::NEVER;
    Command::Keep { id, snapshot, contents: Everything, name, now: NOW, expires_at }
}

fn register(name: WorkerName, accelerator: Accelerator) -> Command {
    let offer = Offer {
        name,
        incarnation: INCARNATION,
        addresses: Addresses { rpc: "w:1".into(), proxy: "w:2".into() },
        metrics: Some("w:3".into()),
        capacity: Resources { vcpus: 16, memory_mib: 8192 },
        compat: Compat {
            vmm: "qemu".into(),
            vmm_version: "10.0".into(),
            accelerator,
            cpu_class: "qemu64".into(),
            needs: None,
        },
        capabilities: None,
        level: 1,
    };
    Command::Register { offer, replaces: None, sent: Revision(1), now: NOW }
}

pub fn replay(commands: &[impl Into<Proposal> + Clone]) -> Vec<Row> {
    let mut catalog = Catalog::default();
    for (index, command) in (1..).zip(commands) {
        let applied = catalog.apply(Revision(index), command.clone());
        assert_eq!(applied.result, Ok(()), "entry {index}");
    }
    catalog.rows().collect()
}

/// The log of one region, and the log of a second that is restored from the first one's backup.
pub fn histories() -> [Vec<Proposal>; 2] {
    let mut first = sandboxes();
    moves(&mut first);
    let mut first = proposals(first);
    first.extend(teams());
    first.extend(proposals(templates()));
    first.extend(proposals(volumes()));
    let [kept, deleted] = [BackupId([30; 16]), BackupId([31; 16])];
    first.extend(proposals([
        Command::Release {
            worker: worker(),
            incarnation: INCARNATION,
            snapshots: vec![BASE],
            except: vec![],
        },
        Command::RaiseLevel { level: 1 },
        Command::SetControl { id: 1, address: None },
        Command::SetControl { id: 4, address: Some("c:1".into()) },
        Command::Backup { id: deleted, now: NOW },
        Command::DeleteBackup { id: deleted },
        Command::Backup { id: kept, now: NOW },
    ]));
    let second = vec![
        Command::Found { cluster: ClusterId([32; 16]) },
        Command::Restore { backup: kept, rows: replay(&first), now: NOW },
        Command::Backup { id: BackupId([33; 16]), now: NOW },
        Command::Retire { region: ClusterId([1; 16]) },
    ];
    [first, proposals(second)]
}

fn proposals(commands: impl IntoIterator<Item = Command>) -> Vec<Proposal> {
    commands.into_iter().map(Proposal::from).collect()
}

fn blob(byte: u8) -> Blob {
    Blob { id: BlobId([byte; 16]), bytes: 7 }
}

fn claim(byte: u8) -> Command {
    Command::ClaimBlob {
        requester: Requester::Team(TeamName::default()),
        id: blob(byte).id,
        now: NOW,
    }
}

fn templates() -> Vec<Command> {
    use TemplateChange::*;
    let change = |change| Command::Template { team: TeamName::default(), change, now: NOW };
    let name: TemplateName = "web".parse().unwrap();
    let tags = |tag: &str| std::collections::BTreeSet::from([tag.parse().unwrap()]);
    let build_options =
        BuildOptions { tags: tags("default"), vcpus: Some(2), ..BuildOptions::default() };
    let request =
        |build| change(Request { build, name: name.clone(), build_options: build_options.clone() });
    let [ready, failed, running, waiting] = [1, 2, 3, 4].map(BuildId::from_u128);
    let copy = SnapshotId([50; 16]);
    let runner = 5;
    let to = BuildBase { snapshot: BASE, shape: Shape { vcpus: 2, ..SHAPE }, contents: DiskOnly };
    let failure = BuildFailure {
        step: Some("2".into()),
        message: "exit status 1".into(),
        sealed_message: None,
    };
    vec![
        change(Prune),
        request(ready),
        request(failed),
        request(running),
        request(waiting),
        claim(51),
        change(Cache { key: CacheKey([51; 16]), item: Item::Upload(blob(51)) }),
        change(Derive { key: CacheKey([50; 16]), from: "base".parse().unwrap(), to, copy }),
        claim(52),
        change(Run { build: running, runner, log: Some((blob(52), 1)) }),
        change(End { build: failed, runner, outcome: Err(failure), log: None }),
        change(End {
            build: ready,
            runner,
            outcome: Ok(BuildOutput { warm: copy, cold: copy, quiet: copy }),
            log: None,
        }),
        change(Tag { target: "web".parse().unwrap(), tags: tags("v1") }),
        change(Untag { name: name.clone(), tags: tags("v1") }),
        change(Share { name: name.clone(), public: true }),
    ]
}

fn volumes() -> Vec<Command> {
    use VolumeChange::*;
    let requester = Requester::Team(TeamName::default());
    let kept = VolumeId([60; 16]);
    let deleted = VolumeId([61; 16]);
    let of =
        |volume, change| Command::Volume { requester: requester.clone(), volume, change, now: NOW };
    let attributes =
        Attributes { mode: Some(0o600), uid: Some(1), gid: None, modified_at: Some(DEADLINE) };
    let make = |inode, name: &str, content| {
        of(
            kept,
            Make { inode, parent: ROOT, name: name.into(), content, attributes, replace: false },
        )
    };
    let mounts = vec![Mount::new(kept, "data".parse().unwrap(), "/data").unwrap()];
    let write =
        Write { inode: 2, after: Some(0), version: 9, blob: Some(blob(62)), modified_at: None };
    vec![
        of(kept, Create("data".parse().unwrap())),
        of(deleted, Create("gone".parse().unwrap())),
        of(deleted, Delete),
        make(2, "file", Content::File(None)),
        make(3, "folder", Content::Folder),
        make(4, "link", Content::Link("file".into())),
        make(5, "removed", Content::Folder),
        of(kept, Remove { inode: 5, parent: ROOT, name: "removed".into(), recursive: false }),
        of(kept, Move { inode: 4, parent: 3, name: "moved".into(), replace: true }),
        of(kept, Set { inode: ROOT, attributes }),
        Command::Create {
            child: child("v", worker()),
            template: "web".parse().unwrap(),
            spec: Arc::new(Spec { mounts, ..Spec::default() }),
            size: Size::default(),
            made_by: None,
            now: NOW,
            deadline: DEADLINE,
        },
        claim(62),
        Command::Volume {
            requester: Requester::Run(id("v"), Epoch::FIRST),
            volume: kept,
            change: write,
            now: NOW,
        },
        claim(63),
        claim(64),
        Command::DropBlob { requester: requester.clone(), id: blob(64).id },
    ]
}

fn teams() -> Vec<Proposal> {
    let [team, gone]: [TeamName; 2] = ["blue", "gone"].map(|name| name.parse().unwrap());
    let key = ApiKey {
        id: KeyId([41; 16]),
        team: team.clone(),
        digest: TokenDigest::of(b"key"),
        label: "ci".into(),
        scopes: Scope::ALL.into(),
        created_at: NOW,
        expires_at: DEADLINE,
        revoked_at: None,
    };
    let secret = |byte, name: &str| Command::PutSecret {
        secret: Arc::new(Secret {
            team: team.clone(),
            name: name.parse().unwrap(),
            id: SecretId([byte; 16]),
            reference: SecretRef([byte; 16]),
            placeholder: Some(sealed(4)),
            value: sealed(5),
            version: 1,
            metadata: [("k".into(), "v".into())].into(),
            created_at: NOW,
            updated_at: NOW,
        }),
    };
    let by = |key, team, command| Proposal {
        audit: Some(Attribution { actor: Actor { key, team }, at: NOW }),
        trace: None,
        command,
    };
    let quotas =
        Quotas { vcpus: Some(8), requests_per_second: 5.try_into().ok(), ..Quotas::default() };
    vec![
        by(KeyRef::Config(1), None, Command::PutTeam { name: team.clone(), quotas }),
        Command::PutTeam { name: gone.clone(), quotas }.into(),
        Command::DeleteTeam { name: gone }.into(),
        Command::IssueKey { key: key.clone() }.into(),
        by(KeyRef::Issued(key.id), Some(team.clone()), secret(42, "kept")),
        secret(43, "deleted").into(),
        Proposal {
            audit: None,
            trace: Some(Trace { request: RequestId([44; 16]), span: 45 }),
            command: Command::DeleteSecret { team: team.clone(), id: SecretId([43; 16]) },
        },
        secret(46, "gone").into(),
        Command::DeleteSecret { team: team.clone(), id: SecretId([46; 16]) }.into(),
        Command::RevokeKey { id: key.id, now: NOW }.into(),
    ]
}

/// Appends entries in which a worker is drained of one sandbox, and is then lost with three.
fn moves(log: &mut Vec<Command>) {
    let lost: WorkerName = "worker-4".parse().unwrap();
    let every = Some(Duration::from_secs(60));
    let create = |name, autosave, failover| Command::Create {
        child: child(name, lost.clone()),
        template: "base".parse().unwrap(),
        spec: Arc::new(Spec {
            policy: Policy { autosave, failover, ..Policy::default() },
            ..Spec::default()
        }),
        size: Size::default(),
        made_by: None,
        now: NOW,
        deadline: DEADLINE,
    };
    let snapshot = |byte| SnapshotId([byte; 16]);
    let save = |name, byte| Command::Save { id: id(name), snapshot: snapshot(byte), now: NOW };
    let incarnation = INCARNATION;
    let epoch = Epoch::FIRST;
    let now = NOW;
    log.extend([
        register(lost.clone(), Accelerator::Tcg),
        create("p", every, false),
        create("q", every, true),
        create("r", every, false),
        create("s", None, false),
        Command::Drain { worker: lost.clone(), draining: true, now },
        Command::Drain { worker: "worker-3".parse().unwrap(), draining: true, now },
        save("p", 20),
        publish(20),
        Command::Evacuate { id: id("p"), epoch, snapshot: snapshot(21), now },
        publish(21),
        Command::Land { id: id("p"), epoch, worker: worker(), now },
        save("p", 22),
        Command::SetPolicy {
            id: id("k"),
            settings: vec![Setting::Autosave { every, failover: true }],
        },
        save("k", 23),
        Command::Abandon { snapshot: snapshot(23), incarnation, reason: "full".into(), now },
        Command::Verdict { worker: lost.clone(), incarnation, silent: true, now },
    ]);
    let judged = Revision(log.len() as u64);
    log.push(Command::WriteOff { worker: lost.clone(), judged, now });
    log.push(Command::RemoveWorker { worker: lost, judged, now });
}

fn sandboxes() -> Vec<Command> {
    let other: WorkerName = "worker-2".parse().unwrap();
    let policy = Policy {
        on_timeout: OnTimeout::Pause(Everything),
        wake_on_traffic: true,
        retention: Some(Duration::from_secs(3600)),
        idle: Some(Duration::from_millis(1500)),
        checkpoints: 2,
        private_preview: true,
        ..Policy::default()
    };
    let metadata = [("k".into(), "v".into())].into();
    let env = [("É".into(), sealed(2))].into();
    let end = |name, epoch, reason| Command::End { id: id(name), epoch, reason, now: DEADLINE };
    let set_policy = |name, settings| Command::SetPolicy { id: id(name), settings };
    let time_out = |name| Command::SetDeadline { id: id(name), deadline: NOW, only_later: false };
    let saved: SnapshotName = "saved:v1".parse().unwrap();
    let names = ["b", "c", "d", "e", "f", "h", "i", "j", "k"];
    let mut children = names.map(|name| child(name, worker())).to_vec();
    children.push(child("g", other.clone()));
    vec![
        Command::Found { cluster: ClusterId([1; 16]) },
        register(worker(), Accelerator::Tcg),
        register(other.clone(), Accelerator::Tcg),
        register("worker-3".parse().unwrap(), Accelerator::Kvm),
        Command::HoldSnapshot { worker: worker(), incarnation: INCARNATION, snapshot: BASE },
        Command::AddTemplate {
            name: TemplateName::base(),
            worker: worker(),
            incarnation: INCARNATION,
            snapshot: BASE,
            shape: SHAPE,
            layers: layers(),
            edition: None,
        },
        Command::Create {
            child: child("a", other.clone()),
            template: "base".parse().unwrap(),
            spec: Arc::new(Spec { metadata, env, policy, ..Spec::default() }),
            size: Size { vcpus: Some(1), ..Size::default() },
            made_by: Some(9),
            now: NOW,
            deadline: DEADLINE,
        },
        Command::Replace { id: id("a"), epoch: Epoch::FIRST, worker: worker(), now: NOW },
        fork(Source::Sandbox(id("a")), FORKED, children),
        Command::Abandon {
            snapshot: FORKED,
            incarnation: INCARNATION,
            reason: "full".into(),
            now: NOW,
        },
        pause("a", 5, Everything),
        publish(5),
        Command::SetToken { id: id("a"), token: TokenDigest::of(b"new") },
        Command::Resume {
            id: id("a"),
            epoch: Epoch(2),
            request: 11,
            worker: worker(),
            contents: DiskOnly,
            shape: None,
            now: NOW,
            deadline: DEADLINE,
        },
        checkpoint(6),
        checkpoint(7),
        Command::Rollback {
            id: id("a"),
            epoch: Epoch(3),
            request: 12,
            to: SnapshotId([7; 16]),
            worker: worker(),
            now: NOW,
            deadline: DEADLINE,
        },
        keep("e", 8, None),
        publish(8),
        Command::DeleteSnapshot {
            team: TeamName::default(),
            name: SnapshotId([8; 16]).to_string().parse().unwrap(),
        },
        keep("e", 9, Some(saved.clone())),
        publish(9),
        fork(Source::Named(saved), SnapshotId([10; 16]), vec![child("l", worker())]),
        fork(Source::Sandbox(id("l")), SnapshotId([11; 16]), vec![child("m", worker())]),
        fork(Source::Sandbox(id("m")), SnapshotId([12; 16]), vec![child("n", worker())]),
        end("l", None, EndReason::Killed { request: 7 }),
        end("m", Some(Epoch::FIRST), EndReason::WorkerRestarted(worker())),
        end("c", Some(Epoch::FIRST), EndReason::NotStarted("slow".into())),
        Command::EndFamily { root: id("d"), request: 13 },
        pause("f", 13, DiskOnly),
        publish(13),
        keep("f", 17, None),
        pause("h", 14, Everything),
        publish(14),
        pause("i", 15, Everything),
        Command::Abandon {
            snapshot: SnapshotId([15; 16]),
            incarnation: INCARNATION,
            reason: "full".into(),
            now: NOW,
        },
        set_policy("h", vec![Setting::Retention(Some(Duration::ZERO))]),
        set_policy(
            "b",
            vec![Setting::OnTimeout(OnTimeout::Kill), Setting::Idle(None), Setting::Checkpoints(0)],
        ),
        Command::SetNetwork { id: id("k"), request: 14, network: network() },
        time_out("b"),
        time_out("j"),
        Command::Expire { now: NOW, seed: SnapshotId([16; 16]) },
        Command::Verdict { worker: other, incarnation: INCARNATION, silent: true, now: NOW },
    ]
}
