//! Generates the gRPC clients and servers. The messages are the serde types in `src/services/`.

#[path = "src/calls.rs"]
mod calls;

use std::io::{self, Write};
use std::{env, fs};

use tonic_build::manual::{Builder, Method, Service};

/// The methods whose name on the wire differs from their name in the code. Nodes of other releases
/// call them by the second.
const WIRE_NAMES: [(&str, &str); 9] = [
    ("build_base", "foundation"),
    ("hold_snapshot", "claim"),
    ("keys_by_node", "holdings"),
    ("recent_story", "lately"),
    ("release_holds", "tidy"),
    ("resolve_checkpoint", "settle_checkpoint"),
    ("take_capture", "seal"),
    ("usage", "spending"),
    ("worker_load", "residents"),
];

fn wire_name(method: &str) -> &str {
    WIRE_NAMES.iter().find(|(name, _)| *name == method).map_or(method, |(_, wire)| wire)
}

/// The method's name in a request's path.
fn route_name(method: &str) -> String {
    wire_name(method).split('_').map(|word| word[..1].to_uppercase() + &word[1..]).collect()
}

/// Generates one service. Each method is given as its name, request and reply, with the types as
/// `src/services/<module>.rs` names them. A method whose name ends in `_stream` takes a stream of
/// requests.
fn service(name: &str, methods: &[(&str, &str, &str)]) -> io::Result<()> {
    let service = Service::builder().name(name).package("forkyard.v1");
    let service = methods.iter().fold(service, |service, (method, request, reply)| {
        let is_stream = method.ends_with("_stream");
        let method = Method::builder()
            .name(method)
            .route_name(route_name(method))
            .input_type(format!("super::{request}"))
            .output_type(format!("super::{reply}"))
            .codec_path("crate::codec::MessagePack");
        service.method(if is_stream { method.client_streaming() } else { method }.build())
    });
    Builder::new().compile(&[service.build()]);
    list_messages(name, methods)
}

/// Adds a module that lists the service's requests and replies, for the test that pins their bytes.
fn list_messages(service: &str, methods: &[(&str, &str, &str)]) -> io::Result<()> {
    let folder = env::var("OUT_DIR").map_err(io::Error::other)?;
    let path = format!("{folder}/forkyard.v1.{service}.rs");
    let mut file = fs::File::options().append(true).open(path)?;
    writeln!(file, "#[cfg(test)] pub(crate) mod messages {{ use forkyard_fixtures::Message;")?;
    writeln!(file, "pub fn all() -> Vec<Message> {{ vec![")?;
    for (method, request, reply) in methods {
        let method = wire_name(method);
        for (half, kind) in [("request", request), ("reply", reply)] {
            writeln!(file, r#"Message::of::<super::{kind}>("{service}.{method}.{half}"),"#)?;
        }
    }
    writeln!(file, "] }} }}")
}

macro_rules! control_service {
    ($($wait:ident $name:ident($request:ty) -> $reply:ty $(, $callers:ident $(: $check:ident)?)?;)*) => {{
        list_callers(&[$($((stringify!($name), stringify!($callers)),)?)*])?;
        service("Control", &[$(
            (stringify!($name), &*named(stringify!($request)), &*answer(stringify!($reply))),
        )*])
    }};
}

/// Writes the table of the `Control` calls that name their callers, for `src/transport/server.rs`.
fn list_callers(calls: &[(&str, &str)]) -> io::Result<()> {
    let folder = env::var("OUT_DIR").map_err(io::Error::other)?;
    let row = |(method, callers): &(&str, &str)| format!("({:?}, {callers})", route_name(method));
    let rows: Vec<_> = calls.iter().map(row).collect();
    fs::write(format!("{folder}/control_callers.rs"), format!("&[{}]", rows.join(", ")))
}

fn named(kind: &str) -> String {
    kind.replace("()", "Nothing")
}

fn answer(reply: &str) -> String {
    match named(reply).split_once('<') {
        Some((outer, inner)) => format!("Answer<{outer}<super::{inner}>"),
        None => format!("Answer<super::{}>", named(reply)),
    }
}

fn main() -> io::Result<()> {
    control_calls!(control_service)?;
    service(
        "Raft",
        &[
            ("append", "Envelope", "Envelope"),
            ("vote", "Envelope", "Envelope"),
            ("pre_vote", "Envelope", "Envelope"),
            ("hand_over", "Envelope", "Envelope"),
            ("snapshot", "Envelope", "Envelope"),
            ("snapshot_stream", "Envelope", "Envelope"),
        ],
    )?;
    service(
        "Operator",
        &[
            ("report", "Detail", "Report"),
            ("announce", "Gateway", "Nothing"),
            ("members", "Members", "Answer<Option<super::Members>>"),
            ("add_control", "Add", "Answer<super::Added>"),
            ("remove_control", "NodeId", "Answer<super::Removed>"),
            ("upgrade", "Nothing", "Answer<super::Upgraded>"),
        ],
    )?;
    service("Certificates", &[("renew", "Nothing", "Renewal")])?;
    service(
        "Sealing",
        &[
            ("follow", "Follow", "Answer<super::Choice>"),
            ("view", "Nothing", "View"),
            ("keys_by_node", "Nothing", "Answer<super::KeysByNode>"),
        ],
    )?;
    service(
        "Worker",
        &[
            ("await_run", "AwaitRun", "RunOutcome"),
            ("await_network", "AwaitRun", "NetworkOutcome"),
            ("await_capture", "AwaitCapture", "CaptureOutcome"),
            ("captured_bytes", "SnapshotIds", "CapturedBytes"),
            ("run_memory", "AwaitRun", "MeasuredMemory"),
            ("unstored", "SandboxId", "Lines"),
        ],
    )?;
    service(
        "Lender",
        &[
            ("draft", "AwaitCapture", "Lent"),
            ("frames", "Wanted", "Frames"),
            ("await_upload", "SnapshotId", "Uploading"),
        ],
    )?;
    service(
        "Pager",
        &[
            ("open", "Open", "Opened"),
            ("attach", "Attach", "Nothing"),
            ("bind", "Bind", "DeviceState"),
            ("learn", "VmId", "Nothing"),
            ("prepare", "Prepare", "Nothing"),
            ("take_capture", "TakeCapture", "Changed"),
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
            ("rekey", "StoreKey", "Nothing"),
            ("set_keys", "ObjectKeys", "Nothing"),
            ("record", "Record", "Nothing"),
            ("forget", "VmId", "Nothing"),
            ("in_use", "Nothing", "InUse"),
            ("evict", "LayerIds", "Nothing"),
            ("empty_cache", "Nothing", "Nothing"),
            ("uncopied", "Nothing", "Bytes"),
            ("usage", "Nothing", "Usage"),
        ],
    )
}
