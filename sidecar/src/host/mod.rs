//! This machine: its files, ports and processes.

mod child;
pub mod files;
mod supervised;
mod supervisor;

use std::{
    fs, io,
    net::{Ipv4Addr, TcpListener},
};

pub use child::Child;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
pub use supervised::{Finish, Plan, SUPERVISE};
pub use supervisor::{exit_code, supervise};

use crate::digest::digest;

/// A loopback port that was free a moment ago.
pub fn free_port() -> io::Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}

/// Equal for processes that mean the same thing by `127.0.0.1`.
pub fn loopback_id() -> u64 {
    let boot = fs::read("/proc/sys/kernel/random/boot_id");
    let machine = boot.unwrap_or_else(|_| rustix::system::uname().nodename().to_bytes().to_vec());
    let namespace = fs::read_link("/proc/self/ns/net").unwrap_or_default();
    digest(&[&machine, namespace.as_os_str().as_encoded_bytes()]) as u64
}

/// Each call in flight holds a socket, and the usual soft limit is only 256 or 1,024.
pub fn raise_open_file_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    // macOS reports no maximum, yet refuses more than 10,240.
    let wanted = Some(maximum.unwrap_or(10_240).min(65_536));
    if current.is_some() && current < wanted {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: wanted, maximum });
    }
}
