use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use forkyard_guest::handshake::PORT_NAME;
use rustix::fs::OFlags;

use crate::failure::{Doing, Failure};

const MODULES: &str = "/modules";
const PROBE_DEADLINE: Duration = Duration::from_secs(20);
const PROBE_INTERVAL: Duration = Duration::from_millis(5);

/// Loads the initramfs's modules in name order, and frees the memory that their files held.
pub fn load_modules() -> Result<(), Failure> {
    let mut modules: Vec<PathBuf> = fs::read_dir(MODULES)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
        .doing(format_args!("list {MODULES}"))?;
    modules.sort();
    for module in modules {
        File::open(&module)
            .and_then(|file| Ok(rustix::system::finit_module(file, c"", 0)?))
            .and_then(|()| fs::remove_file(&module))
            .doing(format_args!("load {}", module.display()))?;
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

pub fn open_handshake_port() -> Result<File, Failure> {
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
    .doing(format_args!("open the virtio-serial port named {PORT_NAME}"))
}
