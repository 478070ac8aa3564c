//! Bytes that are all here, or still arriving.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{
    FutureExt, Stream, StreamExt,
    stream::{self, BoxStream},
};
use reach_schemas::{Error, ErrorCode, Result};
use tokio::{sync::mpsc, time::sleep};

use super::Budget;

/// After this, a body holds room only for what has arrived, so that a slow sender keeps nobody out.
const ROOM_KEPT_AHEAD: Duration = Duration::from_secs(1);

pub enum Body {
    Whole(Bytes),
    Streamed(Chunks),
}

type Report = Box<dyn FnOnce(Option<ErrorCode>) + Send>;

/// A stream that ends in an error when it breaks, never in a clean end.
pub struct Chunks {
    source: BoxStream<'static, Result<Bytes>>,
    remaining: Option<u64>,
    reports: Vec<Report>,
}

impl Body {
    pub fn streamed(length: Option<u64>, source: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Self {
        Self::Streamed(Chunks { source: source.boxed(), remaining: length, reports: Vec::new() })
    }

    /// The bytes still to come, if known.
    pub fn length(&self) -> Option<u64> {
        match self {
            Self::Whole(bytes) => Some(bytes.len() as u64),
            Self::Streamed(chunks) => chunks.remaining,
        }
    }

    /// Calls `report` when the body is complete, or with the cause when it breaks or its reader leaves.
    pub fn finally(mut self, report: impl FnOnce(Option<ErrorCode>) + Send + 'static) -> Self {
        match &mut self {
            Self::Whole(_) => report(None),
            Self::Streamed(chunks) => chunks.reports.push(Box::new(report)),
        }
        self
    }

    /// Ends the body in the error that `interruption` gives, and lets go of its source then even if nobody is reading.
    pub fn until(self, interruption: impl Future<Output = Error> + Send + 'static) -> Self {
        let Self::Streamed(mut chunks) = self else { return self };
        let (length, (sender, mut receiver)) = (chunks.remaining, mpsc::channel(2));
        tokio::spawn(async move {
            let pumping = async {
                while let Some(next) = chunks.next().await {
                    drop(sender.send(Ok(next?)).await);
                }
                Ok(())
            };
            let broken = tokio::select! {
                biased;
                () = sender.closed() => None,
                error = interruption => Some(error),
                pumped = pumping => pumped.err(),
            };
            if let Some(error) = broken {
                chunks.end(Some(error.code));
                drop(chunks);
                drop(sender.send(Err(error)).await);
            }
        });
        Self::streamed(length, stream::poll_fn(move |context| receiver.poll_recv(context)))
    }

    /// For one whose size was limited where it came from.
    pub async fn whole(self, budget: &'static Budget) -> Result<Bytes> {
        self.collect(budget, usize::MAX, || ErrorCode::TooLarge.because("The body does not fit into memory.")).await
    }

    /// The whole body, or `too_large` as soon as it is known to exceed `limit`.
    pub async fn collect(self, budget: &'static Budget, limit: usize, too_large: impl Fn() -> Error) -> Result<Bytes> {
        let length = self.length().unwrap_or(0);
        let mut chunks = match self {
            _ if length > limit as u64 => return Err(too_large()),
            Self::Whole(bytes) => return Ok(bytes),
            Self::Streamed(chunks) => chunks,
        };
        let mut room = budget.room_for(length as usize).await?;
        let (mut whole, mut lapse) = (Vec::with_capacity(length as usize), Box::pin(sleep(ROOM_KEPT_AHEAD).fuse()));
        loop {
            tokio::select! {
                biased;
                () = &mut lapse => room.shrink_to(whole.len()),
                chunk = chunks.next() => {
                    let Some(chunk) = chunk.transpose()? else { return Ok(room.holding(whole)) };
                    if whole.len() + chunk.len() > limit {
                        return Err(too_large());
                    }
                    room.grow_to(whole.len() + chunk.len()).await?;
                    whole.extend_from_slice(&chunk);
                }
            }
        }
    }
}

impl Chunks {
    fn end(&mut self, failure: Option<ErrorCode>) {
        self.reports.drain(..).for_each(|report| report(failure));
    }
}

impl Stream for Chunks {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Bytes>>> {
        let next = ready!(self.source.poll_next_unpin(context));
        match &next {
            Some(Ok(chunk)) => self.remaining = self.remaining.map(|left| left.saturating_sub(chunk.len() as u64)),
            Some(Err(error)) => self.end(Some(error.code)),
            None => self.end(None),
        }
        Poll::Ready(next)
    }
}

impl Drop for Chunks {
    fn drop(&mut self) {
        // A reader that knows the length stops at the last byte, without asking for the end.
        self.end((self.remaining != Some(0)).then_some(ErrorCode::Cancelled));
    }
}
