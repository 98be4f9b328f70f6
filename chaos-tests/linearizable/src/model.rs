//! What the API promises of one sandbox, one snapshot name or one idempotency key, when requests
//! come one at a time.
//!
//! A region also acts unasked. It may give a running sandbox a newer epoch, by a drain or a
//! failover, and a fault may end one. Whether a fault explains that is judged elsewhere.

use serde::Deserialize;

/// A request, with what it answered.
#[derive(Debug, Clone, Deserialize)]
#[serde(tag = "step", rename_all = "kebab-case")]
pub enum Step {
    Pause,
    Resume,
    Rollback,
    /// The sandbox is left paused, because its run never started, or was lost after a save.
    FallBack,
    SetTimeout {
        days: u32,
    },
    Kill,
    Get {
        paused: bool,
        epoch: u64,
        days: u32,
    },
    /// A refusal, or a request that had nothing to change, shows the state.
    SawPaused,
    SawRunning,
    /// A fork or a snapshot of the sandbox was made.
    SawAlive,
    SawKilled,
    SawLost,

    Name {
        snapshot: String,
    },
    /// A delete that is sent twice answers that it found nothing, so `found` may be false anyway.
    Unname {
        found: bool,
    },
    LookUp {
        snapshot: Option<String>,
    },

    CreateWithKey {
        sandbox: String,
    },
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
enum Lifecycle {
    #[default]
    Running,
    Paused,
    Killed,
    Lost,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct State {
    lifecycle: Lifecycle,
    /// The least that the sandbox's epoch can be.
    epoch: u64,
    /// The last timeout that was set. A create, a fork or a resume gives one of less than a day.
    days: u32,
    /// What the name or the key stands for.
    bound: Option<String>,
}

impl State {
    /// The state after `step`, or `None` if the step cannot have happened in this state.
    fn after(&self, step: &Step) -> Option<Self> {
        use {Lifecycle::*, Step::*};
        let same = self.clone();
        let next_run = Self { lifecycle: Running, epoch: self.epoch + 1, ..self.clone() };
        match (step, self.lifecycle) {
            (Pause | FallBack, Running) => Some(Self { lifecycle: Paused, ..same }),
            (Resume | Rollback, Paused) => Some(Self { days: 0, ..next_run }),
            (Rollback, Running) => Some(next_run),
            (&SetTimeout { days }, Running) => Some(Self { days, ..same }),
            (Kill, Running | Paused) | (SawKilled, Killed) => {
                Some(Self { lifecycle: Killed, ..same })
            }
            (SawLost, Running | Lost) => Some(Self { lifecycle: Lost, ..same }),
            (&Get { paused: false, epoch, days }, Running) if days == self.days => {
                (epoch >= self.epoch).then_some(Self { epoch, ..same })
            }
            (&Get { paused: true, epoch, .. }, Paused) => {
                (epoch >= self.epoch).then_some(Self { epoch, ..same })
            }
            (SawPaused | SawAlive, Paused) | (SawRunning | SawAlive, Running) => Some(same),

            (Name { snapshot }, _) => Some(Self { bound: Some(snapshot.clone()), ..same }),
            (Unname { found }, _) => {
                (!found || self.bound.is_some()).then_some(Self { bound: None, ..same })
            }
            (LookUp { snapshot }, _) => (*snapshot == self.bound).then_some(same),
            (CreateWithKey { sandbox }, _) => {
                let agrees = self.bound.as_ref().is_none_or(|first| first == sandbox);
                agrees.then(|| Self { bound: Some(sandbox.clone()), ..same })
            }
            _ => None,
        }
    }
}

#[derive(Debug, Clone)]
pub struct Catalog;

impl porcupine_rs::Model for Catalog {
    type State = State;
    /// A step, and whether it is known to have happened.
    type Op = (Step, bool);
    type Metadata = ();

    fn init() -> State {
        State::default()
    }

    /// An uncertain step that cannot happen here was refused. One that never arrived can be
    /// ordered after all the others.
    fn step(state: &State, (step, certain): &Self::Op) -> (bool, State) {
        state.after(step).map_or_else(|| (!certain, state.clone()), |next| (true, next))
    }
}
