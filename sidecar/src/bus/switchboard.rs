//! Lines between sidecars: any number of two-way conversations over one subscription each.
//!
//! Messages for one peer that are ready together travel in one broker message. It goes to the peer's one fixed
//! subject, which keeps the server's subject cache warm; the reply subject serves only to learn that nobody listens.

use std::{
    collections::VecDeque,
    fmt,
    future::poll_fn,
    sync::Arc,
    task::{Poll, Waker},
};

use async_nats::Subscriber;
use bytes::{Buf, BufMut, Bytes};
use foldhash::HashMap;
use futures_util::StreamExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::{Bus, BusError};
use crate::work::spawn_loop;

/// The first byte of every batch. A sidecar ignores versions that it does not speak.
const VERSION: u8 = 1;

/// The version and the sender.
const BATCH_HEADER: usize = 1 + 8;

/// The tag, the line's number, and the length.
const MESSAGE_HEADER: usize = 1 + 8 + 4;

/// The tag of a line's first message. Later ones have 0, and a pulse has its sender's [`Progress`].
const OPENS: u8 = 1;

/// Past this, sharing a broker message saves nothing more.
const FULL_BATCH: usize = 16 * 1024;

/// Messages that a line may hold unread. More are dropped, which the line's user must detect.
const LINE_CAPACITY: usize = 64;

/// One run of one sidecar process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SidecarId(u64);

impl fmt::Display for SidecarId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}", self.0)
    }
}

/// How many messages of an answer have been sent, in one byte. Only a few are ever under way, so it may wrap.
#[derive(Clone, Copy, PartialEq)]
pub struct Progress(u8);

impl Progress {
    pub const NONE: Self = Self(0);

    pub fn after(messages: u32) -> Self {
        if messages == 0 { Self::NONE } else { Self((messages % 254) as u8 + 2) }
    }
}

pub enum Incoming {
    Message(Bytes),
    /// An empty message: the peer is alive.
    Pulse(Progress),
    /// Nobody listened to a message that was sent with a receipt.
    Bounced,
}

pub struct Switchboard {
    bus: Bus,
    id: SidecarId,
    bounce_prefix: String,
    state: Mutex<State>,
    has_mail: Notify,
}

#[derive(Default)]
struct State {
    lines: HashMap<u64, Mailbox>,
    /// For each peer, in order. The lines' own flow control bounds it.
    outbox: HashMap<SidecarId, Vec<Batch>>,
    batches_made: u64,
}

#[derive(Default)]
struct Mailbox {
    unread: VecDeque<Incoming>,
    reader: Option<Waker>,
    /// The batch whose bouncing this line wants to hear of.
    receipt: Option<u64>,
}

struct Batch {
    number: u64,
    bytes: Vec<u8>,
    wants_receipt: bool,
}

fn put_message(batch: &mut Vec<u8>, tag: u8, line: u64, parts: [&[u8]; 2]) {
    batch.put_u8(tag);
    batch.put_u64(line);
    batch.put_u32((parts[0].len() + parts[1].len()) as u32);
    parts.iter().for_each(|part| batch.put_slice(part));
}

fn take_message(batch: &mut Bytes) -> Option<(u8, u64, Bytes)> {
    let (tag, line) = (batch.try_get_u8().ok()?, batch.try_get_u64().ok()?);
    let length = batch.try_get_u32().ok().filter(|length| *length as usize <= batch.len())?;
    Some((tag, line, batch.split_to(length as usize)))
}

impl Mailbox {
    fn put(&mut self, incoming: Incoming) {
        // Pulses must not fill a line that its owner is slow to read.
        let room = if matches!(incoming, Incoming::Message(_)) { LINE_CAPACITY } else { 1 };
        if self.unread.len() < room {
            self.unread.push_back(incoming);
            self.reader.take().into_iter().for_each(Waker::wake);
        }
    }
}

impl Switchboard {
    pub fn new(bus: Bus) -> Arc<Self> {
        let id = SidecarId(rand::random());
        let bounce_prefix = bus.subject(format_args!("bounce.{id}."));
        Arc::new(Self { bus, id, bounce_prefix, state: Mutex::default(), has_mail: Notify::new() })
    }

    pub fn id(&self) -> SidecarId {
        self.id
    }

    /// Starts sending and receiving. `answer` gets each line that a peer opens, with its first message.
    /// A pulse on a line that is closed here is answered with `farewell`, since the peer has missed its end.
    pub async fn listen(
        self: &Arc<Self>,
        farewell: Bytes,
        answer: impl Fn(Line, Bytes) + Send + 'static,
    ) -> Result<(), BusError> {
        let mut batches = self.bus.subscribe(self.address_of(self.id)).await?;
        let bounces = self.bus.subscribe(format!("{}*", self.bounce_prefix)).await?;
        spawn_loop("the reader of bounces", self.clone().report_bounces(bounces));
        spawn_loop("the sender of frames", self.clone().send_batches());
        let board = self.clone();
        spawn_loop("the reader of frames", async move {
            while let Some(batch) = batches.next().await {
                if board.sort(batch.payload, &farewell, &answer).is_none() {
                    tracing::warn!("ignored a message in an unknown format: do all sidecars run the same version?");
                }
            }
        });
        Ok(())
    }

    /// A new line to `peer`, which learns of it with the first message.
    pub fn dial(self: &Arc<Self>, peer: SidecarId) -> Line {
        self.line(rand::random(), peer, false)
    }

    fn line(self: &Arc<Self>, number: u64, peer: SidecarId, opened: bool) -> Line {
        self.state.lock().lines.insert(number, Mailbox::default());
        Line { board: self.clone(), number, peer, opened }
    }

    fn address_of(&self, sidecar: SidecarId) -> String {
        self.bus.subject(format_args!("sidecar.{sidecar}"))
    }

    /// Hands each message of a batch to its line.
    fn sort(self: &Arc<Self>, mut batch: Bytes, farewell: &[u8], answer: &impl Fn(Line, Bytes)) -> Option<()> {
        batch.try_get_u8().ok().filter(|version| *version == VERSION)?;
        let peer = SidecarId(batch.try_get_u64().ok()?);
        while !batch.is_empty() {
            let (tag, number, message) = take_message(&mut batch)?;
            if tag == OPENS {
                answer(self.line(number, peer, true), message);
                continue;
            }
            let incoming = if message.is_empty() { Incoming::Pulse(Progress(tag)) } else { Incoming::Message(message) };
            let mut state = self.state.lock();
            match (state.lines.get_mut(&number), incoming) {
                (Some(mailbox), incoming) => mailbox.put(incoming),
                (None, Incoming::Pulse(_)) => {
                    drop(state);
                    self.line(number, peer, true).send([farewell, &[]], false).ok()?;
                }
                (None, _) => {}
            }
        }
        Some(())
    }

    /// It is woken by a batch's first message, and so runs after every task that was ready with it.
    async fn send_batches(self: Arc<Self>) {
        let (client, mut outbox) = (&self.bus.0.client, HashMap::default());
        loop {
            self.has_mail.notified().await;
            std::mem::swap(&mut outbox, &mut self.state.lock().outbox);
            for (peer, batches) in outbox.drain() {
                for Batch { number, bytes, wants_receipt } in batches {
                    let (to, receipt) = (self.address_of(peer), || format!("{}{number}", self.bounce_prefix));
                    let sent = match wants_receipt {
                        true => client.publish_with_reply(to, receipt(), bytes.into()).await,
                        false => client.publish(to, bytes.into()).await,
                    };
                    if let Err(error) = sent {
                        tracing::warn!(%error, "cannot send to another sidecar");
                    }
                }
            }
        }
    }

    async fn report_bounces(self: Arc<Self>, mut bounces: Subscriber) {
        while let Some(bounce) = bounces.next().await {
            let Ok(batch) = bounce.subject[self.bounce_prefix.len()..].parse() else { continue };
            let mut state = self.state.lock();
            let senders = state.lines.values_mut().filter(|mailbox| mailbox.receipt == Some(batch));
            senders.for_each(|mailbox| mailbox.put(Incoming::Bounced));
        }
    }
}

/// One end of a conversation. Messages that arrive after it is dropped go nowhere.
pub struct Line {
    board: Arc<Switchboard>,
    number: u64,
    peer: SidecarId,
    opened: bool,
}

impl Line {
    /// The most bytes that one message can hold.
    pub fn capacity(&self) -> usize {
        self.board.bus.max_payload().saturating_sub(BATCH_HEADER + MESSAGE_HEADER)
    }

    pub fn is_open(&self) -> bool {
        self.opened
    }

    /// Sends `parts` as one message. With `receipt`, [`Incoming::Bounced`] follows if the peer is not connected.
    pub fn send(&mut self, parts: [&[u8]; 2], receipt: bool) -> Result<(), BusError> {
        self.send_tagged(if self.opened { 0 } else { OPENS }, parts, receipt)
    }

    /// A sign of life, with a receipt.
    pub fn pulse(&mut self, progress: Progress) -> Result<(), BusError> {
        self.send_tagged(progress.0, [&[], &[]], true)
    }

    fn send_tagged(&mut self, tag: u8, parts: [&[u8]; 2], receipt: bool) -> Result<(), BusError> {
        let Switchboard { bus, id, state, has_mail, .. } = &*self.board;
        // A message queued now would open the line after a reconnect, when its sender may have given up.
        if !self.opened && !bus.is_connected() {
            return Err(BusError::Disconnected);
        }
        let (length, full) = (parts[0].len() + parts[1].len(), FULL_BATCH.min(bus.max_payload()));
        let State { lines, outbox, batches_made } = &mut *state.lock();
        let batches = outbox.entry(self.peer).or_default();
        let mut batch =
            batches.pop_if(|batch| batch.bytes.len() + MESSAGE_HEADER + length <= full).unwrap_or_else(|| {
                let mut bytes = Vec::with_capacity(full.max(BATCH_HEADER + MESSAGE_HEADER + length));
                bytes.put_u8(VERSION);
                bytes.put_u64(id.0);
                *batches_made += 1;
                has_mail.notify_one();
                Batch { number: *batches_made, bytes, wants_receipt: false }
            });
        put_message(&mut batch.bytes, tag, self.number, parts);
        self.opened = true;
        if receipt && let Some(mailbox) = lines.get_mut(&self.number) {
            (batch.wants_receipt, mailbox.receipt) = (true, Some(batch.number));
        }
        batches.push(batch);
        Ok(())
    }

    pub fn receive(&mut self) -> impl Future<Output = Incoming> {
        poll_fn(|context| {
            let mut state = self.board.state.lock();
            let mailbox = state.lines.entry(self.number).or_default();
            mailbox.unread.pop_front().map(Poll::Ready).unwrap_or_else(|| {
                mailbox.reader = Some(context.waker().clone());
                Poll::Pending
            })
        })
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.board.state.lock().lines.remove(&self.number);
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index};

    use super::*;

    proptest! {
        #[test]
        fn a_batch_yields_its_messages_and_a_cut_one_only_whole_ones(sent: Vec<(u8, u64, Vec<u8>)>, cut: Index) {
            let mut batch = Vec::new();
            sent.iter().for_each(|(tag, line, body)| put_message(&mut batch, *tag, *line, [&[], body]));
            let read = |mut batch: Bytes| {
                Vec::from_iter(std::iter::from_fn(|| take_message(&mut batch)).map(|(tag, line, body)| (tag, line, body.to_vec())))
            };
            let batch = Bytes::from(batch);
            prop_assert!(sent.starts_with(&read(batch.slice(..cut.index(batch.len() + 1)))));
            prop_assert_eq!(read(batch), sent);
        }
    }
}
