//! Lines between sidecars: any number of two-way conversations over one subscription each.
//!
//! Every message goes to its receiver's one fixed subject, which keeps the server's subject cache warm.
//! The reply subject serves only to learn that nobody listens.

use std::{collections::HashMap, fmt, sync::Arc};

use async_nats::{Subject, Subscriber};
use bytes::{Buf, BufMut, Bytes};
use futures_util::StreamExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::{Bus, BusError};

/// The first byte of every message. A sidecar ignores versions that it does not speak.
const VERSION: u8 = 1;

/// Version, whether it opens a line, the line's number, and the sender.
const HEADER_SIZE: usize = 1 + 1 + 8 + 8;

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

pub enum Incoming {
    Message(Bytes),
    /// An empty message: the peer is alive.
    Pulse,
    /// Nobody listened to a message that was sent with a receipt.
    Bounced,
}

pub struct Switchboard {
    bus: Bus,
    id: SidecarId,
    bounce_prefix: String,
    lines: Mutex<HashMap<u64, mpsc::Sender<Incoming>>>,
}

impl Switchboard {
    pub fn new(bus: Bus) -> Arc<Self> {
        let id = SidecarId(rand::random());
        let bounce_prefix = bus.subject(format_args!("bounce.{id}."));
        Arc::new(Self { bus, id, bounce_prefix, lines: Mutex::default() })
    }

    pub fn id(&self) -> SidecarId {
        self.id
    }

    /// Starts receiving. `answer` gets each line that a peer opens, with its first message.
    pub async fn listen(self: &Arc<Self>, answer: impl Fn(Line, Bytes) + Send + 'static) -> Result<(), BusError> {
        let mut messages = self.subscribe(self.address_of(self.id).into_string()).await?;
        let mut bounces = self.subscribe(format!("{}*", self.bounce_prefix)).await?;
        let board = self.clone();
        tokio::spawn(async move {
            while let Some(message) = messages.next().await {
                if let Some((line, first)) = board.sort(message.payload) {
                    answer(line, first);
                }
            }
        });
        let board = self.clone();
        tokio::spawn(async move {
            while let Some(bounce) = bounces.next().await {
                if let Ok(number) = bounce.subject[board.bounce_prefix.len()..].parse() {
                    board.pass_on(number, Incoming::Bounced);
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
        let (sender, inbox) = mpsc::channel(LINE_CAPACITY);
        self.lines.lock().insert(number, sender);
        Line { board: self.clone(), number, peer: self.address_of(peer), opened, inbox }
    }

    fn address_of(&self, sidecar: SidecarId) -> Subject {
        self.bus.subject(format_args!("sidecar.{sidecar}")).into()
    }

    async fn subscribe(&self, subject: String) -> Result<Subscriber, BusError> {
        self.bus.0.client.subscribe(subject).await.map_err(|error| BusError::Refused(error.to_string()))
    }

    /// Hands a message to its line, or returns the line that it opens.
    fn sort(self: &Arc<Self>, mut message: Bytes) -> Option<(Line, Bytes)> {
        if message.len() < HEADER_SIZE || message.get_u8() != VERSION {
            tracing::warn!("ignored a message in an unknown format: do all sidecars run the same version?");
            return None;
        }
        let (opens, number, peer) = (message.get_u8() == 1, message.get_u64(), SidecarId(message.get_u64()));
        if opens {
            return Some((self.line(number, peer, true), message));
        }
        self.pass_on(number, if message.is_empty() { Incoming::Pulse } else { Incoming::Message(message) });
        None
    }

    fn pass_on(&self, number: u64, incoming: Incoming) {
        // Pulses must not fill a line that its owner is slow to read.
        if let Some(line) = self.lines.lock().get(&number)
            && (matches!(incoming, Incoming::Message(_)) || line.capacity() == LINE_CAPACITY)
        {
            let _ = line.try_send(incoming);
        }
    }
}

/// One end of a conversation. Messages that arrive after it is dropped go nowhere.
pub struct Line {
    board: Arc<Switchboard>,
    number: u64,
    peer: Subject,
    opened: bool,
    inbox: mpsc::Receiver<Incoming>,
}

impl Line {
    /// The most that one message can hold, its draft included.
    pub fn capacity(&self) -> usize {
        self.board.bus.0.client.max_payload()
    }

    /// The start of a message, with room for `size` more bytes.
    pub fn draft(&self, size: usize) -> Vec<u8> {
        let mut message = Vec::with_capacity(HEADER_SIZE + size);
        message.put_slice(&[VERSION, u8::from(!self.opened)]);
        message.put_u64(self.number);
        message.put_u64(self.board.id.0);
        message
    }

    /// Sends a draft. With `receipt`, [`Incoming::Bounced`] follows if the peer is not connected.
    pub async fn send(&mut self, message: Vec<u8>, receipt: bool) -> Result<(), BusError> {
        let Switchboard { bus, bounce_prefix, .. } = &*self.board;
        // A message queued now would open the line after a reconnect, when its sender may have given up.
        if !self.opened && !bus.is_connected() {
            return Err(BusError::Disconnected);
        }
        let (client, peer) = (&bus.0.client, self.peer.clone());
        let sent = match receipt {
            true => client.publish_with_reply(peer, format!("{bounce_prefix}{}", self.number), message.into()).await,
            false => client.publish(peer, message.into()).await,
        };
        self.opened = true;
        sent.map_err(|error| BusError::Refused(error.to_string()))
    }

    /// Sends a last draft from where nothing can be awaited.
    pub fn send_in_background(&self, message: Vec<u8>) {
        let (client, peer) = (self.board.bus.0.client.clone(), self.peer.clone());
        if let (true, Ok(runtime)) = (self.opened, tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move { client.publish(peer, message.into()).await });
        }
    }

    pub async fn receive(&mut self) -> Incoming {
        match self.inbox.recv().await {
            Some(incoming) => incoming,
            // Only a second line with the same random number could take the sender away.
            None => std::future::pending().await,
        }
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.board.lines.lock().remove(&self.number);
    }
}
