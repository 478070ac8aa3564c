//! The caller's side of a call: choose an instance, and try again only while that cannot run the call twice.

mod choose;
mod journey;
mod recorded;
mod remote;
mod waits;

use std::{sync::Arc, time::Duration};

pub use choose::{Ask, Candidate, Choice};
use journey::Journey;
use reach_schemas::{AgentId, Delivered, Error, ErrorCode, ErrorType, Result, TraceId};
use tokio::time::{Instant, sleep, timeout_at};

use crate::{
    bus::{Bus, BusError, Switchboard},
    busy_poll::BusyPoll,
    call::{Answer, Call},
    delivery::{Delivery, Parcel, Response},
    ranking::{Figures, Ranking},
    registry::{Instance, Presence, Registry},
    retry::Backoff,
    tasks::{Tasks, Terms},
    telemetry::{CallLog, Metrics, spans},
    trees::{self, Trees},
};

const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Calls ride out a broker restart this long. Later in an outage they fail at once.
const BROKER_GRACE: Duration = Duration::from_secs(2);

/// An attempt with less time than this could only turn "unreachable" into "timed out".
const SHORTEST_ATTEMPT: Duration = Duration::from_millis(25);

/// A call's own steps know more about why it is late, so they get this long to say so.
const LAST_WORD_TIME: Duration = Duration::from_millis(200);

/// Ends a wait for the broker at a call's deadline.
pub async fn by_deadline<T>(deadline: Instant, waiting: impl Future<Output = Result<T>>) -> Result<T> {
    let late = "The call's timeout passed while it waited for the broker, which is slow or away. Try again.";
    timeout_at(deadline, waiting).await.unwrap_or_else(|_| Err(ErrorCode::DeadlineExceeded.because(late)))
}

pub struct Router {
    pub bus: Bus,
    pub switchboard: Arc<Switchboard>,
    pub registry: Arc<Registry>,
    pub delivery: Arc<Delivery>,
    pub tasks: Arc<Tasks>,
    pub ranking: Arc<Ranking>,
    pub trees: Arc<Trees>,
    pub metrics: Arc<Metrics>,
    pub log: Arc<CallLog>,
    pub busy_poll: Arc<BusyPoll>,
    pub waits: waits::Waits,
}

/// An answer, and where it came from.
pub struct Routed {
    pub agent: AgentId,
    pub answer: Answer,
    /// The trace of the earlier call with the same key, when the answer is that call's.
    pub replay_of: Option<TraceId>,
}

/// Why a round of attempts came to nothing.
struct Impasse {
    error: Error,
    /// How long after the first impasse another round is still worth it.
    patience: Duration,
}

impl Router {
    /// A sync call. With `terms` it is a recorded one.
    pub async fn call(self: &Arc<Self>, call: &Call, terms: Option<&Terms>) -> Result<Routed> {
        let mut journey = Journey::new(self, call, terms);
        match self.travel(call, terms, &mut journey).await {
            Ok(routed) => {
                journey.answered_by(&routed);
                Ok(Routed { answer: routed.answer.finally(move |failure| journey.end(failure)), ..routed })
            }
            Err(error) => Err(journey.fail(error)),
        }
    }

    async fn travel(&self, call: &Call, terms: Option<&Terms>, journey: &mut Journey) -> Result<Routed> {
        let mut waiting = None;
        loop {
            let Impasse { mut error, mut patience } = match (self.round(call, terms, journey).await, terms) {
                (Ok((agent, Response::Answer(answer))), _) => return Ok(Routed { agent, answer, replay_of: None }),
                (Ok((_, Response::Follow { is_repeat })), Some(terms)) => {
                    return Box::pin(self.follow(call, terms, is_repeat, journey)).await;
                }
                (Ok(_), None) => {
                    return Err(ErrorCode::ConnectionLost.because("The other sidecar's answer makes no sense."));
                }
                (Err(impasse), _) => impasse,
            };
            // A stored result is owed whatever has become of its agent since.
            if let Some(terms) = terms {
                journey.may_have_run |= error.delivered != Delivered::No;
                let loading = Box::pin(timeout_at(journey.deadline() + LAST_WORD_TIME, self.tasks.load(terms.id)));
                match loading.await.unwrap_or(Err(BusError::NoAnswer)) {
                    Ok(Some(record)) if !record.was_only_refused() => {
                        return Box::pin(self.follow(call, terms, !journey.may_have_run, journey)).await;
                    }
                    // Sending it again is safe now, since its record would stop a second run.
                    _ if journey.may_have_run => patience = patience.max(journey.timeout),
                    Err(outage) => (error, patience) = (outage.into(), BROKER_GRACE),
                    Ok(_) => {}
                }
            }
            let (link, now) = (self.bus.link(), Instant::now());
            let (since, backoff) = waiting.get_or_insert_with(|| (now, Backoff::up_to(LONGEST_PAUSE)));
            let until_timeout = journey.deadline().saturating_duration_since(now + SHORTEST_ATTEMPT * 2);
            let mut left = until_timeout.min(patience.saturating_sub(now - *since));
            if error.code == ErrorCode::BrokerUnavailable && !link.connected && !journey.may_have_run {
                left = left.min(BROKER_GRACE.saturating_sub(now - link.since));
            }
            if left.is_zero() {
                return Err(if journey.may_have_run { recorded::unsure(error, terms) } else { error });
            }
            sleep(left.min(backoff.next_delay())).await;
        }
    }

    /// Tries each instance that could take the call, once.
    async fn round(
        &self,
        call: &Call,
        terms: Option<&Terms>,
        journey: &mut Journey,
    ) -> Result<(AgentId, Response), Impasse> {
        if self.concerns_its_tree(call) && !journey.is_counted {
            if journey.deadline() <= Instant::now() && call.envelope.context.deadline.is_some() {
                let message = "The call that this one serves has run out of time. Stop working on it.";
                let mut error = ErrorCode::DeadlineExceeded.because(message);
                error.retryable = false;
                return Err(Impasse { error, patience: Duration::ZERO });
            }
            let outage_only = |error: Error| Impasse {
                patience: if error.code == ErrorCode::BrokerUnavailable { BROKER_GRACE } else { Duration::ZERO },
                error,
            };
            Box::pin(by_deadline(journey.deadline(), self.count_in_tree(call))).await.map_err(outage_only)?;
            journey.is_counted = true;
        }
        let (mut tried, mut full, mut setback) = (Vec::new(), Vec::new(), None::<Error>);
        loop {
            let ask = Ask { tried: &tried, full: &full, ..Ask::from(call) };
            let candidate = match self.choose_for_sure(&ask, journey.deadline()).await? {
                Choice::Try(candidate) if journey.has_time_for(&candidate) => candidate,
                Choice::Try(awaited) | Choice::Wait(awaited) => {
                    journey.address(&awaited);
                    let error = setback.or(journey.last_setback.clone());
                    let error = error.unwrap_or_else(|| ErrorCode::AgentUnreachable.because("it is restarting"));
                    let grace = awaited.instance.manifest().agent.restart_grace.0;
                    return Err(Impasse {
                        patience: if error.kind == ErrorType::Busy { Duration::ZERO } else { grace },
                        error,
                    });
                }
                Choice::Refuse(error) => return Err(Impasse { error, patience: Duration::ZERO }),
            };
            journey.wait = self.wait_for(call, &candidate).map_err(|error| {
                journey.address(&candidate);
                Impasse { error, patience: Duration::ZERO }
            })?;
            journey.begin_attempt(&candidate);
            match self.attempt(call, terms, &candidate, journey.deadline()).await {
                Ok((response, news)) => {
                    journey.news = news;
                    return Ok((candidate.instance.agent().clone(), response));
                }
                Err(error) if candidate.only_if_free && error.code == ErrorCode::Overloaded => {
                    journey.withdraw_attempt();
                    full.push(candidate.instance.id);
                }
                Err(error) => {
                    journey.end_attempt(&error);
                    if error.delivered != Delivered::No || !matches!(error.kind, ErrorType::Reachable | ErrorType::Busy)
                    {
                        return Err(Impasse { error, patience: Duration::ZERO });
                    }
                    tried.push(candidate.instance.id);
                    // A busy agent is there, which says more than that another is not.
                    setback = setback.filter(|earlier| earlier.kind == ErrorType::Busy).or(Some(error));
                }
            }
        }
    }

    /// Only for a nested call to an agent that has one slot in all.
    fn wait_for(&self, call: &Call, Candidate { instance, .. }: &Candidate) -> Result<Option<waits::Wait>> {
        let has_one_slot = || {
            let is_live = |other: &&Arc<Instance>| other.is_live(self.registry.now());
            instance.manifest().agent.max_concurrency.get() == 1
                && self.registry.directory().instances_of(instance.agent()).iter().filter(is_live).count() == 1
        };
        let context = &call.envelope.context;
        let caller = context.chain.last().filter(|_| context.is_nested() && has_one_slot());
        caller.map(|caller| self.waits.begin(caller, instance.agent())).transpose()
    }

    fn concerns_its_tree(&self, call: &Call) -> bool {
        call.envelope.context.is_nested() || self.trees.is_cancelled(&call.envelope.context)
    }

    async fn count_in_tree(&self, call: &Call) -> Result<()> {
        let context = &call.envelope.context;
        if self.trees.is_cancelled(context) { Err(trees::cancelled()) } else { self.trees.spend(context).await }
    }

    /// Before saying that nobody is there, makes sure that the registry is not a moment behind.
    async fn choose_for_sure(&self, ask: &Ask<'_>, deadline: Instant) -> Result<Choice, Impasse> {
        let first = self.choose(ask);
        if !matches!(&first, Choice::Refuse(error) if error.kind == ErrorType::Reachable) {
            return Ok(first);
        }
        let catching_up = by_deadline(deadline, async { Ok(self.registry.catch_up().await?) });
        Box::pin(catching_up).await.map_err(|error| Impasse { error, patience: BROKER_GRACE })?;
        match self.choose(ask) {
            Choice::Refuse(error) if self.registry.is_settling() => Err(Impasse { error, patience: Duration::MAX }),
            choice => Ok(choice),
        }
    }

    async fn attempt(
        &self,
        call: &Call,
        terms: Option<&Terms>,
        candidate: &Candidate,
        deadline: Instant,
    ) -> Result<(Response, Option<Figures>)> {
        let instance = &candidate.instance;
        let parcel = Parcel {
            agent: instance.agent(),
            instance: instance.id,
            capability: candidate.capability.as_ref(),
            envelope: &call.envelope,
            payload: &call.payload,
            terms,
            deadline,
            only_if_free: candidate.only_if_free,
        };
        if instance.lease.sidecar != self.switchboard.id() {
            let answered = remote::call(self.switchboard.dial(instance.lease.sidecar), &parcel).await;
            return answered.map_err(|failure| {
                if failure.sidecar_is_down {
                    self.report_down(instance);
                }
                failure.error
            });
        }
        let delivering = Box::pin(self.delivery.deliver(&parcel));
        let response = match terms {
            None => delivering.await,
            // The run goes on without its caller.
            Some(_) => timeout_at(deadline, delivering)
                .await
                .unwrap_or_else(|_| Err(remote::late(parcel.agent, Delivered::Unknown))),
        };
        Ok((response?, None))
    }

    /// Stores what is still waiting to be written, ahead of an exit.
    pub async fn flush(&self) {
        tokio::join!(self.tasks.flush(), self.log.flush(), self.ranking.share(), self.bus.flush(), spans::flush());
    }

    /// Whether the sidecar of these instances answers. If not, they are taken out of discovery.
    pub async fn check_on(&self, instances: &[Arc<Instance>]) -> bool {
        let Some(sidecar) = instances.first().map(|instance| instance.lease.sidecar) else { return false };
        let is_down = sidecar != self.switchboard.id() && remote::is_down(self.switchboard.dial(sidecar)).await;
        instances.iter().filter(|_| is_down).for_each(|instance| self.report_down(instance));
        !is_down
    }

    fn report_down(&self, instance: &Arc<Instance>) {
        if instance.lease.presence == Presence::Live && !self.registry.is_settling() {
            let (registry, instance) = (self.registry.clone(), instance.clone());
            tokio::spawn(async move { registry.report_down(&instance).await });
        }
    }
}
