//! A control node that keeps sandboxes in a map and places them as a test says. What a real
//! region can be made to do is tested end to end, and is not here.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use forkyard_catalog::{
    Addresses, Cursor, EndReason, Filter, NewSandbox, Rejection, Sandbox, Source, State,
};
use forkyard_model::{
    Epoch, Placement, Revision, SandboxId, Shape, SnapshotId, Spec, TemplateName, UnixMillis,
};
use forkyard_rpc::control::control_server::Control;
use forkyard_rpc::control::*;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tonic::{Request, Response, Status};

#[derive(Default)]
pub struct ControlState {
    /// Each placement takes the first worker off this queue, but the last one always stays.
    pub workers: VecDeque<(&'static str, Addresses)>,
    pub sandboxes: BTreeMap<SandboxId, Located>,
    pub ended: BTreeMap<SandboxId, EndReason>,
    /// The stale sandboxes that `locate` answers from, when it acts as a lagging follower.
    pub follower: Option<BTreeMap<SandboxId, Located>>,
    pub no_quorum: bool,
    /// Whether the node applies a create, and then loses its quorum before it can answer.
    pub loses_answers: bool,
    pub refuses_replace: bool,
    /// Why the next pause is refused.
    pub refuses_pause: Option<Rejection>,
    pub placement: Placement,
    pub filter: Filter,
    pub keys: Vec<ApiKey>,
    /// Whether the region has yet to be raised to this build's format level.
    pub is_at_first_level: bool,
    pub calls: usize,
}

#[derive(Clone, Default)]
pub struct FakeControl {
    pub state: Arc<Mutex<ControlState>>,
    pub called: Arc<Notify>,
}

type Reply<T> = Result<Response<Answer<T>>, Status>;

impl ControlState {
    fn find(&self, id: &SandboxId) -> Result<Located, Rejection> {
        self.sandboxes.get(id).cloned().ok_or_else(|| match self.ended.get(id) {
            Some(reason) => Rejection::Ended { id: id.clone(), reason: reason.clone() },
            None => Rejection::UnknownSandbox(id.clone()),
        })
    }

    fn place(&mut self, mut sandbox: Sandbox) -> Result<Located, Rejection> {
        let first = self.workers.front().cloned();
        let (name, addresses) = first.ok_or(Rejection::NoCapacity("add a worker".into()))?;
        if self.workers.len() > 1 {
            self.workers.pop_front();
        }
        sandbox.worker = name.parse().expect("a worker's name");
        let located = Located {
            sandbox,
            addresses,
            worker_silent: false,
            revision: Revision(1),
            origin: "home".parse().expect("a worker's name"),
            durable: true,
        };
        self.sandboxes.insert(located.sandbox.id.clone(), located.clone());
        Ok(located)
    }

    fn new_sandbox(&self, new_sandbox: NewSandbox, spec: &Spec) -> Sandbox {
        let NewSandbox { id, team, token, metadata, env, network, .. } = new_sandbox;
        let mut spec = spec.clone();
        spec.metadata.extend(metadata);
        spec.env.extend(env);
        spec.network = network.unwrap_or(spec.network);
        Sandbox {
            id,
            team,
            egress_revision: Revision(1),
            template: TemplateName::base(),
            parent: None,
            snapshot: SnapshotId([0; 16]),
            shape: Shape { vcpus: 1, memory_mib: 512, disk_mib: 4096 },
            spec: spec.into(),
            token,
            worker: "unplaced".parse().expect("a worker's name"),
            epoch: Epoch::FIRST,
            started_at: UnixMillis(self.sandboxes.len() as u64),
            running_since: UnixMillis(0),
            deadline: UnixMillis(0),
            state: State::Running,
            checkpoints: Vec::new(),
            last_failure: None,
            made_by: None,
            last_request: 0,
            recent: Vec::new(),
            run_origin: None,
            saves: Default::default(),
            transit: None,
            last_move: None,
            started_under: None,
            spent: Default::default(),
            ordered_by: None,
        }
    }

    fn set_deadline(
        &mut self,
        id: SandboxId,
        deadline: UnixMillis,
        only_later: bool,
    ) -> Result<Located, Rejection> {
        let mut located = self.find(&id)?;
        let floor = if only_later { located.sandbox.deadline } else { UnixMillis(0) };
        located.sandbox.deadline = floor.max(deadline);
        self.sandboxes.insert(id, located.clone());
        Ok(located)
    }

    pub fn end(&mut self, id: &SandboxId, reason: EndReason) {
        self.sandboxes.remove(id);
        self.ended.insert(id.clone(), reason);
    }
}

impl FakeControl {
    fn lead<Q, T>(
        &self,
        request: Request<Q>,
        act: impl FnOnce(&mut ControlState, Q) -> Result<T, Rejection>,
    ) -> Reply<T> {
        let mut state = self.state.lock();
        state.calls += 1;
        self.called.notify_one();
        let answer = (!state.no_quorum).then(|| act(&mut state, request.into_inner()));
        Ok(Response::new(match answer.filter(|_| !state.no_quorum) {
            Some(answer) => answer.map_err(Refusal::Rejected),
            None => Err(Refusal::NotLeader { leader: None }),
        }))
    }
}

macro_rules! fake {
    ($($wait:ident $name:ident($request:ty) -> $reply:ty $(, $callers:ident $(: $check:ident)?)?;)*) => {
        trait Faked {$(
            fn $name(&self, _: Request<$request>) -> Reply<$reply> {
                Err(Status::unimplemented("no test here should ask this"))
            }
        )*}

        #[tonic::async_trait]
        impl Control for FakeControl {$(
            async fn $name(&self, request: Request<$request>) -> Reply<$reply> {
                Faked::$name(self, request)
            }
        )*}
    };
}

forkyard_rpc::control_calls!(fake);

impl Faked for FakeControl {
    fn create(&self, request: Request<Create>) -> Reply<Located> {
        self.lead(request, |state, create| {
            let Create { new_sandbox, template, spec, size, lifetime, placement, made_by } = create;
            if let Ok(first) = state.find(&new_sandbox.id) {
                return Ok(first);
            }
            let sandbox = Sandbox { made_by, ..state.new_sandbox(new_sandbox, &spec) };
            if template.as_str() != sandbox.template.as_str() {
                let name = template.as_str().parse().expect("a template's name");
                return Err(Rejection::UnknownTemplate { name, known: vec![sandbox.template] });
            }
            size.check(sandbox.shape)?;
            state.placement = placement;
            state.no_quorum = state.loses_answers;
            state.place(Sandbox { deadline: UnixMillis(0) + lifetime, ..sandbox })
        })
    }

    fn fork(&self, request: Request<Fork>) -> Reply<Children> {
        self.lead(request, |state, fork| {
            let Source::Sandbox(parent) = fork.source else {
                return Err(Rejection::UnknownSnapshot("any".into()));
            };
            let spec = state.find(&parent)?.sandbox.spec;
            state.placement = fork.placement;
            let children = fork.children.into_iter().map(|child| {
                let child = state.new_sandbox(child, &spec);
                state.place(Sandbox { parent: Some(parent.clone()), ..child })
            });
            Ok(children.collect())
        })
    }

    fn mark_unconfirmed(&self, request: Request<MarkUnconfirmed>) -> Reply<bool> {
        self.lead(request, |state, _| Ok(!state.is_at_first_level))
    }

    fn replace(&self, request: Request<Replace>) -> Reply<Located> {
        self.lead(request, |state, Replace { id, epoch, .. }| {
            let sandbox = state.find(&id)?.sandbox;
            if state.refuses_replace {
                return Err(Rejection::NotDurable(sandbox.snapshot));
            }
            state.place(Sandbox { epoch: epoch.next(), ..sandbox })
        })
    }

    fn set_timeout(&self, request: Request<SetTimeout>) -> Reply<Located> {
        self.lead(request, |state, SetTimeout { id, lifetime, only_later, .. }| {
            state.set_deadline(id, UnixMillis(0) + lifetime, only_later)
        })
    }

    fn set_network(&self, request: Request<SetNetwork>) -> Reply<Located> {
        self.lead(request, |state, SetNetwork { id, network, .. }| {
            let mut located = state.find(&id)?;
            Arc::make_mut(&mut located.sandbox.spec).network = network;
            state.sandboxes.insert(id, located.clone());
            Ok(located)
        })
    }

    fn resume(&self, request: Request<Resume>) -> Reply<Located> {
        self.lead(request, |state, Resume { id, lifetime, size, .. }| {
            let sandbox = state.find(&id)?.sandbox;
            if sandbox.is_paused() {
                size.check(sandbox.shape)?;
            }
            state.set_deadline(id, UnixMillis(0) + lifetime, true)
        })
    }

    fn pause(&self, request: Request<Pause>) -> Reply<()> {
        self.lead(request, |state, _| state.refuses_pause.take().map_or(Ok(()), Err))
    }

    fn end(&self, request: Request<End>) -> Reply<()> {
        self.lead(request, |state, End { id, reason, .. }| {
            state.find(&id).map(|_| state.end(&id, reason))
        })
    }

    fn get(&self, request: Request<Get>) -> Reply<Located> {
        self.lead(request, |state, Get { id }| state.find(&id))
    }

    fn locate(&self, request: Request<Get>) -> Reply<Located> {
        let mut state = self.state.lock();
        let Get { id } = request.into_inner();
        state.calls += 1;
        let answer = match &state.follower {
            Some(stale) => stale.get(&id).cloned().ok_or(Rejection::UnknownSandbox(id)),
            None => state.find(&id),
        };
        Ok(Response::new(answer.map_err(Refusal::Rejected)))
    }

    fn list(&self, request: Request<List>) -> Reply<Page> {
        self.lead(request, |state, List { filter, limit }| {
            let mut all: Vec<_> = state.sandboxes.values().cloned().collect();
            all.retain(|one| filter.after.as_ref().is_none_or(|last| one.sandbox.id > last.id));
            let next = all.get(limit).map(|_| &all[limit - 1].sandbox);
            let next = next.map(|last| Cursor { started_at: last.started_at, id: last.id.clone() });
            all.truncate(limit);
            state.filter = filter;
            Ok(Page { sandboxes: all, next })
        })
    }

    /// The gateway calls this all the time, so it is not counted in `calls`.
    fn access(&self, _: Request<GetAccess>) -> Reply<Option<Access>> {
        let state = self.state.lock();
        Ok(Response::new(match state.no_quorum {
            true => Err(Refusal::NotLeader { leader: None }),
            false => Ok(Some(Access {
                keys: state.keys.clone(),
                level: if state.is_at_first_level { 1 } else { 2 },
                ..Access::default()
            })),
        }))
    }

    fn region(&self, request: Request<()>) -> Reply<Region> {
        self.lead(request, |_, ()| Ok(Region { cluster: ClusterId([0; 16]), templates: vec![] }))
    }
}
