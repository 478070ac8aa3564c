//! The routes of the call log, traces and ratings.

use std::time::Duration;

use futures_util::future::try_join_all;
use reach_schemas::{CallPage, CallsQuery, EntryKind, Error, ErrorCode, Rating, Result, Trace, TraceId, strict};

use super::{
    Api,
    request::{Request, too_large},
    response::{self, Response},
    tasks::{Intent, page_size},
};
use crate::{
    access::Principal,
    tasks::{Outcome, Task, Update},
    telemetry::{Actor, Entry, Search, Standing},
    work::detached,
};

const LOG_LENGTH: Duration = Duration::from_secs(7 * 86_400);
const LARGEST_RATING: usize = 4096;

/// A caller without a token cannot claim an id ahead of one that has a token.
fn first_sender(entries: &[Entry]) -> Option<&Actor> {
    entries
        .iter()
        .min_by_key(|entry| (entry.parent.is_some(), entry.parent.is_none() && !entry.sender.is_verified))
        .map(|entry| &entry.sender)
}

fn is_verified(entries: &[Entry]) -> bool {
    first_sender(entries).is_some_and(|sender| sender.is_verified)
}

impl Api {
    pub fn log_event(
        &self,
        kind: EntryKind,
        by: &Principal,
        agent: Option<&reach_schemas::AgentId>,
        failure: Option<&Error>,
    ) {
        self.log.record(&Entry::event(
            kind,
            by.sender(None).actor(),
            agent.cloned(),
            failure.map(|error| error.code),
            self.bus.now(),
        ));
    }

    pub(super) async fn search_calls(&self, request: &mut Request, caller: &Principal) -> Result<Response> {
        let CallsQuery { failed, events, agent, sender, since, limit, cursor } = request.query()?;
        let sender = match caller {
            Principal::Unverified => return Err(ErrorCode::TokenRequired.because("Listing calls needs a token.")),
            Principal::Agent(own) => Some(own),
            Principal::Operator => sender.as_ref(),
        };
        let position = |cursor: String| {
            let parsed =
                cursor.split_once('-').and_then(|(batch, left)| Some((batch.parse().ok()?, left.parse().ok()?)));
            parsed.ok_or_else(crate::tasks::bad_cursor)
        };
        let since = self.bus.now().before(since.map_or(LOG_LENGTH, |since| since.0));
        let wanted = Search {
            only_failed: failed,
            with_events: events,
            agent: agent.as_ref(),
            sender,
            since,
            limit: page_size(limit),
        };
        let (entries, next) = self.log.search(&wanted, cursor.map(position).transpose()?).await?;
        let next_cursor = next.map(|(batch, left)| format!("{batch}-{left}"));
        Ok(response::json(&CallPage { calls: entries.into_iter().map(Entry::view).collect(), next_cursor }))
    }

    /// A trace belongs to its first sender. Another's looks like none at all.
    async fn trace_for(&self, caller: &Principal, id: &TraceId) -> Result<Vec<Entry>> {
        let entries = self.log.trace(id).await?;
        let is_open = first_sender(&entries).is_some_and(|sender| match caller {
            Principal::Operator => true,
            Principal::Agent(own) => !sender.is_verified || sender.id.as_ref() == Some(own),
            Principal::Unverified => !sender.is_verified,
        });
        let unknown = "There is no such trace, or it belongs to another caller. The log reaches back 7 days at most.";
        is_open.then_some(entries).ok_or_else(|| ErrorCode::NotFound.because(unknown))
    }

    fn trace_response(&self, trace_id: TraceId, entries: Vec<Entry>) -> Response {
        let (cancelled, calls) =
            (self.router.trees.stops(&trace_id, is_verified(&entries)), entries.into_iter().map(Entry::view).collect());
        response::json(&Trace { trace_id, cancelled, calls })
    }

    pub(super) async fn show_trace(&self, id: TraceId, caller: &Principal) -> Result<Response> {
        let entries = self.trace_for(caller, &id).await?;
        Ok(self.trace_response(id, entries))
    }

    pub(super) async fn cancel_trace(&self, id: TraceId, caller: &Principal) -> Result<Response> {
        let entries = self.trace_for(caller, &id).await?;
        self.router.trees.cancel(&id, is_verified(&entries)).await?;
        // Whatever runs is stopped by its own sidecar. A task that waits would learn of it only at its turn.
        let unfinished =
            entries.iter().filter(|entry| !matches!(entry.standing, Standing::Settled(None) | Standing::Ended(None)));
        let cancelling =
            unfinished.filter(|entry| entry.kind == EntryKind::Call).filter_map(|entry| entry.task).map(|task| {
                let (tasks, trees) = (self.tasks.clone(), self.router.trees.clone());
                detached(async move {
                    let Some(record) = tasks
                        .load(task)
                        .await?
                        .filter(|record| record.result_for.is_none() && trees.is_cancelled(&record.envelope.context))
                    else {
                        return Ok(());
                    };
                    tasks.change(record, |task, now| task.settled(Outcome::Cancelled, now)).await.map(drop)
                })
            });
        try_join_all(cancelling).await?;
        let entries = self.log.trace(&id).await?;
        Ok(self.trace_response(id, entries))
    }

    pub(super) async fn rate(&self, request: &mut Request, caller: &Principal) -> Result<Response> {
        let body = request.body(LARGEST_RATING, || too_large("The rating", LARGEST_RATING)).await?;
        let given: Rating = strict::from_json(&body)
            .map_err(|cause| ErrorCode::BadRequest.because(format!("The rating is not valid: {cause}")))?;
        if !(1..=5).contains(&given.rating) {
            return Err(ErrorCode::BadRequest.because("rating must be a whole number from 1 to 5."));
        }
        let record = self.task_for(caller, Intent::Change, given.task_id).await?;
        if !record.is_settled() || record.attempts == 0 || record.result_for.is_some() {
            return Err(ErrorCode::BadRequest
                .because("Only a call that an agent has got, and that has finished, can be rated."));
        }
        let (tasks, ranking, stars) = (self.tasks.clone(), self.router.ranking.clone(), given.rating);
        detached(async move {
            // The record first: a crash in between loses a rating, and never counts one twice.
            let rated = |task: Task, _| task.rating.is_none().then(|| Task { rating: Some(stars), ..task });
            let Update::Changed(record) = tasks.store_change(record, rated).await? else {
                return Err(ErrorCode::BadRequest.because("This call has been rated already."));
            };
            Ok(ranking.rate(&record.agent, record.capability.as_ref(), stars).await?)
        })
        .await?;
        Ok(response::json(&given))
    }
}
