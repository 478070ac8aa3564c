//! Serving calls that come from other sidecars.

use std::{pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::StreamExt;
use reach_schemas::ErrorCode;
use tokio::time::Instant;

use super::{
    Delivery, Parcel, Response,
    wire::{self, Break, CallHead, Channel, Frame},
};
use crate::{
    bus::{BusError, Line, Switchboard},
    busy_poll::BusyPoll,
    call::{Answer, Body, PAYLOADS, Payload},
    ranking::Figures,
    work::spawn_loop,
};

/// A call that seems older than this is run only once its caller confirms that it still waits.
const SUSPICIOUS_AGE: Duration = Duration::from_millis(500);

impl Delivery {
    /// Takes calls from the mesh.
    pub async fn listen(
        self: &Arc<Self>,
        switchboard: &Arc<Switchboard>,
        busy_poll: Arc<BusyPoll>,
    ) -> Result<(), BusError> {
        spawn_loop("the watch for cancels", self.clone().look_after_visits(self.log.flush_requests().await?));
        let delivery = self.clone();
        switchboard
            .listen(wire::cancel_frame(), move |line, first| {
                drop(delivery.in_flight.spawn(delivery.clone().serve(line, first, busy_poll.clone())))
            })
            .await
    }

    async fn serve(self: Arc<Self>, line: Line, first: Bytes, busy_poll: Arc<BusyPoll>) {
        let started = Instant::now();
        let Ok((Frame::Call(head), start)) = wire::decode(first) else {
            return drop(Channel::serving(line, started).send(Frame::Knock, &mut Bytes::new()));
        };
        let deadline = started + head.timeout;
        let mut channel = Channel::serving(line, deadline);
        let serving = async {
            let payload = Payload::new(receive_payload(&mut channel, &head, start, self.max_body).await?).await;
            let parcel = Parcel {
                agent: &head.agent,
                instance: head.instance,
                capability: head.capability.as_ref(),
                envelope: &head.envelope,
                payload: &payload,
                terms: head.terms.as_deref(),
                deadline,
                only_if_free: head.only_if_free,
            };
            match channel.attend(pin!(self.deliver(&parcel))).await?? {
                Response::Answer(answer) => {
                    send_answer(&mut channel, answer, self.ranking.figures(&parcel.seat(parcel.capability))).await
                }
                Response::Follow { is_repeat } => channel.send(Frame::Follow(is_repeat), &mut Bytes::new()),
            }
        };
        if let Err(Break::Failed(error)) = serving.await {
            let _ = channel.send_failure(&error);
        }
        busy_poll.note_call(started, Instant::now(), head.terms.is_some());
    }
}

async fn receive_payload(
    channel: &mut Channel,
    head: &CallHead<'_>,
    start: Bytes,
    max_body: usize,
) -> Result<Bytes, Break> {
    if head.length > max_body as u64 {
        let message =
            format!("The sidecar of \"{}\" takes at most {max_body} bytes (--max-body). Send less.", head.agent);
        return Err(ErrorCode::TooLarge.because(message).into());
    }
    let was_held_up = head.sent_at.elapsed().is_ok_and(|age| age >= head.timeout.min(SUSPICIOUS_AGE));
    if start.len() as u64 == head.length && !was_held_up {
        return Ok(start);
    }
    let room = channel.attend(pin!(PAYLOADS.room_for(head.length as usize))).await??;
    let mut payload = Vec::with_capacity(head.length as usize);
    payload.extend_from_slice(&start);
    loop {
        match channel.receive_chunk().await {
            Ok(Some(chunk)) => payload.extend_from_slice(&chunk),
            Ok(None) => return Ok(room.holding(payload)),
            Err(Break::Garbled) => {
                return Err(ErrorCode::AgentUnreachable.because("part of the call was lost on the way").into());
            }
            Err(other) => return Err(other),
        }
    }
}

async fn send_answer(channel: &mut Channel, Answer { head, body }: Answer, figures: Figures) -> Result<(), Break> {
    let frame = Frame::Answer(head, body.length(), figures);
    match body {
        Body::Whole(mut bytes) => {
            channel.send(frame, &mut bytes)?;
            if bytes.is_empty() {
                return Ok(());
            }
            channel.send_chunks(bytes).await?;
        }
        Body::Streamed(mut chunks) => {
            channel.send(frame, &mut Bytes::new())?;
            while let Some(chunk) = channel.attend(chunks.next()).await? {
                channel.send_chunks(chunk?).await?;
            }
        }
    }
    channel.send_end()
}
