//! Moving work off the request that asked for it, and into the background.

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use tokio::task::JoinHandle;

/// Runs `work` here if `size` is small, and otherwise on another thread, so that other calls do not wait for it.
pub async fn sized_work<T: Send + 'static>(size: usize, work: impl FnOnce() -> T + Send + 'static) -> T {
    if size <= 256 * 1024 { work() } else { blocking(work).await }
}

/// Runs `work` on another thread.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    joined(tokio::task::spawn_blocking(work)).await
}

/// Runs `work` to its end, even if the one who waits for it goes away.
pub fn detached<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> impl Future<Output = T> {
    joined(tokio::spawn(work))
}

async fn joined<T>(task: JoinHandle<T>) -> T {
    match task.await.map_err(|failure| failure.try_into_panic()) {
        Ok(done) => done,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and takes this task with it.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// The exit status when a vital task has died.
const EX_SOFTWARE: i32 = 70;

/// Starts work that the process cannot do without. If it panics, the process exits, so that whatever supervises it
/// starts a whole one in place of one that only looks healthy.
pub fn spawn_vital(name: &'static str, work: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
    tokio::spawn(vital(name, work))
}

/// As [`spawn_vital`], for a loop that must not end either.
pub fn spawn_loop(name: &'static str, work: impl Future<Output = ()> + Send + 'static) {
    spawn_vital(name, async move {
        work.await;
        exit_without(name);
    });
}

pub async fn vital(name: &'static str, work: impl Future<Output = ()>) {
    if AssertUnwindSafe(work).catch_unwind().await.is_err() {
        exit_without(name);
    }
}

fn exit_without(name: &str) -> ! {
    tracing::error!("{name} has died, so this process exits");
    std::process::exit(EX_SOFTWARE)
}

#[cfg(test)]
mod tests {
    use std::{env, process::Command, time::Duration};

    use super::*;

    /// It runs itself again as a child, since the outcome is the end of the process.
    #[tokio::test]
    async fn a_loop_that_panics_or_ends_takes_the_process_with_it() {
        if let Ok(death) = env::var("LOOP_DEATH") {
            spawn_loop("a loop", async move { assert_eq!(death, "end") });
            return tokio::time::sleep(Duration::from_secs(10)).await;
        }
        for death in ["panic", "end"] {
            let mut child = Command::new(env::current_exe().unwrap());
            child.arg("a_loop_that_panics_or_ends").env("LOOP_DEATH", death);
            assert_eq!(child.output().unwrap().status.code(), Some(EX_SOFTWARE), "{death}");
        }
    }
}
