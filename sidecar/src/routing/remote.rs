//! One attempt at an instance behind another sidecar.

use std::{
    borrow::Cow,
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, stream};
use reach_schemas::{AgentId, Delivered, Error, ErrorCode};
use tokio::time::Instant;

use crate::{
    bus::Line,
    call::{ANSWERS, Answer, Body},
    delivery::{
        Parcel, Response,
        wire::{Break, CallHead, Channel, Frame},
    },
    ranking::Figures,
};

const KNOCK_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Failure {
    pub error: Error,
    /// The sidecar itself did not answer, whatever its agent might do.
    pub sidecar_is_down: bool,
}

pub async fn call(line: Line, parcel: &Parcel<'_>) -> Result<(Response, Option<Figures>), Failure> {
    let mut channel = Channel::calling(line, parcel.deadline);
    let mut unsent = parcel.payload.bytes.clone();
    let head = CallHead {
        agent: parcel.agent.clone(),
        instance: parcel.instance,
        capability: parcel.capability.cloned(),
        envelope: Cow::Borrowed(parcel.envelope),
        terms: parcel.terms.map(Cow::Borrowed),
        only_if_free: parcel.only_if_free,
        length: unsent.len() as u64,
        timeout: parcel.deadline.saturating_duration_since(Instant::now()),
        sent_at: SystemTime::now(),
    };
    let mut delivered = Delivered::No;
    let exchange = async {
        channel.send(Frame::Call(head), &mut unsent)?;
        let mut has_ended = false;
        loop {
            if unsent.is_empty() {
                delivered = Delivered::Unknown;
            }
            match channel.receive().await? {
                (Frame::Answer(head, length, news), start) => return Ok(Ok((head, length, news, start))),
                (Frame::Follow(is_repeat), _) => return Ok(Err(Response::Follow { is_repeat })),
                // The end, or chunks before it, may have been lost. Its count shows which.
                (Frame::Want(_), _) if has_ended => channel.send_end()?,
                (Frame::Want(_), _) => {
                    channel.send_chunks(std::mem::take(&mut unsent)).await?;
                    channel.send_end()?;
                    has_ended = true;
                }
                _ => return Err(Break::Garbled),
            }
        }
    };
    let (head, length, news, start) = match exchange.await {
        Ok(Ok(answer)) => answer,
        Ok(Err(follow)) => {
            channel.finished = true;
            return Ok((follow, None));
        }
        Err(cause) => {
            let sidecar_is_down = matches!(cause, Break::Gone | Break::Silent);
            return Err(Failure { error: explain(cause, parcel.agent, delivered, channel.heard), sidecar_is_down });
        }
    };
    if length == Some(start.len() as u64) {
        channel.finished = true;
        return Ok((Response::Answer(Answer { head, body: Body::Whole(start) }), Some(news)));
    }
    let rest = stream::try_unfold((channel, parcel.agent.clone()), |(mut channel, agent)| async move {
        let chunk = channel.receive_chunk().await.map_err(|cause| explain(cause, &agent, Delivered::Yes, true))?;
        channel.finished = chunk.is_none();
        Ok(chunk.map(|chunk| (chunk, (channel, agent))))
    });
    let body = Body::streamed(length, stream::iter((!start.is_empty()).then_some(Ok(start))).chain(rest));
    // Its record has all of it, so a break must fail the attempt, and not an answer that has begun.
    let body = match parcel.terms {
        Some(_) => Body::Whole(
            body.whole(&ANSWERS)
                .await
                .map_err(|error| Failure { error: error.delivered(Delivered::Yes), sidecar_is_down: false })?,
        ),
        None => body,
    };
    Ok((Response::Answer(Answer { head, body }), Some(news)))
}

/// Whether the sidecar at the other end is not connected, or frozen.
pub async fn is_down(line: Line) -> bool {
    let mut channel = Channel::calling(line, Instant::now() + KNOCK_TIMEOUT);
    channel.finished = true;
    channel.send(Frame::Knock, &mut Default::default()).is_ok() && channel.receive().await.is_err()
}

pub fn late(agent: &AgentId, delivered: Delivered) -> Error {
    let message = format!("Agent \"{agent}\" did not answer before the timeout. Raise `timeout` to wait longer.");
    ErrorCode::DeadlineExceeded.because(message).delivered(delivered)
}

/// `delivered` is what follows from how much was sent; `accepted` says whether the other sidecar ever spoke.
fn explain(cause: Break, agent: &AgentId, delivered: Delivered, accepted: bool) -> Error {
    let unsure = "The call may have run; check before repeating it.";
    match cause {
        Break::Failed(error) => error,
        Break::Gone => ErrorCode::AgentUnreachable.because("its sidecar is not connected"),
        Break::Broker(error) => Error::from(error).delivered(delivered),
        Break::Late => late(agent, delivered),
        _ if delivered == Delivered::No => {
            ErrorCode::AgentUnreachable.because("its sidecar did not take the whole call")
        }
        _ if !accepted => ErrorCode::AgentUnreachable
            .because(format!("The sidecar of \"{agent}\" does not answer, or the broker does not. {unsure}"))
            .delivered(delivered),
        _ => ErrorCode::ConnectionLost
            .because(format!("Contact with the sidecar of \"{agent}\" was lost during the call. {unsure}"))
            .delivered(delivered),
    }
}
