//! Reads a node's config file, which has its role's keys beside those that all roles share, and the
//! file of environment variables that goes with it.

use std::fs::File;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use toml::de::{DeTable, DeValue, Deserializer};

/// Where the package's units look for `ROLE/config.toml` and `store.env`.
pub const HOST_FOLDER: &str = "/etc/forkyard";
pub const CONFIG_FILE: &str = "config.toml";
pub const STORE_ENV_FILE: &str = "store.env";

const MAX_FILE_BYTES: u64 = 1 << 20;
const MIN_SECRET_BYTES: usize = 12;

/// The keys, of any role, whose value may be a relative path.
const PATH_KEYS: &[&str] = &[
    "dir",
    "firecracker",
    "jailer",
    "node_certificate",
    "qemu",
    "store",
    "tls_certificate",
    "tls_key",
    "template_cache",
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the config file {}", file.display())]
    Read { file: PathBuf, source: io::Error },
    #[error("{} is not a config file: it is over {MAX_FILE_BYTES} bytes", file.display())]
    TooLarge { file: PathBuf },
    #[error("the config file {} is not valid", file.display())]
    Invalid { file: PathBuf, source: Box<dyn std::error::Error + Send + Sync> },
    #[error(
        "{} is no node's config: a control node's has `id`, a gateway's `api_keys` and a worker's \
         `name`",
        file.display()
    )]
    NoRole { file: PathBuf },
    /// The message quotes nothing from the file, since the values are secrets.
    #[error("variable {number} of {} is not NAME=VALUE, or needs quotes", file.display())]
    Variable { file: PathBuf, number: usize },
    #[error("line {line} of {} has a $; put its value between single quotes", file.display())]
    Dollar { file: PathBuf, line: usize },
}

#[derive(Serialize)]
pub struct NodeConfig<Role> {
    pub metrics_listen: SocketAddr,
    #[serde(flatten)]
    pub role: Role,
}

impl<Role: DeserializeOwned> NodeConfig<Role> {
    /// Reads a config. `check` refuses the values that have the right type and are still invalid.
    pub fn load<E: std::error::Error + Send + Sync + 'static>(
        file: &Path,
        check: fn(&Role) -> Result<(), E>,
    ) -> Result<Self, Error> {
        let config = Self::read(file)?;
        check(&config.role).map_err(|e| Error::Invalid { file: file.into(), source: e.into() })?;
        Ok(config)
    }

    fn read(file: &Path) -> Result<Self, Error> {
        Self::from_text(&read_text(file)?, file)
    }

    fn from_text(text: &str, file: &Path) -> Result<Self, Error> {
        let mut folder = std::path::absolute(file).map_err(unreadable(file))?;
        folder.pop();
        Self::parse(text, &folder).map_err(invalid(text, file))
    }

    /// Parses in two passes, since serde's `flatten` would accept unknown keys and lose the
    /// positions of errors.
    fn parse(text: &str, folder: &Path) -> Result<Self, toml::de::Error> {
        #[derive(Deserialize)]
        struct AllRoles {
            metrics_listen: SocketAddr,
        }

        let mut table = DeTable::parse(text)?;
        table.get_mut().remove("metrics_listen");
        resolve_paths(folder, table.get_mut(), PATH_KEYS);
        if let Some(DeValue::Table(image)) = table.get_mut().get_mut("image").map(|v| v.get_mut()) {
            resolve_paths(folder, image, &["kernel", "keyring", "modules"]);
        }
        let role = Role::deserialize(Deserializer::from(table))?;
        let AllRoles { metrics_listen } = toml::from_str(text)?;
        Ok(Self { metrics_listen, role })
    }
}

fn resolve_paths(folder: &Path, table: &mut DeTable, keys: &[&str]) {
    for &key in keys {
        if let Some(DeValue::String(path)) = table.get_mut(key).map(|v| v.get_mut())
            && !path.contains("://")
            && !path.trim().is_empty()
        {
            *path = folder.join(&**path).display().to_string().into();
        }
    }
}

/// The config of any role, for a caller that is not told which role a file is for.
pub enum AnyConfig {
    Control(Box<NodeConfig<forkyard_control::Config>>),
    Gateway(Box<NodeConfig<forkyard_gateway::Config>>),
    Worker(Box<NodeConfig<forkyard_worker::Config>>),
}

impl AnyConfig {
    pub fn read(file: &Path) -> Result<Self, Error> {
        let text = &read_text(file)?;
        let table = DeTable::parse(text).map_err(invalid(text, file))?;
        // Either of two keys identifies a role, so that a typo in one is still reported as a typo.
        let has = |keys: [&str; 2]| keys.iter().any(|&key| table.get_ref().contains_key(key));
        if has(["api_keys", "token_secret"]) {
            Ok(Self::Gateway(NodeConfig::from_text(text, file)?.into()))
        } else if has(["name", "proxy_listen"]) {
            Ok(Self::Worker(NodeConfig::from_text(text, file)?.into()))
        } else if has(["id", "peers"]) {
            Ok(Self::Control(NodeConfig::from_text(text, file)?.into()))
        } else {
            Err(Error::NoRole { file: file.to_owned() })
        }
    }
}

/// Reads `NAME=VALUE` lines as a shell would.
pub fn read_variables(file: &Path) -> Result<Vec<(String, String)>, Error> {
    let text = read_text(file)?;
    // A shell would cut a secret short at an unquoted `$`, and systemd would not.
    let is_ambiguous = |line: &str| {
        let value = line.split_once('=').map_or("", |(_, value)| value.trim());
        !line.trim_start().starts_with('#') && value.contains('$') && !value.starts_with('\'')
    };
    if let Some(index) = text.lines().position(is_ambiguous) {
        return Err(Error::Dollar { file: file.into(), line: index + 1 });
    }
    let variables = dotenvy::from_read_iter(text.trim_start_matches('\u{feff}').as_bytes());
    let numbered = variables.zip(1..);
    numbered
        .map(|(it, number)| it.map_err(|_| Error::Variable { file: file.into(), number }))
        .collect()
}

fn read_text(file: &Path) -> Result<String, Error> {
    let read = |opened: File| io::read_to_string(opened.take(MAX_FILE_BYTES + 1));
    let text = File::open(file).and_then(read).map_err(unreadable(file))?;
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(Error::TooLarge { file: file.to_owned() });
    }
    Ok(text)
}

fn unreadable(file: &Path) -> impl FnOnce(io::Error) -> Error {
    |source| Error::Read { file: file.to_owned(), source }
}

fn invalid(text: &str, file: &Path) -> impl FnOnce(toml::de::Error) -> Error {
    move |mut error| {
        error.set_input(Some(text));
        let hide = |said: String, secret: &str| said.replace(secret, &"*".repeat(secret.len()));
        let said = likely_secrets(text).fold(error.to_string(), hide);
        Error::Invalid { file: file.to_owned(), source: said.into() }
    }
}

/// The words of a config that may be secrets. They are masked in errors, which quote their line and
/// go to a log. The search is loose, because the text may not parse and a key may be misspelt.
fn likely_secrets(text: &str) -> impl Iterator<Item = &str> {
    let mut is_secret = false;
    let values = text.lines().filter_map(move |line| {
        // A line that continues a list has no key, and belongs to the last one.
        let named = line.split_once(['=', ':']).filter(|(key, _)| !key.contains(['"', '\'']));
        let key = named.map(|(key, _)| key.to_lowercase());
        is_secret = key.map_or(is_secret, |key| key.contains("api") || key.contains("secret"));
        is_secret.then_some(named.map_or(line, |(_, value)| value))
    });
    let words = values.flat_map(|value| value.split([' ', '\t', '"', '\'', '[', ']', ',']));
    words.filter(|word| word.len() >= MIN_SECRET_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    type Control = NodeConfig<forkyard_control::Config>;
    type Gateway = NodeConfig<forkyard_gateway::Config>;
    type Worker = NodeConfig<forkyard_worker::Config>;

    const WORKER: &str = "name = 'w'\ndir = 'state'\nstore = 'layers'\n\
        listen = '127.0.0.1:1'\nproxy_listen = '127.0.0.1:2'\nmetrics_listen = '127.0.0.1:3'\n\
        controls = ['127.0.0.1:4']\nnode_certificate = 'w.pem'\n";

    fn read_worker(text: &str) -> (tempfile::TempDir, Result<Worker, String>) {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("node.toml");
        std::fs::write(&file, text).unwrap();
        (folder, Worker::read(&file).map_err(|error| forkyard_rpc::chain(&error)))
    }

    #[test]
    fn each_folder_of_examples_describes_one_region() {
        let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../cluster-configs");
        for (folder, founders) in [("one-host", 1), ("three-controls", 3)] {
            let files = |role: &'static str| {
                let entries = std::fs::read_dir(examples.join(folder)).unwrap().map(Result::unwrap);
                let named = entries.filter(|it| it.file_name().to_string_lossy().starts_with(role));
                named.map(|entry| entry.path()).collect::<Vec<_>>()
            };
            let controls = Gateway::read(&files("gateway")[0]).unwrap().role.controls;
            let store = Worker::read(&files("worker")[0]).unwrap().role.store;
            for worker in files("worker").iter().map(|file| Worker::read(file).unwrap().role) {
                assert_eq!((&worker.controls, &worker.store), (&controls, &store));
            }
            let mut listening = Vec::new();
            for control in files("control").iter().map(|file| Control::read(file).unwrap().role) {
                assert_eq!(control.store.as_ref(), Some(&store));
                if !control.join {
                    assert!(control.peers.iter().map(|peer| &peer.address).eq(&controls));
                    listening.push(control.listen.to_string());
                }
            }
            listening.sort();
            assert_eq!((listening.len(), listening), (founders, controls));
        }
    }

    #[test]
    fn a_file_saved_on_windows_works_and_its_paths_start_beside_it() {
        let (folder, config) = read_worker(&format!("\u{feff}{}", WORKER.replace('\n', "\r\n")));
        let config = config.unwrap();
        assert_eq!(config.metrics_listen.port(), 3);
        assert_eq!(config.role.dir, folder.path().join("state"));
        let store = folder.path().join("layers");
        assert!(config.role.store.to_string().contains(store.to_str().unwrap()));
    }

    #[test]
    fn the_accelerator_is_kvm_unless_it_is_named_and_words_may_be_in_any_case() {
        use forkyard_model::Accelerator::{Kvm, Tcg};
        for (line, expected) in
            [("", Kvm), ("accelerator = 'TCG'", Tcg), ("accelerator = ' Kvm'", Kvm)]
        {
            assert_eq!(
                read_worker(&format!("{WORKER}{line}")).1.unwrap().role.accelerator,
                expected
            );
        }
        let config = read_worker(&WORKER.replace("'layers'", "'S3://bucket/Prefix'")).1.unwrap();
        assert_eq!(config.role.store.to_string(), "s3://bucket/Prefix");
    }

    #[test]
    fn an_error_names_the_file_and_the_key() {
        for (text, key) in [
            (format!("{WORKER}cache_mb = 1"), "cache_mb"),
            (format!("{WORKER}cache_mib = 'lots'"), "cache_mib"),
            (format!("{WORKER}accelerator = 'hvf'"), "use kvm, or tcg"),
            (WORKER.replace("127.0.0.1:3", "nowhere"), "metrics_listen"),
            (WORKER.replace("metrics_listen", "#"), "metrics_listen"),
            (WORKER.replace("controls", "#"), "controls"),
        ] {
            let message = read_worker(&text).1.err().unwrap();
            assert!(message.contains("node.toml") && message.contains(key), "{message}");
        }
    }

    #[test]
    fn an_error_quotes_no_secret() {
        for (text, key) in [
            ("api_keys = 'e2b_hunter2hunter2'", "api_keys"),
            ("apikeys = ['e2b_hunter2hunter2']", "apikeys"),
            ("api_keys = [\n  'e2b_hunter2hunter2' 'e2b_hunter2hunter3=',\n]", "line 2"),
            ("token_secret = \"hunter2hunter2hunter2", "token_secret"),
            ("token_secret: hunter2hunter2hunter2", "token_secret"),
        ] {
            let error = Gateway::from_text(text, "node.toml".as_ref()).err().unwrap();
            let message = forkyard_rpc::chain(&error);
            assert!(message.contains(key) && !message.contains("hunter"), "{message}");
        }
    }

    #[test]
    fn an_endless_file_is_refused() {
        assert!(matches!(Worker::read(Path::new("/dev/zero")), Err(Error::TooLarge { .. })));
    }
}
