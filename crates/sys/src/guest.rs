//! What the agent needs from a guest's kernel: entropy, a larger or trimmed disk, one network link,
//! and a command's start.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use linux_raw_sys::ioctl::{EXT4_IOC_RESIZE_FS, FITRIM, RNDADDENTROPY, RNDRESEEDCRNG};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::{Gid, Uid};

/// # Safety
/// `T` must be the structure that the kernel reads for `request`, with any pointer in it valid.
pub(crate) unsafe fn ioctl<T>(
    fd: impl AsFd,
    request: impl Into<u64>,
    argument: &mut T,
) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the caller vouches for the argument.
    match unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), request.into() as _, &raw mut *argument) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Credits `entropy` to the pool and rekeys the generator at once. `random` is `/dev/urandom`.
pub fn reseed(random: &File, entropy: [u8; 32]) -> io::Result<()> {
    #[repr(C)]
    struct PoolInfo {
        bits: libc::c_int,
        bytes: libc::c_int,
        entropy: [u8; 32],
    }
    // SAFETY: `PoolInfo` is `struct rand_pool_info`, followed by as many bytes as it declares.
    unsafe { ioctl(random, RNDADDENTROPY, &mut PoolInfo { bits: 256, bytes: 32, entropy }) }?;
    // SAFETY: this request ignores its argument.
    unsafe { ioctl(random, RNDRESEEDCRNG, &mut ()) }
}

/// Grows the mounted ext4 file system that `root` is in.
pub fn grow_ext4(root: &File, mut blocks: u64) -> io::Result<()> {
    // SAFETY: the request takes the new count of blocks.
    unsafe { ioctl(root, EXT4_IOC_RESIZE_FS, &mut blocks) }
}

/// Discards the free blocks of the file system that `root` is in.
pub fn trim(root: &File) -> io::Result<()> {
    // SAFETY: the request takes a `struct fstrim_range`: a start, a length and a least length.
    unsafe { ioctl(root, FITRIM, &mut [0, u64::MAX, 0]) }
}

/// A network interface, configured by ioctl so that the agent needs no netlink stack.
pub struct Interface {
    socket: OwnedFd,
    name: [libc::c_char; libc::IFNAMSIZ],
}

impl Interface {
    pub fn named(name: &str) -> io::Result<Self> {
        if name.len() >= libc::IFNAMSIZ {
            return Err(rustix::io::Errno::NAMETOOLONG.into());
        }
        let socket = rustix::net::socket_with(
            AddressFamily::INET,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC,
            None,
        )?;
        Ok(Self { socket, name: padded(name.as_bytes()) })
    }

    pub fn set_mac(&self, mac: [u8; 6]) -> io::Result<()> {
        self.set_sockaddr(libc::SIOCSIFHWADDR, ethernet(mac))
    }

    pub fn set_address(&self, address: Ipv4Addr, prefix_len: u8) -> io::Result<()> {
        let mask = !u32::MAX.unbounded_shr(prefix_len.into());
        self.set_sockaddr(libc::SIOCSIFADDR, inet(address))?;
        self.set_sockaddr(libc::SIOCSIFNETMASK, inet(mask.into()))
    }

    pub fn bring_up(&self) -> io::Result<()> {
        let mut request = self.request();
        // SAFETY: both requests take an `ifreq`, and the first fills in the union's flags.
        unsafe {
            ioctl(&self.socket, libc::SIOCGIFFLAGS, &mut request)?;
            request.ifr_ifru.ifru_flags |= libc::IFF_UP as libc::c_short;
            ioctl(&self.socket, libc::SIOCSIFFLAGS, &mut request)
        }
    }

    pub fn add_default_route(&self, gateway: Ipv4Addr) -> io::Result<()> {
        // SAFETY: `rtentry` is integers and a pointer, for which zero is valid.
        let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
        route.rt_dst = inet(Ipv4Addr::UNSPECIFIED);
        route.rt_genmask = inet(Ipv4Addr::UNSPECIFIED);
        route.rt_gateway = inet(gateway);
        route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
        // SAFETY: the request takes an `rtentry`, whose device pointer may be null.
        unsafe { ioctl(&self.socket, libc::SIOCADDRT, &mut route) }
    }

    pub fn pin_neighbour(&self, address: Ipv4Addr, mac: [u8; 6]) -> io::Result<()> {
        let mut entry = libc::arpreq {
            arp_pa: inet(address),
            arp_ha: ethernet(mac),
            arp_flags: libc::ATF_PERM | libc::ATF_COM,
            arp_netmask: inet(Ipv4Addr::UNSPECIFIED),
            arp_dev: self.name,
        };
        // SAFETY: the request takes an `arpreq`.
        unsafe { ioctl(&self.socket, libc::SIOCSARP, &mut entry) }
    }

    fn set_sockaddr(&self, which: libc::c_ulong, address: libc::sockaddr) -> io::Result<()> {
        let mut request = self.request();
        request.ifr_ifru.ifru_addr = address;
        // SAFETY: each caller names a request that takes an `ifreq` containing a `sockaddr`.
        unsafe { ioctl(&self.socket, which, &mut request) }
    }

    fn request(&self) -> libc::ifreq {
        // SAFETY: `ifreq` is integers and a pointer, for which zero is valid.
        libc::ifreq { ifr_name: self.name, ..unsafe { std::mem::zeroed() } }
    }
}

fn inet(address: Ipv4Addr) -> libc::sockaddr {
    let [a, b, c, d] = address.octets();
    // The first two bytes are the port.
    libc::sockaddr { sa_family: libc::AF_INET as _, sa_data: padded(&[0, 0, a, b, c, d]) }
}

fn ethernet(mac: [u8; 6]) -> libc::sockaddr {
    libc::sockaddr { sa_family: libc::ARPHRD_ETHER, sa_data: padded(&mac) }
}

fn padded<const N: usize>(bytes: &[u8]) -> [libc::c_char; N] {
    std::array::from_fn(|index| bytes.get(index).map_or(0, |&byte| byte as libc::c_char))
}

/// What a command becomes between fork and exec: the leader of a new session, in its own cgroup,
/// under a user's ids.
pub struct Session {
    /// The cgroup's `cgroup.procs`, open for writing.
    pub cgroup_procs: File,
    /// Whether stdin is a terminal that should control the session.
    pub terminal: bool,
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
}

impl Session {
    pub fn apply_to(self, command: &mut Command) {
        let enter = move || {
            rustix::io::write(&self.cgroup_procs, b"0")?;
            rustix::process::setsid()?;
            if self.terminal {
                rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
            }
            // A forked child has one thread, so the thread's ids are the process's.
            rustix::thread::set_thread_groups(&self.groups)?;
            rustix::thread::set_thread_gid(self.gid)?;
            rustix::thread::set_thread_uid(self.uid)?;
            Ok(())
        };
        // SAFETY: the closure makes system calls only: it takes no lock and allocates nothing.
        unsafe { command.pre_exec(enter) };
    }
}

/// Lets the current runtime say when `fd` is ready.
#[cfg(feature = "tokio")]
pub fn register(
    fd: OwnedFd,
    interest: tokio::io::Interest,
) -> io::Result<tokio::io::unix::AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same until it is dropped, and the agent never swaps
    // one out through `get_mut`.
    Ok(unsafe { tokio::io::unix::AsyncFd::register_with_interest(fd, interest) }?)
}
