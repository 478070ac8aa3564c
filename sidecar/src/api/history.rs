//! The routes of the call log and of ratings.

use std::time::Duration;

use reach_schemas::{CallPage, CallsQuery, EntryKind, Error, ErrorCode, Rating, Result, strict};

use super::{
    Api,
    request::{Request, too_large},
    response::{self, Response},
    tasks::{Intent, page_size},
};
use crate::{
    access::Principal,
    tasks::{Task, Update},
    telemetry::{Entry, Search},
    work::detached,
};

const LOG_LENGTH: Duration = Duration::from_secs(7 * 86_400);
const LARGEST_RATING: usize = 4096;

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
            Principal::Unverified | Principal::Viewer => {
                return Err(ErrorCode::TokenRequired.because("Listing calls needs a token."));
            }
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
