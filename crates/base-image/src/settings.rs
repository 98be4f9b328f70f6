//! The `[image]` table of a worker's config. Environment variables give its defaults, for commands
//! that have no config.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{Error, cannot};

const DAY: Duration = Duration::from_secs(24 * 3600);
const DEFAULT_MAX_AGE_DAYS: u32 = 7;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The URL of Debian's archive. A Debian host's default is its own apt sources.
    pub mirror: Option<String>,
    /// The URL of the security updates. The default is `mirror` with `-security` at its end, and an
    /// empty string turns them off.
    pub security_mirror: Option<String>,
    /// A Debian release's codename. A Debian host's default is its own.
    pub suite: Option<String>,
    /// The keys that the mirror's indexes must be signed with.
    pub keyring: Option<PathBuf>,
    /// A kernel that guests boot in place of Debian's.
    pub kernel: Option<PathBuf>,
    /// A folder of that kernel's drivers, which load in the order of their names.
    pub modules: Option<PathBuf>,
    /// An image older than this is built again from the newest packages. Zero means never.
    pub max_age_days: u32,
}

impl Default for Settings {
    fn default() -> Self {
        let text = |name| std::env::var(name).ok();
        let given = |name| text(name).filter(|it| !it.is_empty());
        Self {
            mirror: given("FORKYARD_DEBIAN_MIRROR"),
            security_mirror: text("FORKYARD_DEBIAN_SECURITY_MIRROR"),
            suite: given("FORKYARD_DEBIAN_SUITE"),
            keyring: given("FORKYARD_DEBIAN_KEYRING").map(PathBuf::from),
            kernel: given("FORKYARD_GUEST_KERNEL").map(PathBuf::from),
            modules: given("FORKYARD_GUEST_MODULES").map(PathBuf::from),
            max_age_days: DEFAULT_MAX_AGE_DAYS,
        }
    }
}

impl Settings {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// Validates the settings, and returns them with their text tidied and their paths made
    /// absolute.
    pub fn checked(self) -> Result<Self, Error> {
        let suite = self.suite.map(|it| it.trim().to_ascii_lowercase());
        if suite
            .as_ref()
            .is_some_and(|it| it.is_empty() || !it.bytes().all(|b| b.is_ascii_lowercase()))
        {
            return Err(Error::Setting("`suite` must be a Debian codename, such as bookworm"));
        }
        let [mirror, security_mirror] = [self.mirror, self.security_mirror]
            .map(|url| url.map(|it| it.trim().trim_end_matches('/').to_owned()));
        let is_url = |it: &String| it.contains(":/") && !it.contains(char::is_whitespace);
        if !mirror.iter().chain(security_mirror.iter().filter(|it| !it.is_empty())).all(is_url) {
            return Err(Error::Setting(
                "a mirror must be a URL, such as http://deb.debian.org/debian",
            ));
        }
        if self.modules.is_some() && self.kernel.is_none() {
            return Err(Error::Setting("`modules` are a supplied kernel's, so set `kernel` too"));
        }
        let here = std::env::current_dir().map_err(cannot("find", ".".as_ref()))?;
        let [keyring, kernel, modules] =
            [self.keyring, self.kernel, self.modules].map(|path| path.map(|it| here.join(it)));
        Ok(Self { mirror, security_mirror, suite, keyring, kernel, modules, ..self })
    }

    pub(crate) fn max_age(&self) -> Duration {
        if self.max_age_days == 0 { Duration::MAX } else { DAY * self.max_age_days }
    }
}

#[test]
fn settings_are_tidied_or_refused_with_the_cause() {
    let checked = |mirror: &str, suite: &str| {
        let mirror = Some(mirror.into());
        let suite = Some(suite.into());
        Settings { mirror, suite, kernel: Some("k".into()), ..Settings::default() }.checked()
    };
    let tidy = checked(" http://mirror.test/debian/\r\n", "Trixie ").unwrap();
    assert_eq!(
        [tidy.mirror.unwrap(), tidy.suite.unwrap()],
        ["http://mirror.test/debian", "trixie"]
    );
    assert_eq!(tidy.kernel.unwrap(), std::path::absolute("k").unwrap());
    assert!(checked("mirror.test", "trixie").unwrap_err().to_string().contains("a URL"));
    assert!(
        checked("http://mirror.test", "13").unwrap_err().to_string().contains("a Debian codename")
    );
}
