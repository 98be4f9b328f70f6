//! Safe wrappers over the kernel, and the home of `unsafe`.

#![allow(unsafe_code)]

pub mod clock;
pub mod descriptor;
mod error;
pub mod free_space;
pub mod guest;
pub mod jail;
pub mod mapping;
pub mod memory;
pub mod namespace;
pub mod pagemap;
pub mod tap;
pub mod threads;
pub mod tsc;
pub mod userfault;

pub use error::{IoContext, SystemError};

/// The size of a host page. Forkyard runs on x86-64 alone.
pub const PAGE_BYTES: u64 = 4096;
