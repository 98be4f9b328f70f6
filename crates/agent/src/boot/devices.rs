use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use forkyard_agent_protocol::handshake::PORT_NAME;
use forkyard_sys::{IoContext, SystemError};
use rustix::fs::OFlags;
use rustix::io::Errno;

const MODULES: &str = "/modules";
const PROBE_DEADLINE: Duration = Duration::from_secs(20);
const PROBE_INTERVAL: Duration = Duration::from_millis(5);

/// Loads those of the initramfs's modules that are `wanted`, in name order. Each file is removed,
/// which frees its memory, and so are the rest if they will not be wanted later.
pub fn load_modules(wanted: impl Fn(&str) -> bool, is_last: bool) -> Result<(), SystemError> {
    let mut modules: Vec<PathBuf> = fs::read_dir(MODULES)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
        .with_context(|| format!("list {MODULES}"))?;
    modules.sort();
    for module in modules {
        let is_wanted = module.file_name().is_some_and(|name| wanted(&name.to_string_lossy()));
        if is_wanted {
            File::open(&module)
                .and_then(|file| match rustix::system::finit_module(file, c"", 0) {
                    // `ENODEV` means that the module only speeds up another's job, on a processor
                    // other than this one.
                    Ok(()) | Err(Errno::NODEV) => Ok(()),
                    Err(error) => Err(error.into()),
                })
                .with_context(|| format!("load {}", module.display()))?;
        }
        if is_wanted || is_last {
            fs::remove_file(&module).with_context(|| format!("remove {}", module.display()))?;
        }
    }
    Ok(())
}

/// Drivers finish probing after their modules have loaded, and there is no udev to say when.
pub fn await_probe<T>(mut find: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + PROBE_DEADLINE;
    loop {
        match find() {
            Err(error) if error.kind() == io::ErrorKind::NotFound && Instant::now() < deadline => {
                std::thread::sleep(PROBE_INTERVAL);
            }
            found => return found,
        }
    }
}

pub fn open_handshake_port() -> Result<File, SystemError> {
    await_probe(|| {
        let port = fs::read_dir("/sys/class/virtio-ports")?
            .flatten()
            .find(|port| {
                fs::read_to_string(port.path().join("name")).is_ok_and(|n| n.trim() == PORT_NAME)
            })
            .ok_or(io::ErrorKind::NotFound)?;
        File::options()
            .read(true)
            .write(true)
            .custom_flags(OFlags::NONBLOCK.bits() as i32)
            .open(Path::new("/dev").join(port.file_name()))
    })
    .with_context(|| format!("open the virtio-serial port named {PORT_NAME}"))
}
