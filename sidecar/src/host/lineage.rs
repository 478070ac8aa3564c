//! Telling whether this process descends from an agent or a job.
//!
//! Programs that start others often drop the environment, and a daemon loses its parent. A resource limit stays. So the
//! mark is an odd value of one that has no effect.

use std::sync::LazyLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Linux has not enforced this one since version 2.4.
#[cfg(target_os = "linux")]
const LIMIT: Resource = Resource::Locks;
#[cfg(not(target_os = "linux"))]
const LIMIT: Resource = Resource::Fsize;

/// Far above any real number of locks, or size of a file.
pub const MARK: u64 = 0x0052_4541_4348_0000;

static WAS_MARKED: LazyLock<bool> = LazyLock::new(|| getrlimit(LIMIT).current == Some(MARK));

pub fn is_below_a_run() -> bool {
    *WAS_MARKED
}

/// Marks all processes that this one starts from now on, and theirs.
pub fn mark_descendants() {
    LazyLock::force(&WAS_MARKED);
    let maximum = getrlimit(LIMIT).maximum;
    if let Err(error) = setrlimit(LIMIT, Rlimit { current: Some(MARK), maximum }) {
        tracing::warn!(%error, "cannot mark the processes below this one; those that drop REACH_TOKEN act as operator");
    }
}
