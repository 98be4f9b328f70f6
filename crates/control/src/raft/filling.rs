//! Keeps a node that has no log out of elections.
//!
//! Its folder may have been emptied, and with it entries that were committed because it had them.
//! Its vote could then elect a node that lacks those too. So it neither votes nor stands until it
//! has all that was committed when a leader first spoke to it.

use parking_lot::Mutex;

use super::Raft;

pub struct Filling {
    raft: Raft,
    state: Mutex<State>,
}

#[derive(Clone, Copy)]
enum State {
    Unheard,
    UpTo(u64),
    Full,
}

impl Filling {
    pub(super) fn new(raft: Raft, is_empty: bool) -> Self {
        raft.runtime_config().elect(!is_empty);
        Self { raft, state: Mutex::new(if is_empty { State::Unheard } else { State::Full }) }
    }

    pub fn is_under_way(&self) -> bool {
        !matches!(*self.state.lock(), State::Full)
    }

    /// After an append from a leader, up to whose entry `matched` this node's log is synced.
    pub(super) fn appended(&self, matched: Option<u64>, committed: Option<u64>) {
        let mut state = self.state.lock();
        if let (State::Unheard, Some(committed)) = (*state, committed) {
            *state = State::UpTo(committed);
        }
        if matches!(*state, State::UpTo(goal) if matched >= Some(goal)) {
            *state = State::Full;
            self.raft.runtime_config().elect(true);
            tracing::info!("caught up with the region");
        }
    }
}
