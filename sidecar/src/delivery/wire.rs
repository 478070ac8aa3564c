//! What two sidecars say to each other during one call.
//!
//! A small call is one `Call` frame and one `Answer` frame, each followed by its body. What does not fit
//! follows in numbered chunks, no faster than the reader asks for them.
//!
//! Any frame may be lost, and each loss shows within seconds:
//! - A reader that waits for a chunk repeats its `Want` with each pulse.
//! - A pulse says how much of the answer has been sent, and one for a call that its caller has left gets a `Cancel`.
//! - A request that stalls is refused, and when a call or its last frame is lost, the caller hears nothing at all.

use std::{
    borrow::Cow,
    pin::Pin,
    time::{Duration, SystemTime},
};

use bytes::{Buf, Bytes};
use reach_schemas::{AgentId, CapabilityName, Error};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, Sleep, sleep_until};

use crate::{
    bus::{BusError, Incoming, Line, Progress},
    call::{AnswerHead, Envelope},
    ranking::Figures,
    registry::InstanceId,
    stored::to_json,
    tasks::Terms,
};

/// A call that is not answered by then is confirmed as accepted.
const FIRST_PULSE: Duration = Duration::from_millis(250);
const PULSE_INTERVAL: Duration = Duration::from_millis(1500);

/// A sidecar that says nothing for this long is dead or frozen.
const LONGEST_SILENCE: Duration = Duration::from_millis(5500);

/// After a broker restart, a living caller may miss a pulse or two before it is subscribed again.
const BOUNCES_UNTIL_GONE: u8 = 3;

/// The agent's sidecar knows more about a timeout, so its verdict gets this long to arrive.
const VERDICT_TIME: Duration = Duration::from_millis(100);

/// Small enough that other calls on the connection never wait long behind a chunk.
const LARGEST_CHUNK: usize = 128 * 1024;

/// Chunks under way at once.
const WINDOW: u32 = 16;

#[derive(Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "the large one is the common one")]
pub enum Frame<'a> {
    Call(CallHead<'a>),
    /// With the body's length, if known, and how the instance has been doing.
    Answer(AnswerHead, Option<u64>, Figures),
    Chunk(u32),
    /// With the number of chunks.
    End(u32),
    /// Chunks below this number may be sent.
    Want(u32),
    /// Followed by the error as JSON.
    Failed,
    Cancel,
    /// The call has a record, made by an earlier call if true.
    Follow(bool),
    /// Asks for a sign of life, and is one.
    Knock,
}

#[derive(Serialize, Deserialize)]
pub struct CallHead<'a> {
    pub agent: AgentId,
    pub instance: InstanceId,
    pub capability: Option<CapabilityName>,
    pub envelope: Cow<'a, Envelope>,
    pub terms: Option<Cow<'a, Terms>>,
    pub only_if_free: bool,
    pub length: u64,
    pub timeout: Duration,
    /// Only a hint that the call may have been held up: hosts' clocks need not agree.
    pub sent_at: SystemTime,
}

/// Why a conversation ended early.
pub enum Break {
    /// The peer is not connected to the broker.
    Gone,
    Silent,
    Late,
    Cancelled,
    /// A message was lost or cannot be read.
    Garbled,
    Broker(BusError),
    Failed(Error),
}

impl From<Error> for Break {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

#[derive(PartialEq)]
enum Role {
    Calling,
    Serving { bounces: u8 },
}

pub struct Channel {
    line: Line,
    role: Role,
    deadline: Instant,
    /// The caller's patience, or the server's next pulse; never later than the deadline.
    timer: Pin<Box<Sleep>>,
    sent: u32,
    may_send: u32,
    received: u32,
    asked_for: u32,
    /// Whether the `Answer` frame has passed.
    is_answered: bool,
    /// Since when this end waits for a chunk.
    awaits_chunk: Option<Instant>,
    /// The peer has spoken, so it got the call.
    pub heard: bool,
    /// The peer has nothing more to do. Otherwise dropping a caller's channel cancels the call.
    pub finished: bool,
}

pub fn decode(mut message: Bytes) -> Result<(Frame<'static>, Bytes), Break> {
    let (frame, body) = postcard::take_from_bytes(&message).map_err(|_| Break::Garbled)?;
    message.advance(message.len() - body.len());
    Ok((frame, message))
}

/// What a caller says when it has left a call.
pub fn cancel_frame() -> Bytes {
    postcard::to_stdvec(&Frame::Cancel).unwrap_or_default().into()
}

impl Channel {
    /// An answer may start without being asked for; the rest of a request may not.
    pub fn calling(line: Line, deadline: Instant) -> Self {
        Self::new(line, Role::Calling, deadline, LONGEST_SILENCE, (0, WINDOW))
    }

    pub fn serving(line: Line, deadline: Instant) -> Self {
        Self::new(line, Role::Serving { bounces: 0 }, deadline, FIRST_PULSE, (WINDOW, 0))
    }

    fn new(line: Line, role: Role, deadline: Instant, first_tick: Duration, (may_send, asked_for): (u32, u32)) -> Self {
        let deadline = deadline + VERDICT_TIME;
        let timer = Box::pin(sleep_until(deadline.min(Instant::now() + first_tick)));
        Self {
            line,
            role,
            deadline,
            timer,
            sent: 0,
            may_send,
            received: 0,
            asked_for,
            is_answered: false,
            awaits_chunk: None,
            heard: false,
            finished: false,
        }
    }

    /// Sends `frame` with as much of `body` as fits, and leaves the rest in `body`.
    pub fn send(&mut self, frame: Frame<'_>, body: &mut Bytes) -> Result<(), Break> {
        let head = postcard::to_extend(&frame, Vec::with_capacity(256)).map_err(|_| Break::Garbled)?;
        let size = body.len().min(LARGEST_CHUNK).min(self.line.capacity().saturating_sub(head.len()));
        self.line
            .send([&head, &body[..size]], matches!(frame, Frame::Call(_) | Frame::Knock))
            .map_err(Break::Broker)?;
        body.advance(size);
        self.is_answered |= matches!(frame, Frame::Answer(..));
        Ok(())
    }

    /// Sends bytes in chunks, waiting whenever the reader is behind.
    pub async fn send_chunks(&mut self, mut bytes: Bytes) -> Result<(), Break> {
        while !bytes.is_empty() {
            while self.sent >= self.may_send {
                self.receive().await?;
            }
            self.send(Frame::Chunk(self.sent), &mut bytes)?;
            self.sent += 1;
        }
        Ok(())
    }

    pub fn send_end(&mut self) -> Result<(), Break> {
        self.send(Frame::End(self.sent), &mut Bytes::new())
    }

    pub fn send_failure(&mut self, error: &Error) -> Result<(), Break> {
        self.send(Frame::Failed, &mut to_json(error).into())
    }

    /// The next chunk, or `None` after the last.
    pub async fn receive_chunk(&mut self) -> Result<Option<Bytes>, Break> {
        if self.received + WINDOW / 2 >= self.asked_for {
            self.asked_for = self.received + WINDOW;
            self.send(Frame::Want(self.asked_for), &mut Bytes::new())?;
        }
        self.awaits_chunk = Some(Instant::now());
        let received = self.receive().await;
        self.awaits_chunk = None;
        match received? {
            (Frame::Chunk(number), chunk) if number == self.received => {
                self.received += 1;
                Ok(Some(chunk))
            }
            (Frame::End(count), _) if count == self.received => Ok(None),
            _ => Err(Break::Garbled),
        }
    }

    /// Does `work` while keeping the conversation alive, and gives it up if the conversation breaks.
    pub async fn attend<T>(&mut self, mut work: impl Future<Output = T> + Unpin) -> Result<T, Break> {
        loop {
            tokio::select! {
                biased;
                heard = self.receive() => drop(heard?),
                done = &mut work => return Ok(done),
            }
        }
    }

    pub async fn receive(&mut self) -> Result<(Frame<'static>, Bytes), Break> {
        loop {
            let incoming = tokio::select! {
                biased;
                incoming = self.line.receive() => Some(incoming),
                () = &mut self.timer => None,
            };
            match (incoming, &mut self.role) {
                (None, _) => self.tick()?,
                (Some(Incoming::Bounced), Role::Serving { bounces }) if *bounces + 1 < BOUNCES_UNTIL_GONE => {
                    *bounces += 1
                }
                (Some(Incoming::Bounced), _) => return Err(Break::Gone),
                (Some(Incoming::Pulse(progress)), _) => self.note_pulse(progress)?,
                (Some(Incoming::Message(message)), _) => {
                    self.note_life();
                    return self.interpret(message);
                }
            }
        }
    }

    fn interpret(&mut self, message: Bytes) -> Result<(Frame<'static>, Bytes), Break> {
        let (frame, body) = decode(message)?;
        match frame {
            Frame::Want(limit) => self.may_send = limit,
            Frame::Answer(..) => self.is_answered = true,
            Frame::Cancel => return Err(Break::Cancelled),
            Frame::Failed => {
                self.finished = true;
                return Err(serde_json::from_slice(&body).map_or(Break::Garbled, Break::Failed));
            }
            _ => {}
        }
        Ok((frame, body))
    }

    fn progress(&self, chunks: u32) -> Progress {
        Progress::after(if self.is_answered { 1 + chunks } else { 0 })
    }

    /// A pulse is read only after all that came before it, so a difference means that something was lost.
    fn note_pulse(&mut self, progress: Progress) -> Result<(), Break> {
        self.note_life();
        if progress != Progress::NONE && progress != self.progress(self.received) {
            return Err(Break::Garbled);
        }
        self.repeat_want()
    }

    fn repeat_want(&mut self) -> Result<(), Break> {
        if self.awaits_chunk.is_some() { self.send(Frame::Want(self.asked_for), &mut Bytes::new()) } else { Ok(()) }
    }

    fn note_life(&mut self) {
        self.heard = true;
        if self.role == Role::Calling {
            self.set_timer(LONGEST_SILENCE);
        }
    }

    fn tick(&mut self) -> Result<(), Break> {
        if self.timer.deadline() >= self.deadline {
            return Err(Break::Late);
        }
        if self.role == Role::Calling {
            return Err(Break::Silent);
        }
        // A caller has its whole payload at hand, so it has no reason to pause.
        if self.awaits_chunk.is_some_and(|since| since.elapsed() > LONGEST_SILENCE) {
            return Err(Break::Garbled);
        }
        self.set_timer(PULSE_INTERVAL);
        self.repeat_want()?;
        self.line.pulse(self.progress(self.sent)).map_err(Break::Broker)
    }

    fn set_timer(&mut self, after: Duration) {
        self.timer.as_mut().reset(self.deadline.min(Instant::now() + after));
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if self.role == Role::Calling && self.line.is_open() && !self.finished {
            let _ = self.send(Frame::Cancel, &mut Bytes::new());
        }
    }
}
