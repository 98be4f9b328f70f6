//! Files of certificates and keys, which a running node reads again when they change.

use std::fs::{DirBuilder, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use pem::{EncodeConfig, LineEnding, Pem};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::Error;

pub const PRIVATE: u32 = 0o600;

const MAX_FILE_BYTES: u64 = 1 << 20;
const RELOAD_EVERY: Duration = Duration::from_secs(2);

#[derive(Default, PartialEq)]
pub struct File {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
}

impl File {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let read = || {
            let mut bytes = Vec::new();
            std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
            match bytes.len() as u64 > MAX_FILE_BYTES {
                true => Err(io::Error::other(format!("it is over {MAX_FILE_BYTES} bytes"))),
                false => Ok(Self { path: path.to_owned(), bytes }),
            }
        };
        read().map_err(|source| Error::Read { file: path.to_owned(), source })
    }

    pub fn lacks(&self, what: &'static str) -> Error {
        Error::lacks(&self.path, what)
    }

    /// Returns the file's certificates, of which there is at least one.
    pub fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&self.bytes).collect();
        found.ok().filter(|found| !found.is_empty()).ok_or_else(|| self.lacks("certificate"))
    }

    pub fn key(&self) -> Result<PrivateKeyDer<'static>, Error> {
        PrivateKeyDer::from_pem_slice(&self.bytes).map_err(|_| self.lacks("private key"))
    }
}

pub fn block(certificate: &CertificateDer) -> Pem {
    Pem::new("CERTIFICATE", certificate.to_vec())
}

pub fn encode(blocks: impl IntoIterator<Item = Pem>) -> String {
    let config = EncodeConfig::new().set_line_ending(LineEnding::LF);
    pem::encode_many_config(&Vec::from_iter(blocks), config)
}

pub fn make_folder(dir: &Path) -> Result<(), Error> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
    made.map_err(|source| Error::Write { file: dir.to_owned(), source })
}

/// Replaces a file atomically.
pub fn write(file: &Path, text: &str, mode: u32) -> Result<(), Error> {
    let write = || {
        let mut new = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(file))?;
        new.write_all(text.as_bytes())?;
        new.as_file().set_permissions(Permissions::from_mode(mode))?;
        new.as_file().sync_all()?;
        new.persist(file).map(drop).map_err(io::Error::from)
    };
    write().map_err(|source| Error::Write { file: file.to_owned(), source })
}

/// Returns a channel with what `load` makes of the files, now and after each change. A change that
/// `load` refuses is logged, and the last good value stays.
pub fn follow<T: Send + Sync + 'static, const N: usize>(
    read: impl Fn() -> Result<[File; N], Error> + Clone + Send + 'static,
    load: impl Fn(&[File; N]) -> Result<T, Error> + Send + 'static,
) -> Result<watch::Receiver<Arc<T>>, Error> {
    let mut loaded = read()?;
    let (current, followed) = watch::channel(Arc::new(load(&loaded)?));
    tokio::spawn(async move {
        let mut last_failure = None;
        while timeout(RELOAD_EVERY, current.closed()).await.is_err() {
            let Ok(files) = spawn_blocking(read.clone()).await else { return };
            let outcome = files.and_then(|files| {
                if files != loaded {
                    current.send_replace(Arc::new(load(&files)?));
                    tracing::info!(file = %files[0].path.display(), "read the certificates again");
                    loaded = files;
                }
                Ok(())
            });
            let failure = outcome.err().map(|error| error.to_string());
            if let Some(error) = failure.as_ref().filter(|_| failure != last_failure) {
                tracing::error!(error, "going on with the certificates as they were");
            }
            last_failure = failure;
        }
    });
    Ok(followed)
}
