//! Moving work off the request that asked for it.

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
