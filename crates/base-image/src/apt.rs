//! What the host's apt knows: where Debian's archive is, and how to reach it.

use std::fs;
use std::path::Path;

use crate::error::{Error, cannot};
use crate::tool;

const TARGET_FORMAT: &str = "$(ORIGIN)\t$(CODENAME)\t$(RELEASE)\t$(REPO_URI)";

/// The URL and the suite of each source.
type Sources = Vec<(String, String)>;

/// The host's sources for Debian's own archive.
///
/// Only a fetched index says whether a source is Debian's. If the host has no indexes, they are
/// fetched into `scratch`, and the host's own apt state is left alone.
pub fn sources(codename: &str, scratch: &Path) -> Result<Sources, Error> {
    if let Some(sources) = debian_sources(&index_targets(&[])?, codename) {
        return Ok(sources);
    }
    tracing::info!("base template: asking apt's sources which of them are Debian's");
    let lists = scratch.join("lists");
    fs::create_dir_all(lists.join("partial")).map_err(cannot("create", &lists))?;
    let options = [
        format!("-oDir::State::Lists={}", lists.display()),
        format!("-oDir::Cache={}", scratch.display()),
    ];
    let mut update = tool::command("apt-get");
    update.args(&options).arg("update");
    // One broken third-party source fails the whole update, though Debian's were fetched.
    let last_lines = match tool::run("apt-get update", update) {
        Ok(last_lines) | Err(Error::Tool { last_lines, .. }) => last_lines,
        Err(error) => return Err(error),
    };
    debian_sources(&index_targets(&options)?, codename)
        .ok_or_else(|| Error::NoDebianSource { codename: codename.to_owned(), last_lines })
}

fn index_targets(options: &[String]) -> Result<String, Error> {
    let mut list = tool::command("apt-get");
    list.args(options).args(["indextargets", "--format", TARGET_FORMAT]);
    list.args(["Created-By: Packages", "Component: main", "Architecture: amd64"]);
    tool::output("apt-get indextargets", &mut list)
}

/// Picks the release's sources out of apt's index targets. Returns `None` unless the release itself
/// is among them, because its updates alone cannot make a system.
fn debian_sources(targets: &str, codename: &str) -> Option<Sources> {
    let mut sources = Sources::new();
    let mut has_release = false;
    for target in targets.lines() {
        let ["Debian", name, suite, uri] = target.split('\t').collect::<Vec<_>>()[..] else {
            continue;
        };
        let wanted = matches!(name.strip_prefix(codename), Some("" | "-updates" | "-security"));
        // An installer's disc stays listed long after it has left the drive.
        if wanted && !uri.starts_with("cdrom:") {
            has_release |= name == codename;
            sources.push((uri.to_owned(), suite.to_owned()));
        }
    }
    has_release.then_some(sources)
}

/// The host's download settings (proxies, TLS, credentials), as an `apt.conf`.
///
/// The rest of apt's configuration is left out, since its hooks would act on the host.
pub fn download_settings() -> Result<String, Error> {
    if !tool::is_installed("apt-config") {
        return Ok(String::new());
    }
    let config = |args: &[&str]| tool::output("apt-config", tool::command("apt-config").args(args));
    let acquire = config(&["dump", "--no-empty", "Acquire", "Dir::Bin::Methods"])?;
    let logins =
        config(&["shell", "netrc", "Dir::Etc::netrc/f", "netrcparts", "Dir::Etc::netrcparts/d"])?;
    Ok(settings_from(&acquire, &logins))
}

fn settings_from(acquire: &str, logins: &str) -> String {
    // Extra indexes (contents, icons) are large, and a build reads none of them.
    let acquire = acquire.lines().filter(|line| !line.starts_with("Acquire::IndexTargets"));
    let logins = logins.lines().filter_map(|line| line.split_once('='));
    let logins =
        logins.map(|(key, path)| format!("Dir::Etc::{key} \"{}\";\n", path.trim_matches('\'')));
    acquire.map(|line| format!("{line}\n")).chain(logins).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_release_and_its_updates_are_used() {
        let targets = "\
            Debian\ttrixie\ttrixie\tcdrom://[Debian 13]/\n\
            Debian\ttrixie\tstable\tmirror+file:/etc/apt/mirrors/debian.list/\n\
            Debian\ttrixie-security\ttrixie-security\thttp://mirror.test/security/\n\
            Debian\tsid\tunstable\thttp://mirror.test/debian/\n\
            Debian Backports\ttrixie-backports\ttrixie-backports\thttp://mirror.test/debian/\n\
            Vendor\ttrixie\ttrixie\thttp://vendor.test/\n\
            $(ORIGIN)\t$(CODENAME)\ttrixie\thttp://unnamed.test/\n";
        assert_eq!(
            debian_sources(targets, "trixie").unwrap(),
            [
                ("mirror+file:/etc/apt/mirrors/debian.list/".into(), "stable".into()),
                ("http://mirror.test/security/".into(), "trixie-security".into()),
            ]
        );
    }

    #[test]
    fn updates_alone_are_not_enough() {
        let targets = "Debian\ttrixie-updates\ttrixie-updates\thttp://mirror.test/debian/\n";
        assert_eq!(debian_sources(targets, "trixie"), None);
    }

    #[test]
    fn proxies_and_logins_carry_over_and_extra_indexes_do_not() {
        let acquire = "Acquire::http::Proxy \"http://proxy.test:3128\";\n\
                       Acquire::IndexTargets::deb::DEP-11::MetaKey \"dep11\";\n";
        assert_eq!(
            settings_from(acquire, "netrc='/etc/apt/auth.conf'\n"),
            "Acquire::http::Proxy \"http://proxy.test:3128\";\n\
             Dir::Etc::netrc \"/etc/apt/auth.conf\";\n"
        );
    }
}
