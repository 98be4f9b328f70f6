//! The bounds on what a user may ask for. `docs/limits.md` lists them.

use std::ops::RangeInclusive;
use std::time::Duration;

pub const DEFAULT_LIFETIME: Duration = Duration::from_secs(300);
pub const MAX_LIFETIME: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// The lifetime of a sandbox that has no deadline.
pub const FOREVER: Duration = Duration::MAX;

pub const MAX_CHECKPOINTS: u32 = 64;

/// How much memory, and how much disk, a sandbox's checkpoints may contain, in multiples of the
/// sandbox's own.
pub const MAX_CHECKPOINT_SIZES: u64 = 4;

/// A checkpoint's label, which is the command that it came before, is cut to this length.
pub const MAX_LABEL_CHARS: usize = 200;

/// How many sandboxes one family tree lists, and how many snapshots.
pub const MAX_FAMILY: usize = 20_000;

pub const MAX_FORK_WIDTH: usize = 1000;

/// The most bytes of metadata, environments and network policies that all of one fork's children
/// may have, with what they inherit.
pub const MAX_FORK_BYTES: usize = 16 * 1024 * 1024;

/// How many snapshots a region may keep.
pub const MAX_KEPT_SNAPSHOTS: usize = 100_000;

/// How many pairs a sandbox's metadata may have, and how many variables its environment.
pub const MAX_PAIRS: usize = 1024;
pub const MAX_METADATA_BYTES: usize = 64 * 1024;
pub const MAX_ENV_BYTES: usize = 128 * 1024;

/// The most bytes in one variable's name and value. With an `=` and a NUL, this is all that
/// `execve` takes for one variable.
pub const MAX_VARIABLE_BYTES: usize = 128 * 1024 - 2;

/// How many destinations a network policy may allow, and how many it may deny.
pub const MAX_DESTINATIONS: usize = 256;
pub const MAX_DNS_SERVERS: usize = 10;

/// These three limits are for all the header rules of one network policy.
pub const MAX_RULE_DOMAINS: usize = 64;
pub const MAX_RULE_SECRETS: usize = 32;
pub const MAX_RULE_BYTES: usize = 64 * 1024;
/// How many headers the rules may set for one domain.
pub const MAX_RULE_HEADERS: usize = 32;
/// The most bytes in one header, before its secrets are put in.
pub const MAX_HEADER_BYTES: usize = 8 * 1024;
pub const MAX_HEADER_SECRETS: usize = 4;

pub const MAX_LIST_PAGE: usize = 1000;

/// The sizes that the `base` template may be given.
pub const BASE_VCPUS: RangeInclusive<u32> = 1..=64;
pub const BASE_MEMORY_MIB: RangeInclusive<u32> = 256..=262_144;

/// The reason why a sandbox ended is cut to this length.
pub const MAX_REASON_CHARS: usize = 2000;

/// How many layers a worker may report as cached.
pub const MAX_REPORTED_LAYERS: usize = 4096;

pub const AUTOSAVE_SECONDS: RangeInclusive<u64> = 1..=86_400;

/// These three limits are for a whole region.
pub const MAX_BACKUPS: usize = 64;
pub const MAX_TEAMS: usize = 1000;
pub const MAX_KEYS: usize = 20_000;

/// The audit log keeps the newest events, up to this many for each team and for the operators.
pub const MAX_TEAM_EVENTS: usize = 10_000;
/// Past this many events in all, the team with the most loses its oldest.
pub const MAX_EVENTS: usize = 100_000;

/// How many secrets a team may have.
pub const MAX_SECRETS: usize = 1000;
pub const MAX_SECRET_BYTES: usize = 8 * 1024;

/// How many templates a team may have.
pub const MAX_TEMPLATES: usize = 1000;
/// How many tags a template may have.
pub const MAX_TAGS: usize = 100;
/// How many builds that have ended and have no tag a template remembers.
pub const MAX_OLD_BUILDS: usize = 20;
/// How many of a team's builds may be waiting or running.
pub const MAX_OPEN_BUILDS: usize = 32;
pub const MAX_BUILD_STEPS: usize = 500;
pub const MAX_BUILD_TIME: Duration = Duration::from_secs(4 * 3600);
pub const TEMPLATE_DISK_MIB: RangeInclusive<u32> = 4096..=131_072;
/// How many steps and uploads a team's build cache has. Past this, the item that has been unused
/// longest goes.
pub const MAX_CACHED: usize = 5000;
pub const CACHED_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

/// The largest file in a volume, and the largest upload for a build.
pub const MAX_BLOB_BYTES: u64 = 64 << 30;
/// How many uploads a team may have under way.
pub const MAX_UPLOADS: usize = 4096;
pub const MAX_UPLOAD_TIME: Duration = Duration::from_secs(6 * 3600);

/// How many volumes a team may have.
pub const MAX_VOLUMES: usize = 1000;
/// How many volumes a sandbox may mount.
pub const MAX_MOUNTS: usize = 16;
/// How many files, folders and links one volume may have.
pub const MAX_VOLUME_NODES: usize = 250_000;
pub const MAX_FILE_NAME_BYTES: usize = 255;
/// The longest path in a volume, the longest mount point, and the longest target of a link.
pub const MAX_PATH_BYTES: usize = 4095;

/// A story's lines are kept for this many whole days, in UTC, after the day that they are of.
pub const STORY_DAYS: u64 = 7;
/// How many lines of a story one answer has.
pub const MAX_STORY_LINES: usize = 5000;
/// The lines of one stored chapter begin within this time.
pub const STORY_SEGMENT_SPAN: Duration = Duration::from_secs(3600);
/// A command, or a line of a console, is cut to this length.
pub const MAX_LINE_BYTES: usize = 1024;
/// These three limits are on what one run may add to its story in an hour.
pub const CONSOLE_LINES_AN_HOUR: u32 = 2000;
pub const COMMANDS_AN_HOUR: u32 = 20_000;
pub const MEMORY_WAITS_AN_HOUR: u32 = 100;
/// How many lifecycle lines a control node has in memory, for clients that follow them and for the
/// store.
pub const MAX_RECENT_LINES: usize = 100_000;
