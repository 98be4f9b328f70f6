//! Generates the gRPC clients and servers. The messages are the serde types in `src/`.

use tonic_build::manual::{Builder, Method, Service};

/// Each method is its name, request and reply, with the types as `src/<module>.rs` names them.
fn service(name: &str, methods: &[(&str, &str, &str)]) -> Service {
    let service = Service::builder().name(name).package("forkyard.v1");
    let service = methods.iter().fold(service, |service, (method, request, reply)| {
        let words = method.split('_').map(|word| word[..1].to_uppercase() + &word[1..]);
        let method = Method::builder()
            .name(method)
            .route_name(words.collect::<String>())
            .input_type(format!("super::{request}"))
            .output_type(format!("super::{reply}"))
            .codec_path("crate::codec::MessagePack");
        service.method(method.build())
    });
    service.build()
}

fn main() {
    let control = service(
        "Control",
        &[
            ("create", "Create", "Answer<super::Located>"),
            ("fork", "Fork", "Answer<super::Children>"),
            ("replace", "Replace", "Answer<super::Located>"),
            ("pause", "Pause", "Answer<()>"),
            ("resume", "Resume", "Answer<super::Located>"),
            ("settled", "Get", "Answer<Option<super::Located>>"),
            ("keep", "Keep", "Answer<()>"),
            ("await_snapshot", "AwaitSnapshot", "Answer<Option<super::Weighed>>"),
            ("list_snapshots", "ListSnapshots", "Answer<super::SnapshotPage>"),
            ("delete_snapshot", "DeleteSnapshot", "Answer<()>"),
            ("take_checkpoint", "TakeCheckpoint", "Answer<super::Located>"),
            ("rollback", "Rollback", "Answer<super::Located>"),
            ("set_policy", "SetPolicy", "Answer<super::Located>"),
            ("set_network", "SetNetwork", "Answer<super::Located>"),
            ("family", "GetFamily", "Answer<super::FamilyAndWorkers>"),
            ("end_family", "EndFamily", "Answer<super::SandboxIds>"),
            ("set_timeout", "SetTimeout", "Answer<super::Located>"),
            ("end", "End", "Answer<()>"),
            ("get", "Get", "Answer<super::Located>"),
            ("locate", "Get", "Answer<super::Located>"),
            ("list", "List", "Answer<super::Page>"),
            ("region", "Nothing", "Answer<super::Region>"),
            ("node_addresses", "Nothing", "Answer<super::NodeAddresses>"),
            ("incarnation", "WorkerName", "Answer<Option<super::Incarnation>>"),
            ("enlist", "Enlist", "Answer<super::ClusterId>"),
            ("renew", "Renew", "Answer<super::Lease>"),
            ("tidy", "Tidy", "Answer<super::LayerIds>"),
            ("claim", "Claim", "Answer<()>"),
            ("poll", "Poll", "Answer<Option<super::News>>"),
            ("add_template", "AddTemplate", "Answer<()>"),
            ("publish", "Publish", "Answer<()>"),
            ("abandon", "Abandon", "Answer<()>"),
            ("access", "GetAccess", "Answer<Option<super::Access>>"),
            ("teams", "Nothing", "Answer<super::TeamStatuses>"),
            ("team", "TeamName", "Answer<super::TeamStatus>"),
            ("put_team", "PutTeam", "Answer<super::TeamStatus>"),
            ("delete_team", "DeleteTeam", "Answer<()>"),
            ("issue_key", "ApiKey", "Answer<()>"),
            ("revoke_key", "KeyId", "Answer<()>"),
            ("events", "ListEvents", "Answer<super::Events>"),
            ("lately", "GetLately", "Answer<super::Lately>"),
            ("follow", "Follow", "Answer<Option<super::Happenings>>"),
            ("spending", "GetSpending", "Answer<super::Spending>"),
            ("secrets", "ListSecrets", "Answer<super::SecretPage>"),
            ("put_secret", "Secret", "Answer<()>"),
            ("delete_secret", "DeleteSecret", "Answer<()>"),
            ("change_template", "ChangeTemplate", "Answer<()>"),
            ("templates", "ListTemplates", "Answer<super::TemplateViews>"),
            ("build", "GetBuild", "Answer<super::Build>"),
            ("cached", "GetCached", "Answer<Option<super::Item>>"),
            ("foundation", "GetFoundation", "Answer<super::Foundation>"),
            ("volumes", "TeamName", "Answer<super::Volumes>"),
            ("change_volume", "ChangeVolume", "Answer<Option<super::VolumeNode>>"),
            ("read_volume", "ReadVolume", "Answer<super::VolumeNodes>"),
            ("claim_blob", "ClaimBlob", "Answer<()>"),
            ("sealed_counts", "Nothing", "Answer<super::SealedCounts>"),
            ("overview", "Nothing", "Answer<super::Overview>"),
            ("drain", "Drain", "Answer<()>"),
            ("residents", "WorkerName", "Answer<super::Residents>"),
            ("remove_worker", "WorkerName", "Answer<()>"),
            ("inventory", "Nothing", "Answer<super::Inventory>"),
            ("backup", "BackupId", "Answer<super::BackupInfo>"),
            ("delete_backup", "BackupId", "Answer<()>"),
            ("restore", "Restore", "Answer<super::Restored>"),
            ("retire", "ClusterId", "Answer<()>"),
        ],
    );
    let raft = service(
        "Raft",
        &[
            ("append", "Envelope", "Envelope"),
            ("vote", "Envelope", "Envelope"),
            ("pre_vote", "Envelope", "Envelope"),
            ("hand_over", "Envelope", "Envelope"),
            ("snapshot", "Envelope", "Envelope"),
        ],
    );
    let operator = service(
        "Operator",
        &[
            ("report", "Detail", "Report"),
            ("announce", "Gateway", "Nothing"),
            ("members", "Members", "Answer<Option<super::Members>>"),
            ("add_control", "Add", "Answer<super::Added>"),
            ("remove_control", "NodeId", "Answer<super::Removed>"),
            ("upgrade", "Nothing", "Answer<super::Upgraded>"),
        ],
    );
    let worker = service(
        "Worker",
        &[
            ("await_run", "AwaitRun", "RunOutcome"),
            ("await_network", "AwaitRun", "NetworkOutcome"),
            ("await_capture", "AwaitCapture", "CaptureOutcome"),
            ("captured_bytes", "SnapshotIds", "CapturedBytes"),
            ("unstored", "SandboxId", "Lines"),
        ],
    );
    let lender = service(
        "Lender",
        &[
            ("draft", "AwaitCapture", "Lent"),
            ("frames", "Wanted", "Frames"),
            ("await_upload", "SnapshotId", "Uploading"),
        ],
    );
    let pager = service(
        "Pager",
        &[
            ("open", "Open", "Opened"),
            ("attach", "Attach", "Nothing"),
            ("bind", "Bind", "DeviceState"),
            ("learn", "VmId", "Nothing"),
            ("prepare", "Prepare", "Nothing"),
            ("seal", "Seal", "Changed"),
            ("watch", "VmId", "Fault"),
            ("close", "VmId", "Nothing"),
            ("publish", "Upload", "Layers"),
            ("draft", "SnapshotId", "Draft"),
            ("frames", "Wanted", "Frames"),
            ("borrow", "Borrow", "Nothing"),
            ("warm", "SnapshotId", "Nothing"),
            ("release", "SnapshotId", "Nothing"),
            ("cached", "Nothing", "LayerIds"),
            ("metrics", "Nothing", "Exposition"),
            ("ping", "Nothing", "Nothing"),
            ("take_over", "Nothing", "Inventory"),
            ("record", "Record", "Nothing"),
            ("forget", "VmId", "Nothing"),
            ("in_use", "Nothing", "InUse"),
            ("evict", "LayerIds", "Nothing"),
            ("empty_cache", "Nothing", "Nothing"),
            ("uncopied", "Nothing", "Bytes"),
        ],
    );
    Builder::new().compile(&[control, raft, operator, worker, lender, pager]);
}
