//! The routes of traces. Callers may choose the same id, and each then has a trace of their own under it.

use std::collections::BTreeMap;

use foldhash::HashMap;
use futures_util::future::try_join_all;
use reach_schemas::{EntryKind, ErrorCode, Result, Trace, TraceId, TraceQuery};

use super::{
    Api,
    request::Request,
    response::{self, Response},
};
use crate::{
    access::Principal,
    tasks::Outcome,
    telemetry::{Actor, Entry, Standing},
    work::detached,
};

/// The most senders that an error names.
const SENDERS_SHOWN: usize = 20;

/// The calls that came of one sender's first calls.
struct Owned {
    owner: Actor,
    /// False if the log has only calls from further down.
    has_first_call: bool,
    entries: Vec<Entry>,
}

/// By the owner's name. A parent's id cannot be guessed, so only its own agent can have named it.
fn by_owner(entries: Vec<Entry>) -> BTreeMap<String, Owned> {
    let by_call: HashMap<_, _> = entries.iter().enumerate().map(|(index, entry)| (entry.call, index)).collect();
    let mut tops: Vec<Option<usize>> = vec![None; entries.len()];
    for start in 0..entries.len() {
        let (mut path, mut at) = (Vec::new(), start);
        while tops[at].is_none() {
            // Its own top for now, which also ends a circle of parents.
            tops[at] = Some(at);
            path.push(at);
            at = entries[at].parent.and_then(|parent| by_call.get(&parent).copied()).unwrap_or(at);
        }
        let top = tops[at];
        path.into_iter().for_each(|index| tops[index] = top);
    }
    let top_of = |index: usize| (entries[index].sender.clone(), entries[index].parent.is_none());
    let tops: Vec<_> = tops.into_iter().flatten().map(top_of).collect();
    let mut traces = BTreeMap::new();
    for (entry, (owner, is_first_call)) in entries.into_iter().zip(tops) {
        let name = owner.proven_name().to_owned();
        let trace = traces.entry(name).or_insert(Owned { owner, has_first_call: false, entries: Vec::new() });
        trace.has_first_call |= is_first_call;
        trace.entries.push(entry);
    }
    traces
}

/// If only one sender has begun a trace with the id, all that the log has under it.
fn only_one(traces: BTreeMap<String, Owned>) -> Result<Option<Owned>> {
    let (mut begun, mut fragments): (Vec<_>, Vec<_>) = traces.into_values().partition(|trace| trace.has_first_call);
    if begun.len() > 1 {
        let names: Vec<_> = begun.iter().take(SENDERS_SHOWN).map(|trace| trace.owner.proven_name()).collect();
        return Err(ErrorCode::BadRequest.because(format!(
            "{} callers have each begun a trace with this id. Set `sender` to the one you mean: {}.",
            begun.len(),
            names.join(", ")
        )));
    }
    let Some(mut whole) = begun.pop().or_else(|| fragments.pop()) else { return Ok(None) };
    whole.entries.extend(fragments.into_iter().flat_map(|fragment| fragment.entries));
    whole.entries.sort_by_key(|entry| (entry.started, entry.parent.is_some()));
    Ok(Some(whole))
}

impl Api {
    /// Another's trace looks like none at all.
    async fn trace_for(&self, caller: &Principal, id: &TraceId, request: &Request) -> Result<Owned> {
        let TraceQuery { sender } = request.query()?;
        let mut traces = by_owner(self.log.trace(id).await?);
        // An agent without a token may have made these calls for a caller with one.
        let is_anothers = |trace: &Owned| !trace.owner.is_verified && !trace.has_first_call;
        let found = match (caller, &sender) {
            (Principal::Operator, None) => only_one(traces)?,
            (Principal::Operator, Some(sender)) => traces.remove(sender.as_str()),
            _ => {
                let own = caller.sender(None).actor();
                let names = [own.proven_name(), "anonymous"];
                let mut wanted = names.into_iter().filter(|name| sender.as_ref().is_none_or(|id| id.as_str() == *name));
                wanted.find_map(|name| traces.remove(name)).filter(|trace| !is_anothers(trace))
            }
        };
        let unknown = "There is no such trace, or it belongs to another caller. The log reaches back 7 days at most.";
        found.ok_or_else(|| ErrorCode::NotFound.because(unknown))
    }

    pub(super) async fn show_trace(&self, id: TraceId, request: &mut Request, caller: &Principal) -> Result<Response> {
        let Owned { owner, entries, .. } = self.trace_for(caller, &id, request).await?;
        let cancelled = self.router.trees.is_trace_cancelled(&id, &owner);
        Ok(response::json(&Trace { trace_id: id, cancelled, calls: entries.into_iter().map(Entry::view).collect() }))
    }

    pub(super) async fn cancel_trace(
        &self,
        id: TraceId,
        request: &mut Request,
        caller: &Principal,
    ) -> Result<Response> {
        let Owned { owner, entries, .. } = self.trace_for(caller, &id, request).await?;
        self.router.trees.cancel(&id, &owner).await?;
        // Whatever runs is stopped by its own sidecar. What waits would learn of it only at its turn.
        let has_succeeded = |entry: &&Entry| matches!(entry.standing, Standing::Settled(None) | Standing::Ended(None));
        let unfinished = entries.iter().filter(|entry| !has_succeeded(entry));
        try_join_all(unfinished.map(|entry| self.cancel_recorded(entry))).await?;
        self.show_trace(id, request, caller).await
    }

    /// The entry of a repeat names the task of the first call, which may be of another trace.
    async fn cancel_recorded(&self, entry: &Entry) -> Result<()> {
        let Some(id) = entry.task else { return Ok(()) };
        let (tasks, jobs, call, kind) = (self.tasks.clone(), self.jobs.clone(), entry.call, entry.kind);
        let trees = self.router.trees.clone();
        let is_meant =
            move |envelope: &crate::call::Envelope| envelope.call == call || trees.is_cancelled(&envelope.context);
        detached(async move {
            if kind == EntryKind::Job {
                if let Some(job) = jobs.load(id).await?.filter(|job| is_meant(&job.envelope)) {
                    jobs.cancel(job).await?;
                }
            } else if let Some(task) = tasks.load(id).await?
                && task.result_for.is_none()
                && is_meant(&task.envelope)
            {
                tasks.change(task, |task, now| task.settled(Outcome::Cancelled, now)).await?;
            }
            Ok(())
        })
        .await
    }
}
