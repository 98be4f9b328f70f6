//! TAP and TUN devices.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

/// Makes a TAP device in the calling thread's network namespace. It lasts until the last copy of
/// the returned descriptor, which does not block, is closed.
///
/// Each frame is preceded by a virtio-net header, of 10 bytes until a VMM sets another size.
pub fn create(name: &str) -> io::Result<OwnedFd> {
    open(name, libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR)
}

/// Opens a TUN device in the calling thread's network namespace, and makes it if need be. It lasts
/// as long as the namespace, and drops what is routed to it while nobody has it open.
///
/// The descriptor does not block, and carries bare IP packets.
pub fn attach_tun(name: &str) -> io::Result<OwnedFd> {
    let tun = open(name, libc::IFF_TUN | libc::IFF_NO_PI)?;
    // SAFETY: TUNSETPERSIST takes its argument by value.
    if unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETPERSIST, 1 as libc::c_ulong) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(tun)
}

fn open(name: &str, flags: libc::c_int) -> io::Result<OwnedFd> {
    if name.len() >= libc::IFNAMSIZ || name.contains('\0') {
        let reason = format!("{name:?} cannot name a device: use at most 15 bytes, without NUL");
        return Err(io::Error::new(io::ErrorKind::InvalidInput, reason));
    }
    // SAFETY: `ifreq` is plain data, for which all zeros are a valid value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *to = from as libc::c_char;
    }
    request.ifr_ifru.ifru_flags = flags as libc::c_short;

    let tap = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/net/tun")?;
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, which outlives the call.
    if unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &raw mut request) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(tap.into())
}

/// Closes `tap` but keeps its device, for `user` to open by the name that is returned. The device then
/// lasts as long as its namespace.
pub fn persist(tap: OwnedFd, user: u32) -> io::Result<String> {
    // SAFETY: `ifreq` is plain data, for which all zeros are a valid value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    // SAFETY: TUNGETIFF writes one `ifreq`, which outlives the call, and the others take a number.
    let failed = unsafe {
        libc::ioctl(tap.as_raw_fd(), libc::TUNGETIFF, &raw mut request) < 0
            || libc::ioctl(tap.as_raw_fd(), libc::TUNSETOWNER, u64::from(user)) < 0
            || libc::ioctl(tap.as_raw_fd(), libc::TUNSETPERSIST, 1_u64) < 0
    };
    if failed {
        return Err(io::Error::last_os_error());
    }
    Ok(request.ifr_name.iter().take_while(|&&c| c != 0).map(|&c| char::from(c as u8)).collect())
}
