//! On whose behalf the present task commits. A task that is spawned acts for nobody until it is told.

use forkyard_catalog::Command;
use forkyard_model::Actor;

use crate::node::now;

tokio::task_local! {
    static ACTOR: Option<Actor>;
}

pub fn by<F: Future>(actor: Option<Actor>, work: F) -> impl Future<Output = F::Output> {
    ACTOR.scope(actor, work)
}

pub fn actor() -> Option<Actor> {
    ACTOR.try_with(Clone::clone).ok().flatten()
}

/// With who asked for it and in which request, if anyone did.
pub fn attributed(command: Command) -> Command {
    let command = match actor() {
        Some(actor) => Command::By { actor, now: now(), command: command.into() },
        None => command,
    };
    match forkyard_rpc::trace::current() {
        Some(trace) => Command::Traced { trace, command: command.into() },
        None => command,
    }
}
