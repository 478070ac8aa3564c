//! Pulling an agent's pointers for one local instance, only while it has free slots, and running their tasks.

use std::{pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use reach_schemas::{Error, ErrorCode, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Dispatcher;
use crate::{
    bus::{BusError, Puller, Retries, Ticket, log_retry},
    call::{PAYLOADS, Payload},
    delivery::{Passage, Run, connect, run_timeout, screen},
    hosting::Resident,
    registry::Presence,
    retry,
    routing::{Ask, Choice},
    tasks::{Duty, Outcome, Pointer, Record, State, Task},
};

/// The most pointers that one instance handles at once, whatever its `max_concurrency`.
const MOST_IN_HAND: usize = 1024;

const MAX_RETRY_DELAY: Duration = Duration::from_secs(10);

/// What to do with a pointer once it has been handled.
enum Then {
    Discard,
    ComeBack(Duration),
    /// The record has changed; look at it again.
    Again,
}

impl Dispatcher {
    /// Runs while the instance is live and its agent has pointers.
    pub(super) async fn work(self: Arc<Self>, resident: Arc<Resident>) {
        let mut retries = Retries::to("pull tasks");
        while self.is_needed(&resident) {
            self.router.bus.until_connected().await;
            let pulling = async { self.pull(&resident, self.router.tasks.puller(&resident.agent).await?).await };
            if let Err(error) = pulling.await {
                retries.pause(&error).await;
            }
        }
        self.workers.lock().remove(&resident.id);
    }

    fn is_needed(&self, resident: &Resident) -> bool {
        resident.presence() == Presence::Live && self.has_work(&resident.agent)
    }

    async fn pull(self: &Arc<Self>, resident: &Arc<Resident>, mut puller: Puller) -> Result<(), BusError> {
        // One for each pointer that has arrived and is still on its way to a slot.
        let arriving = Arc::new(Semaphore::new(MOST_IN_HAND));
        while puller.is_waiting() || self.is_needed(resident) {
            let mut wanted = 1;
            if !puller.is_waiting() {
                self.router.tasks.may_start_runs().await?;
                // Slots are not held during a pull, which would keep them from sync calls while the queue is empty.
                drop(arriving.acquire_many(MOST_IN_HAND as u32).await);
                let slots = resident.setup().slots.clone();
                drop(slots.take_patiently().await);
                wanted = (slots.limit - slots.in_use()).clamp(1, MOST_IN_HAND);
            }
            if let Some(ticket) = puller.next(wanted).await? {
                let arrival = arriving.clone().try_acquire_owned().ok();
                tokio::spawn(self.clone().handle(resident.clone(), ticket, arrival));
            }
        }
        Ok(())
    }

    async fn handle(
        self: Arc<Self>,
        resident: Arc<Resident>,
        ticket: Ticket,
        mut arrival: Option<OwnedSemaphorePermit>,
    ) {
        let Some(pointer) = Pointer::decode(&ticket.value) else {
            drop(arrival);
            return ticket.hand_back(Duration::from_secs(60)).await;
        };
        if ticket.deliveries > 1 {
            self.router.metrics.count_redelivery();
        }
        let mut trust_copy = ticket.deliveries == 1;
        let mut busy = None;
        let handling = async {
            loop {
                let then =
                    match self.router.tasks.duty(&pointer, ticket.revision, std::mem::take(&mut trust_copy)).await? {
                        Duty::Discard(listed) => {
                            arrival = None;
                            listed.stored().await.map(|()| Then::Discard)?
                        }
                        Duty::Watch(record) => {
                            arrival = None;
                            Box::pin(self.router.tasks.outlast(record, false)).await;
                            Then::Again
                        }
                        Duty::Check(record) => {
                            arrival = None;
                            if Box::pin(self.router.tasks.outlast(record, true)).await {
                                Then::Discard
                            } else {
                                Then::Again
                            }
                        }
                        Duty::Offer(record) => {
                            busy = Some(self.router.delivery.busy());
                            self.offer(&resident, record, &ticket, &mut arrival).await?
                        }
                    };
                if !matches!(then, Then::Again) {
                    return Ok::<_, Error>(then);
                }
                busy = None;
            }
        };
        let then = ticket.keep_during(pin!(handling)).await;
        match then {
            Ok(Then::Discard) => ticket.acknowledge().await,
            Ok(Then::ComeBack(delay)) => ticket.hand_back(delay).await,
            failed => {
                if let Err(error) = failed {
                    log_retry("handle a task", &error);
                }
                let delay = retry::delay(ticket.deliveries + 4, MAX_RETRY_DELAY);
                ticket.hand_back(delay).await;
            }
        }
    }

    /// Runs a queued task at this instance, if it can.
    async fn offer(
        &self,
        resident: &Resident,
        record: Record,
        ticket: &Ticket,
        arrival: &mut Option<OwnedSemaphorePermit>,
    ) -> Result<Then> {
        let (tasks, setup, task) = (&self.router.tasks, resident.setup(), &record.value);
        let later = || retry::delay(ticket.deliveries + 2, MAX_RETRY_DELAY);
        if let State::Queued { not_before, expires } = task.state
            && let early = not_before.min(expires).since(self.router.bus.now())
            && early > Duration::from_millis(20)
        {
            return Ok(Then::ComeBack(early));
        }
        if task.result_for.is_none() && self.router.trees.is_cancelled(&task.envelope.context) {
            return Ok(Box::pin(tasks.change(record, |task, now| task.settled(Outcome::Cancelled, now)))
                .await
                .map(|_| Then::Again)?);
        }
        let slot = setup.slots.take_patiently().await;
        if self.is_reserved_for_others(resident, task) {
            return Box::pin(self.move_to_protected(resident, record)).await;
        }
        *arrival = None;
        let Some(slot) = slot.filter(|_| resident.presence() == Presence::Live && !self.hosting.is_ousted(resident))
        else {
            return Ok(Then::ComeBack(Duration::from_millis(100)));
        };
        let payload = match self.payload_of(task).await {
            Err(lost) if lost.code == ErrorCode::ResultLost => return Box::pin(self.refuse(record, lost)).await,
            payload => Payload::new(payload?).await,
        };
        // The rules may have changed since the submission. A result is exempt: its receiver asked for it.
        let admitted = async {
            if task.result_for.is_some() {
                return Ok(None);
            }
            let capability = screen(&setup.manifest, task.capability.as_ref(), &task.envelope, &payload)?;
            Passage { resident, setup: &setup, capability }.admit(&task.envelope, &payload).await.map(|()| capability)
        }
        .await;
        let capability = match admitted {
            Err(down) if down.code == ErrorCode::AgentUnreachable => return Ok(Then::ComeBack(later())),
            Ok(capability) => capability,
            Err(limited) if limited.code == ErrorCode::RateLimited => {
                return Ok(Then::ComeBack(
                    later().max(limited.facts.retry_after.map_or(Duration::ZERO, |wait| wait.0)),
                ));
            }
            Err(refusal) => return Box::pin(self.find_another(resident, record, &payload, refusal)).await,
        };
        let Ok(connection) = connect(resident, &setup, capability).await else { return Ok(Then::ComeBack(later())) };
        let timeout = run_timeout(&task.terms, &setup, capability);
        if task.is_overdue(self.router.bus.now()) {
            return Ok(Then::Again);
        }
        if matches!(task.state, State::Queued { not_before, expires } if not_before >= expires) {
            // It expires in a moment, and before it is due.
            return Ok(Then::ComeBack(Duration::from_millis(20)));
        }
        let Some(claim) = tasks.claim(record, ticket.revision).await? else {
            connection.release();
            return Ok(Then::Again);
        };
        let manifest = setup.manifest.clone();
        let run = Run { instance: resident.id, manifest, payload: payload.bytes, connection, slot, timeout };
        let (ended, _) = self.router.delivery.run(claim, run, || ()).await;
        match ended.listed {
            Some(listed) => Ok(listed.stored().await.map(|()| Then::Discard)?),
            None => Ok(Then::Again),
        }
    }

    /// A protected agent may have come to offer the capability since the task was queued.
    fn is_reserved_for_others(&self, resident: &Resident, task: &Task) -> bool {
        let registry = &self.router.registry;
        let wanted = task.capability.as_ref().filter(|_| task.terms.may_move() && !resident.is_verified());
        wanted.is_some_and(|capability| registry.is_reserved(&registry.directory(), capability))
    }

    async fn move_to_protected(&self, resident: &Resident, record: Record) -> Result<Then> {
        // The payload matters only to checks that the new provider's sidecar makes again.
        let payload = Payload::new(Bytes::new()).await;
        match self.router.choose(&Ask { even_expired: true, ..Ask::for_task(&record.value, &payload) }) {
            Choice::Try(other) | Choice::Wait(other) if *other.instance.agent() != resident.agent => {
                self.router.tasks.change(record, |task, _| task.moved(&resident.agent, other.instance.agent())).await?;
                Ok(Then::Again)
            }
            Choice::Try(_) | Choice::Wait(_) => Ok(Then::ComeBack(retry::delay(4, Duration::from_secs(1)))),
            Choice::Refuse(refusal) => self.refuse(record, refusal).await,
        }
    }

    pub(super) async fn payload_of(&self, task: &Task) -> Result<Bytes> {
        match &task.payload {
            Some(content) => self.router.tasks.read(task.id(), content, &PAYLOADS).await,
            None => Err(ErrorCode::ResultLost
                .because("There was no room to keep the payload. Send the call again with a new request_id.")),
        }
    }

    /// This instance refuses the task. Leaves it to a sibling, moves it to another provider, or fails it.
    async fn find_another(
        &self,
        resident: &Resident,
        record: Record,
        payload: &Payload,
        refusal: Error,
    ) -> Result<Then> {
        let task = &record.value;
        match self.router.choose(&Ask { tried: &[resident.id], ..Ask::for_task(task, payload) }) {
            Choice::Try(other) if refusal.code != ErrorCode::PayloadInvalid => {
                if *other.instance.agent() == task.agent {
                    return Ok(Then::ComeBack(retry::delay(4, Duration::from_secs(1))));
                }
                self.router.tasks.change(record, |task, _| task.moved(&resident.agent, other.instance.agent())).await?;
                Ok(Then::Again)
            }
            _ => self.refuse(record, refusal).await,
        }
    }

    async fn refuse(&self, record: Record, refusal: Error) -> Result<Then> {
        self.router.tasks.change(record, |task, now| task.refused(refusal.clone(), now)).await?;
        Ok(Then::Again)
    }
}
