//! This machine: its files, ports and processes.

mod child;
pub mod debian;
pub mod files;
pub mod lineage;
mod supervised;
mod supervisor;

use std::{
    fs, io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    path::Path,
};

pub use child::{Child, why_not_started};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
pub use supervised::{Finish, Plan, SUPERVISE, Streams};
pub use supervisor::{exit_code, supervise};

use crate::digest::digest;

/// A loopback port that was free a moment ago.
pub fn free_port() -> io::Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}

/// Where a process on this machine reaches what listens on `address`.
pub fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    address
}

pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// Equal for processes that mean the same thing by `127.0.0.1`.
pub fn loopback_id() -> u64 {
    let boot = fs::read("/proc/sys/kernel/random/boot_id");
    let machine = boot.unwrap_or_else(|_| name().into());
    let namespace = fs::read_link("/proc/self/ns/net").unwrap_or_default();
    digest(&[&machine, namespace.as_os_str().as_encoded_bytes()]) as u64
}

/// Keeps other processes of this user from reading this one's environment and memory.
pub fn hide_from_own_user() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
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

pub fn open_file_limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

/// The lowest limit of this process's control groups and those above them, as a container or systemd sets it.
pub fn memory_cap() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let cap_of = |line: &str| {
        let (root, file, group) = match line.split_once(':')?.1.split_once(':')? {
            ("", group) => ("/sys/fs/cgroup", "memory.max", group),
            ("memory", group) => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => return None,
        };
        let read = |group: &Path| fs::read_to_string(format!("{root}{}/{file}", group.display())).ok();
        Path::new(group).ancestors().filter_map(|group| read(group)?.trim().parse().ok()).min()
    };
    groups.lines().filter_map(cap_of).min()
}
