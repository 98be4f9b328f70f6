//! The volumes that are mounted, each served through FUSE by a thread of its own.

mod connection;
mod files;
mod replies;
mod requests;

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use connection::WorkerConnection;
use files::OpenFiles;
use forkyard_agent_protocol::volume::Mount;
use forkyard_sys::{IoContext, SystemError};
use fuser::{Config, Session, SessionACL};
use requests::Requests;
use rustix::mount::{MountFlags, UnmountFlags};

#[derive(Default)]
pub struct Volumes(Vec<(Mount, Arc<WorkerConnection>)>);

impl Volumes {
    /// Mounts exactly the `wanted` volumes, for each new run. A volume that stays mounted keeps its
    /// open files.
    pub fn set(&mut self, wanted: Vec<Mount>) -> Result<(), SystemError> {
        self.0.iter().for_each(|(_, worker)| worker.reset());
        for (old, worker) in self.0.extract_if(.., |(old, _)| !wanted.contains(old)) {
            worker.close();
            // The sandbox's owner may have unmounted it already.
            _ = rustix::mount::unmount(&old.path, UnmountFlags::DETACH);
        }
        for new in wanted {
            if self.0.iter().all(|(old, _)| *old != new) {
                let worker =
                    mount(&new).with_context(|| format!("mount a volume at {}", new.path))?;
                self.0.push((new, worker));
            }
        }
        Ok(())
    }
}

fn mount(Mount { volume, path }: &Mount) -> io::Result<Arc<WorkerConnection>> {
    fs::create_dir_all(path)?;
    let device = File::options().read(true).write(true).open("/dev/fuse")?;
    let options = format!(
        "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions",
        device.as_raw_fd()
    );
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOATIME;
    rustix::mount::mount(
        "volume",
        path,
        "fuse.forkyard",
        flags,
        &*std::ffi::CString::new(options)?,
    )?;
    let worker = Arc::new(WorkerConnection::to(volume));
    let requests = Requests(OpenFiles::over(worker.clone()).into());
    let serve =
        || Session::from_fd(requests, device.into(), SessionACL::All, Config::default())?.run();
    std::thread::Builder::new().spawn(serve)?;
    Ok(worker)
}
