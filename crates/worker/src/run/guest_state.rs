//! The states of an active run's guest, and the transitions between them.
//!
//! This module only decides. The run's [owner](super::owner), whose header has the diagram, waits
//! for the events and carries out the actions.

use forkyard_model::SnapshotId;

/// No state has a stopped guest and unblocked requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GuestState {
    /// The guest runs, and requests reach it.
    Serving,
    /// The guest runs, but requests, answers and outgoing traffic wait.
    Blocked,
    /// The guest is stopped and blocked, and goes on as soon as the run's gate is open.
    Suspended,
    /// The guest has been stopped and blocked since this snapshot of it was captured for a pause.
    Paused(SnapshotId),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    /// The run has failover, and its worker has no lease.
    GateShut,
    /// The run has no failover, or its worker has a lease.
    GateOpen,
    /// A capture of any kind is about to begin.
    CaptureRequested,
    /// The capture that is about to begin is a pause.
    PauseRequested,
    /// The capture for a pause has succeeded, and has left the guest stopped.
    PauseCaptured(SnapshotId),
    /// The run's order no longer names the pause, for example because its upload failed.
    PauseCalledOff,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Block,
    Unblock,
    /// Stop the vCPUs for want of a lease.
    Suspend,
    /// Resume the vCPUs, thaw the processes, and correct the clock.
    Resume,
}

impl GuestState {
    /// The next state, and the actions that lead to it, in order. An event that does not concern
    /// this state changes nothing.
    pub fn on(self, event: Event) -> (Self, &'static [Action]) {
        use Action::{Block, Resume, Suspend, Unblock};
        use GuestState::{Blocked, Paused, Serving, Suspended};
        match (self, event) {
            (Serving, Event::GateShut) => (Suspended, &[Block, Suspend]),
            (Blocked, Event::GateShut) => (Suspended, &[Suspend]),
            (Blocked, Event::GateOpen) => (Serving, &[Unblock]),
            (Suspended, Event::GateOpen) => (Serving, &[Resume, Unblock]),
            // A VMM cannot be saved twice without running in between.
            (Suspended, Event::CaptureRequested) => (Blocked, &[Resume]),
            (Serving, Event::PauseRequested) => (Blocked, &[Block]),
            (Blocked, Event::PauseCaptured(snapshot)) => (Paused(snapshot), &[]),
            (Paused(_), Event::PauseCalledOff) => (Suspended, &[]),
            _ => (self, &[]),
        }
    }

    /// Whether `event` would change this state, and so is worth waiting for.
    pub fn awaits(self, event: Event) -> bool {
        self.on(event).0 != self
    }

    pub fn is_blocked(self) -> bool {
        self != Self::Serving
    }
}

#[cfg(test)]
mod tests {
    use super::Event::*;
    use super::GuestState::*;
    use super::*;

    const PAUSE: SnapshotId = SnapshotId([7; 16]);
    const STATES: [GuestState; 4] = [Serving, Blocked, Suspended, Paused(PAUSE)];
    const EVENTS: [Event; 6] = [
        GateShut,
        GateOpen,
        CaptureRequested,
        PauseRequested,
        PauseCaptured(PAUSE),
        PauseCalledOff,
    ];

    fn is_stopped(state: GuestState) -> bool {
        matches!(state, Suspended | Paused(_))
    }

    fn after(state: GuestState, events: &[Event]) -> GuestState {
        events.iter().fold(state, |state, event| state.on(*event).0)
    }

    #[test]
    fn the_actions_lead_to_the_next_state_and_never_leave_a_stopped_guest_unblocked() {
        for state in STATES {
            for event in EVENTS {
                let (next, actions) = state.on(event);
                let mut blocked = state.is_blocked();
                // The capture itself stops the guest for a pause.
                let mut stopped = is_stopped(state) || next == Paused(PAUSE);
                for action in actions {
                    let (flag, value) = match action {
                        Action::Block => (&mut blocked, true),
                        Action::Unblock => (&mut blocked, false),
                        Action::Suspend => (&mut stopped, true),
                        Action::Resume => (&mut stopped, false),
                    };
                    assert_ne!(*flag, value, "{action:?} is done twice: {state:?}, {event:?}");
                    *flag = value;
                    assert!(blocked || !stopped, "{state:?}, {event:?}");
                }
                assert_eq!(
                    (blocked, stopped),
                    (next.is_blocked(), is_stopped(next)),
                    "{state:?}, {event:?}"
                );
            }
        }
    }

    #[test]
    fn only_an_open_gate_unblocks_a_guest() {
        for state in STATES.into_iter().filter(|state| state.is_blocked()) {
            for event in EVENTS.into_iter().filter(|event| *event != GateOpen) {
                assert!(after(state, &[event]).is_blocked(), "{state:?}, {event:?}");
            }
        }
    }

    #[test]
    fn a_fork_asks_nothing_of_a_serving_guest_but_its_capture() {
        assert_eq!(Serving.on(CaptureRequested), (Serving, &[][..]));
    }

    #[test]
    fn a_suspended_guest_runs_for_a_capture_and_is_then_suspended_again() {
        assert_eq!(after(Serving, &[GateShut, CaptureRequested]), Blocked);
        assert_eq!(after(Serving, &[GateShut, CaptureRequested, GateShut]), Suspended);
    }

    #[test]
    fn a_paused_guest_stays_stopped_until_the_pause_is_called_off() {
        for state in [Serving, Blocked, Suspended] {
            let paused = after(state, &[CaptureRequested, PauseRequested, PauseCaptured(PAUSE)]);
            assert_eq!(paused, Paused(PAUSE));
        }
        let awaited: Vec<_> = EVENTS.into_iter().filter(|it| Paused(PAUSE).awaits(*it)).collect();
        assert_eq!(awaited, [PauseCalledOff]);
        assert_eq!(after(Paused(PAUSE), &[PauseCalledOff, GateOpen]), Serving);
    }

    #[test]
    fn a_guest_whose_pause_was_not_captured_serves_again() {
        assert_eq!(after(Serving, &[CaptureRequested, PauseRequested, GateOpen]), Serving);
    }
}
