//! Which Debian release guests have, and where its packages come from.

use std::fs;
use std::path::{Path, PathBuf};

use crate::{Error, Settings, apt};

/// The guests' release on a host that is not Debian.
const DEFAULT_SUITE: &str = "bookworm";
const DEFAULT_MIRROR: &str = "http://deb.debian.org/debian";
const DEFAULT_KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub struct Archive {
    pub suite: String,
    pub mirror: String,
    pub keyring: PathBuf,
    security_mirror: String,
    /// True if the host runs the guests' release and no mirror was named.
    uses_host_sources: bool,
}

impl Archive {
    pub fn for_this_host(settings: &Settings) -> Result<Self, Error> {
        if std::env::consts::ARCH != "x86_64" {
            return Err(Error::NotAmd64);
        }
        let archive =
            Self::of(settings, &fs::read_to_string("/etc/os-release").unwrap_or_default());
        if archive.keyring.is_file() { Ok(archive) } else { Err(Error::NoKeyring(archive.keyring)) }
    }

    fn of(settings: &Settings, os_release: &str) -> Self {
        let field = |name: &str| {
            let mut fields = os_release.lines().filter_map(|line| line.trim().split_once('='));
            fields.find(|(key, _)| *key == name).map(|(_, value)| value.trim_matches(['"', '\'']))
        };
        let own = field("VERSION_CODENAME").filter(|_| field("ID") == Some("debian"));
        let suite = settings.suite.as_deref().or(own).unwrap_or(DEFAULT_SUITE);
        let mirror = settings.mirror.as_deref().unwrap_or(DEFAULT_MIRROR);
        let is_named = settings.mirror.is_some() || settings.security_mirror.is_some();
        Self {
            suite: suite.to_owned(),
            mirror: mirror.to_owned(),
            keyring: settings.keyring.clone().unwrap_or(DEFAULT_KEYRING.into()),
            security_mirror: settings
                .security_mirror
                .clone()
                .unwrap_or(format!("{mirror}-security")),
            uses_host_sources: own == Some(suite) && !is_named,
        }
    }

    /// The text of a `sources.list` for this archive. Indexes may be fetched into `scratch`.
    pub fn sources(&self, scratch: &Path) -> Result<String, Error> {
        let Self { suite, mirror, security_mirror, .. } = self;
        let sources = match self.uses_host_sources {
            true => apt::sources(suite, scratch)?,
            false => vec![
                (mirror.clone(), suite.clone()),
                (security_mirror.clone(), format!("{suite}-security")),
            ],
        };
        let line = |(url, suite)| {
            format!("deb [signed-by={}] {url} {suite} main\n", self.keyring.display())
        };
        Ok(sources.into_iter().filter(|(url, _)| !url.is_empty()).map(line).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEBIAN: &str = "PRETTY_NAME=\"Debian 13\"\nVERSION_CODENAME=trixie\nID=debian\n";
    const UBUNTU: &str = "ID=ubuntu\nID_LIKE=debian\nVERSION_CODENAME=noble\n";

    fn settings(
        mirror: Option<&str>,
        security_mirror: Option<&str>,
        suite: Option<&str>,
    ) -> Settings {
        let [mirror, security_mirror, suite] =
            [mirror, security_mirror, suite].map(|it| it.map(String::from));
        Settings {
            mirror,
            security_mirror,
            suite,
            keyring: Some("/keys".into()),
            ..Settings::default()
        }
    }

    #[test]
    fn only_a_debian_host_supplies_its_release_and_its_sources() {
        for (os_release, settings, expected) in [
            (DEBIAN, settings(None, None, None), ("trixie", true)),
            (DEBIAN, settings(None, None, Some("bookworm")), ("bookworm", false)),
            (DEBIAN, settings(Some("http://mirror.test"), None, None), ("trixie", false)),
            (UBUNTU, settings(None, None, None), (DEFAULT_SUITE, false)),
            ("", settings(None, None, Some("trixie")), ("trixie", false)),
        ] {
            let archive = Archive::of(&settings, os_release);
            assert_eq!((archive.suite.as_str(), archive.uses_host_sources), expected);
        }
    }

    #[test]
    fn a_mirror_brings_its_security_updates_unless_told_otherwise() {
        let sources = |security| {
            let settings = settings(Some("http://mirror.test/debian"), security, Some("trixie"));
            Archive::of(&settings, UBUNTU).sources("/absent".as_ref()).unwrap()
        };
        let release = "deb [signed-by=/keys] http://mirror.test/debian trixie main\n";
        let security =
            "deb [signed-by=/keys] http://mirror.test/debian-security trixie-security main\n";
        assert_eq!(
            [sources(Some("")), sources(None)],
            [release.to_owned(), format!("{release}{security}")]
        );
    }
}
