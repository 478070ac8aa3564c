//! Who called whom and how it ended, with every refusal, registration and token change. Never a payload or a token.

use std::{sync::Arc, time::Duration};

use foldhash::HashSet;
use reach_schemas::{AgentId, CallEntry, CapabilityName, EntryKind, ErrorCode, Setback, TaskId, TraceId};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::Journal;
use crate::bus::{Bus, BusError, Notices, ServerTime, Store, StoreName};

const BATCH_DELAY: Duration = Duration::from_millis(250);

/// A trace lies under one of these keys, so finding it reads a sixteenth of the log.
const SHARDS: [&str; 16] = ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9", "a", "b", "c", "d", "e", "f"];

/// A reader asks every sidecar for what it has not written yet, and waits this long for that.
const FLUSH_TOPIC: &str = "flush-log";
const FLUSH_TIME: Duration = Duration::from_millis(60);

/// A page ends early rather than read more batches than this.
const MOST_BATCHES: usize = 1000;

pub struct CallLog {
    bus: Bus,
    everything: Arc<Journal<Entry>>,
    /// Kept twice, so that a busy night's successes do not push its one failure out.
    failures: Arc<Journal<Entry>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub kind: EntryKind,
    pub started: ServerTime,
    pub took_micros: u64,
    pub trace_id: TraceId,
    pub call: u64,
    pub parent: Option<u64>,
    pub sender: Actor,
    pub agent: Option<AgentId>,
    pub capability: Option<CapabilityName>,
    pub standing: Standing,
    pub agent_status: Option<u16>,
    pub task: Option<TaskId>,
    pub setbacks: Vec<Setback>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Actor {
    pub id: Option<AgentId>,
    pub is_verified: bool,
}

impl Actor {
    /// Callers without a token are one, whatever name they claim.
    pub fn proven_name(&self) -> &str {
        match (&self.id, self.is_verified) {
            (_, false) => "anonymous",
            (None, true) => "operator",
            (Some(id), true) => id.as_str(),
        }
    }
}

/// A call can have several entries. The one whose standing comes last here is the one that counts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Standing {
    Queued,
    Running,
    Ended(Option<ErrorCode>),
    /// As its task ended, whatever its caller saw before.
    Settled(Option<ErrorCode>),
}

pub struct Search<'a> {
    pub only_failed: bool,
    pub with_events: bool,
    pub agent: Option<&'a AgentId>,
    /// Only what this verified caller did.
    pub sender: Option<&'a AgentId>,
    pub since: ServerTime,
    pub limit: usize,
}

impl Standing {
    pub fn failure(self) -> Option<ErrorCode> {
        match self {
            Self::Ended(failure) | Self::Settled(failure) => failure,
            _ => None,
        }
    }

    fn rank(self) -> u8 {
        match self {
            Self::Queued => 0,
            Self::Running => 1,
            Self::Ended(_) => 2,
            Self::Settled(_) => 3,
        }
    }

    pub fn is_over(self) -> bool {
        self.rank() >= 2
    }
}

impl Entry {
    /// Of something other than a call.
    pub fn event(
        kind: EntryKind,
        sender: Actor,
        agent: Option<AgentId>,
        failure: Option<ErrorCode>,
        now: ServerTime,
    ) -> Self {
        Self {
            kind,
            started: now,
            took_micros: 0,
            trace_id: rand::random::<u128>().into(),
            call: rand::random(),
            parent: None,
            sender,
            agent,
            capability: None,
            standing: Standing::Ended(failure),
            agent_status: None,
            task: None,
            setbacks: Vec::new(),
        }
    }

    pub fn view(self) -> CallEntry {
        let nameless = if self.sender.is_verified { "operator" } else { "anonymous" };
        let outcome = match self.standing {
            Standing::Queued => "queued",
            Standing::Running => "running",
            over => over.failure().map_or("ok", ErrorCode::as_str),
        };
        CallEntry {
            kind: self.kind,
            call_id: format!("{:016x}", self.call),
            parent_id: self.parent.map(|parent| format!("{parent:016x}")),
            trace_id: self.trace_id,
            started_at: self.started.into(),
            duration_ms: self.standing.is_over().then_some(self.took_micros as f64 / 1000.0),
            sender: self.sender.id.map_or(nameless.into(), |id| id.to_string()),
            sender_verified: self.sender.is_verified,
            agent: self.agent,
            capability: self.capability,
            outcome: outcome.into(),
            agent_status: self.agent_status,
            task_id: self.task.filter(|_| self.kind != EntryKind::Job),
            job_id: self.task.filter(|_| self.kind == EntryKind::Job),
            setbacks: self.setbacks,
        }
    }
}

fn shard_of(trace: &TraceId) -> &'static str {
    SHARDS[trace.as_str().bytes().map(usize::from).sum::<usize>() % SHARDS.len()]
}

impl CallLog {
    pub fn new(bus: &Bus) -> Arc<Self> {
        let journal = |name| Journal::start(Store::new(bus, name), BATCH_DELAY);
        Arc::new(Self {
            bus: bus.clone(),
            everything: journal(StoreName::Calls),
            failures: journal(StoreName::Failures),
        })
    }

    pub fn record(&self, entry: &Entry) {
        let shard = shard_of(&entry.trace_id);
        self.everything.append(shard, entry);
        if entry.standing.failure().is_some() {
            self.failures.append(shard, entry);
        }
    }

    pub async fn flush(&self) {
        tokio::join!(self.everything.flush(), self.failures.flush());
    }

    /// Each one means that somebody is about to read the log.
    pub async fn flush_requests(&self) -> Result<Notices, BusError> {
        self.bus.notices(FLUSH_TOPIC).await
    }

    async fn ask_all_to_flush(&self, trace: Option<&TraceId>) {
        self.bus.announce(FLUSH_TOPIC, trace.map(|trace| trace.to_string().into()).unwrap_or_default()).await;
        tokio::join!(self.flush(), sleep(FLUSH_TIME));
    }

    /// One entry for each call of a trace, in the order of their starts.
    pub async fn trace(&self, trace: &TraceId) -> Result<Vec<Entry>, BusError> {
        self.ask_all_to_flush(Some(trace)).await;
        let (shard, id) = (shard_of(trace), trace.as_str().as_bytes());
        let wanted = |entry: &Entry| entry.trace_id == *trace;
        let (mut entries, failures) = tokio::try_join!(
            self.everything.containing(shard, id, wanted),
            self.failures.containing(shard, id, wanted)
        )?;
        entries.extend(failures);
        entries.sort_by_key(|entry| (entry.call, std::cmp::Reverse((entry.standing.rank(), entry.took_micros))));
        entries.dedup_by(|other, kept| {
            let is_same_call = other.call == kept.call;
            kept.started = if is_same_call { kept.started.min(other.started) } else { kept.started };
            is_same_call
        });
        entries.sort_by_key(|entry| (entry.started, entry.parent.is_some()));
        Ok(entries)
    }

    /// A page of ended calls, newest first, and where the next one starts: a batch, and the entries left in it.
    pub async fn search(
        &self,
        wanted: &Search<'_>,
        from: Option<(u64, usize)>,
    ) -> Result<(Vec<Entry>, Option<(u64, usize)>), BusError> {
        if from.is_none() {
            self.ask_all_to_flush(None).await;
        }
        let journal = if wanted.only_failed { &self.failures } else { &self.everything };
        let (mut cursor, mut page, mut seen) = (Some(from.unwrap_or((u64::MAX, 0))), Vec::new(), HashSet::default());
        let mut batches = 0;
        while let Some(at) = cursor.filter(|_| page.len() < wanted.limit && batches < MOST_BATCHES) {
            let Some(mut batch) = journal.batch_before(at, ">").await?.filter(|batch| batch.written >= wanted.since)
            else {
                cursor = None;
                break;
            };
            while page.len() < wanted.limit
                && let Some(entry) = batch.entries.pop()
            {
                page.extend(Some(entry).filter(|entry| wanted.admits(entry) && seen.insert(entry.call)));
            }
            (cursor, batches) = (Some((batch.revision, batch.entries.len())), batches + 1);
        }
        page.sort_by_key(|entry| std::cmp::Reverse(entry.started));
        Ok((page, cursor))
    }
}

impl Search<'_> {
    fn admits(&self, entry: &Entry) -> bool {
        let was_tried =
            |agent| entry.agent.as_ref() == Some(agent) || entry.setbacks.iter().any(|setback| setback.agent == *agent);
        entry.standing.is_over()
            && entry.started + Duration::from_micros(entry.took_micros) >= self.since
            && (self.with_events || matches!(entry.kind, EntryKind::Call | EntryKind::Job | EntryKind::Refusal))
            && self.agent.is_none_or(was_tried)
            && self.sender.is_none_or(|sender| entry.sender.is_verified && entry.sender.id.as_ref() == Some(sender))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_1_entry_opens() {
        let entry: Entry = crate::stored::unpack(include_bytes!("../../../tests/formats/log-entry-1.bin")).unwrap();
        let view = serde_json::to_value(entry.view()).unwrap();
        let expected = ["ann", "adder", "add", "agent_error", "trace-1", "connection_lost"];
        let shown = [
            &view["sender"],
            &view["agent"],
            &view["capability"],
            &view["outcome"],
            &view["trace_id"],
            &view["setbacks"][0]["code"],
        ];
        assert_eq!(shown, expected);
    }
}
