//! The reasons for which a worker refuses to start a run.
//!
//! A failed start reaches its gateway only as text, from the worker or from the sandbox's end in the
//! catalog. So the one type that writes a refusal also recognises it.

use forkyard_model::WorkerName;

/// What a worker lacks. None of these is the fault of the run that it refuses.
#[derive(Debug, Clone, Copy)]
pub enum Shortage {
    Memory,
    Disk,
    /// The guest is larger than the worker's whole memory budget.
    Budget,
}

impl Shortage {
    /// The text of a refusal, which ends with `detail`.
    pub fn reason(self, worker: &WorkerName, detail: &str) -> String {
        format!("worker {worker} {} {detail}", self.words())
    }

    /// Whether a start that failed for `reason` was refused by its worker.
    pub fn explains(reason: &str) -> bool {
        let named = reason.strip_prefix("worker ").and_then(|rest| rest.split_once(' '));
        let shortages = [Self::Memory, Self::Disk, Self::Budget];
        named.is_some_and(|(_, rest)| shortages.iter().any(|it| rest.starts_with(it.words())))
    }

    fn words(self) -> &'static str {
        match self {
            Self::Memory => "is short of memory:",
            Self::Disk => "is short of disk:",
            Self::Budget => "has a memory budget of",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_told_from_a_failure_of_the_guest() {
        for shortage in [Shortage::Memory, Shortage::Disk, Shortage::Budget] {
            let reason = shortage.reason(&"w-1".parse().unwrap(), "so much");
            assert!(Shortage::explains(&reason), "{reason}");
            assert!(!Shortage::explains(&format!("the guest said: {reason}")));
        }
        assert!(!Shortage::explains("worker w-1 dropped it"));
    }
}
