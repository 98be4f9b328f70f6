//! Messages, and a network that loses, delays and repeats them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use forkyard_catalog::*;
use forkyard_gateway_core::WorkerAnswer;
use forkyard_model::*;
use rand::RngExt;
use rand::rngs::SmallRng;

use crate::clients::Request;

pub type RunName = (SandboxId, Epoch);

/// Names one call of a gateway's. Its repeats have the same id, and only the first reply counts.
pub type CallId = u64;

/// Where each sandbox that a request named is, once the request has had its effect.
pub type Sandboxes = Vec<Result<Located, Rejection>>;

/// The worker that made a call. The answer goes to that process alone, since connections end with it.
#[derive(Debug, Clone)]
pub struct Caller {
    pub host: usize,
    pub process: u64,
    pub name: WorkerName,
    pub incarnation: Incarnation,
}

/// What a worker asks of control.
#[derive(Debug, Clone)]
pub enum Call {
    Register(Box<Offer>, Option<Incarnation>),
    Renew { asked_at: Duration },
    Poll { after: Revision },
    Report(u64, Box<Command>),
    Tidy { applied: Revision, in_use: BTreeSet<SnapshotId>, only_layers: Vec<LayerUse> },
}

/// What control tells a worker.
#[derive(Debug, Clone)]
pub enum Answer {
    Registered,
    Superseded,
    Lease { asked_at: Duration, lease: Lease },
    Assigned(Assignment),
    Reported(u64),
}

/// What control or a worker tells a gateway.
#[derive(Debug, Clone)]
pub enum Reply {
    Control(Result<Sandboxes, Rejection>),
    Worker(WorkerAnswer),
    StillStarting,
    /// The host is up, but its worker's process is not.
    NotListening,
}

#[derive(Debug, Clone)]
pub enum Message {
    Call(Caller, Call),
    Answer(Caller, Answer),
    /// A gateway's request to control, with an id if the gateway waits for the reply.
    Request(Option<CallId>, Request),
    AwaitRun {
        call: CallId,
        host: usize,
        run: RunName,
        revision: Revision,
    },
    /// A reply comes from the host that it names, or else from control.
    Reply {
        call: CallId,
        host: Option<usize>,
        reply: Reply,
    },
}

pub struct Network {
    pub rng: SmallRng,
    pub is_faulty: bool,
    /// For each host, until when nothing leaves it and until when nothing reaches it.
    pub cuts: BTreeMap<usize, (Duration, Duration)>,
    in_flight: BTreeMap<(Duration, u64), Message>,
    sent: u64,
}

impl Network {
    pub fn new(rng: SmallRng) -> Self {
        Self { rng, is_faulty: false, cuts: [].into(), in_flight: [].into(), sent: 0 }
    }

    pub fn send(&mut self, now: Duration, message: Message) {
        let cut = |host: &usize| self.cuts.get(host).copied().unwrap_or_default();
        let is_cut = match &message {
            Message::Call(Caller { host, .. }, _) | Message::Reply { host: Some(host), .. } => {
                now < cut(host).0
            }
            Message::Answer(Caller { host, .. }, _) | Message::AwaitRun { host, .. } => {
                now < cut(host).1
            }
            Message::Request(..) | Message::Reply { host: None, .. } => false,
        };
        let copies = match self.rng.random_range(0..100) {
            _ if is_cut => 0,
            0..5 if self.is_faulty => 0,
            5..15 if self.is_faulty => 2,
            _ => 1,
        };
        for _ in 0..copies {
            let longest = if self.is_faulty && self.rng.random_bool(0.05) { 25_000 } else { 200 };
            let delay = Duration::from_millis(self.rng.random_range(0..longest));
            self.sent += 1;
            self.in_flight.insert((now + delay, self.sent), message.clone());
        }
    }

    pub fn arrivals(&mut self, now: Duration) -> Vec<Message> {
        let later = self.in_flight.split_off(&(now, u64::MAX));
        std::mem::replace(&mut self.in_flight, later).into_values().collect()
    }
}
