//! A sandbox's policy: its timeout, retention, checkpoints and autosaves.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How often a sandbox that pauses at its timeout is saved, unless its owner has said.
const DEFAULT_AUTOSAVE: Duration = Duration::from_secs(60);

/// How the region treats a sandbox over its life.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub on_timeout: OnTimeout,
    /// Whether a request into a paused sandbox resumes it.
    pub wake_on_traffic: bool,
    /// How long the sandbox is kept once it is paused. `None` keeps it until it is killed.
    pub retention: Option<Duration>,
    /// If this is set, each use of the sandbox moves its deadline to this long after the use.
    pub idle: Option<Duration>,
    /// If this is more than zero, the sandbox is captured before each command, and this many
    /// checkpoints are kept.
    pub checkpoints: u32,
    /// Whether the sandbox's preview URLs need its traffic token.
    pub private_preview: bool,
    /// How often the sandbox is saved to the store. If its run is lost, it goes back to the last
    /// save.
    pub autosave: Option<Duration>,
    /// Whether the sandbox is started again unasked when its run is lost. Such a run serves only
    /// while its worker has a lease.
    pub failover: bool,
    #[serde(default, skip_serializing_if = "AutosaveOrigin::is_plain")]
    pub autosave_origin: AutosaveOrigin,
}

/// Tells a sandbox's own `autosave` from the default, so that only the default follows
/// `on_timeout`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum AutosaveOrigin {
    /// The owner gave the interval or, if there is none, has said nothing.
    #[default]
    Plain,
    /// The interval is the default.
    Implied,
    /// The owner asked for no saves.
    Declined,
}

impl AutosaveOrigin {
    fn is_plain(&self) -> bool {
        *self == Self::Plain
    }
}

/// One part of a policy. A change names only its own parts, so two at once cannot undo each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Setting {
    OnTimeout(OnTimeout),
    WakeOnTraffic(bool),
    Retention(Option<Duration>),
    Idle(Option<Duration>),
    Checkpoints(u32),
    Autosave { every: Option<Duration>, failover: bool },
}

impl Policy {
    pub fn with(mut self, settings: &[Setting]) -> Self {
        for setting in settings {
            match *setting {
                Setting::OnTimeout(action) => self.on_timeout = action,
                Setting::WakeOnTraffic(wakes) => self.wake_on_traffic = wakes,
                Setting::Retention(time) => self.retention = time,
                Setting::Idle(time) => self.idle = time,
                Setting::Checkpoints(count) => self.checkpoints = count,
                Setting::Autosave { every, failover } => {
                    self.autosave = every;
                    self.failover = failover;
                    self.autosave_origin =
                        every.map_or(AutosaveOrigin::Declined, |_| AutosaveOrigin::Plain);
                }
            }
        }
        self
    }

    /// A sandbox that pauses at its timeout has asked to be kept, so it must outlive its host too.
    pub fn with_default_autosave(self) -> Self {
        let (autosave, autosave_origin) = match (self.autosave_origin, self.autosave) {
            (AutosaveOrigin::Declined, _) | (AutosaveOrigin::Plain, Some(_)) => return self,
            _ if self.on_timeout == OnTimeout::Kill => (None, AutosaveOrigin::Plain),
            _ => (Some(DEFAULT_AUTOSAVE), AutosaveOrigin::Implied),
        };
        Self { autosave, autosave_origin, ..self }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnTimeout {
    #[default]
    Kill,
    Pause(Contents),
}

/// What a snapshot contains.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Contents {
    /// The snapshot has memory, devices and disk, so the guest's processes go on.
    #[default]
    Everything,
    /// The snapshot has only the disk, and a run boots from it.
    DiskOnly,
}

impl Contents {
    /// What is left of these contents for a use that takes no more than `wanted`.
    pub fn cut_to(self, wanted: Self) -> Self {
        match wanted {
            Self::Everything => self,
            Self::DiskOnly => wanted,
        }
    }
}
