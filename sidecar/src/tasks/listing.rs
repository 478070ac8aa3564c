//! Pages of tasks. The queues are the index of unsettled tasks, and a journal that of settled ones.

use std::str::FromStr;

use foldhash::HashSet;
use futures_util::{StreamExt, TryStreamExt, stream};
use reach_schemas::{AgentId, ErrorCode, Result, TaskId, TaskStatus};

use super::{SHARDS, Task, Tasks};
use crate::{
    access::{Sender, Trust},
    bus::key_token,
    telemetry::Written,
};

/// A page ends early rather than look at more than this many entries.
const MOST_EXAMINED: usize = 2000;

/// Where the next page starts.
#[derive(Clone, Copy)]
pub enum Cursor {
    Queue {
        shard: usize,
        from: u64,
    },
    /// Before that entry of that batch.
    Settled {
        revision: u64,
        entry: usize,
    },
}

const NEWEST: Cursor = Cursor::Settled { revision: u64::MAX, entry: 0 };

pub fn bad_cursor() -> reach_schemas::Error {
    ErrorCode::BadRequest.because("cursor must be the next_cursor of an earlier page.")
}

impl FromStr for Cursor {
    type Err = reach_schemas::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parsed = text.split_once('-').and_then(|(head, tail)| match head.split_at_checked(1)? {
            ("q", shard) => Some(Self::Queue { shard: shard.parse().ok()?, from: tail.parse().ok()? }),
            ("s", revision) => Some(Self::Settled { revision: revision.parse().ok()?, entry: tail.parse().ok()? }),
            _ => None,
        });
        parsed.ok_or_else(bad_cursor)
    }
}

impl std::fmt::Display for Cursor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Queue { shard, from } => write!(f, "q{shard}-{from}"),
            Self::Settled { revision, entry } => write!(f, "s{revision}-{entry}"),
        }
    }
}

/// Which tasks to list.
pub struct Selection<'a> {
    /// `None` for everyone's.
    pub owner: Option<&'a AgentId>,
    pub agent: Option<&'a AgentId>,
    pub status: Option<TaskStatus>,
    pub limit: usize,
}

fn verified_name(sender: &Sender) -> Option<&AgentId> {
    sender.id.as_ref().filter(|_| sender.trust != Trust::Unverified)
}

impl Tasks {
    pub(super) fn index(&self, task: &Task) -> Written {
        let owner = verified_name(task.owner()).map_or("-".into(), |id| key_token(id.as_str()));
        self.settled.append(&[task.status().as_str(), ".", &owner].concat(), &(task.id(), task.generation))
    }

    pub async fn list(&self, wanted: &Selection<'_>, from: Option<Cursor>) -> Result<(Vec<Task>, Option<Cursor>)> {
        let (has_unsettled, has_settled) =
            wanted.status.map_or((true, true), |status| (!status.is_settled(), status.is_settled()));
        let mut cursor = Some(from.unwrap_or(if has_unsettled { Cursor::Queue { shard: 0, from: 0 } } else { NEWEST }));
        let (mut page, mut seen, mut examined) = (Vec::new(), HashSet::default(), 0);
        while let Some(at) = cursor.filter(|_| page.len() < wanted.limit && examined < MOST_EXAMINED) {
            let (entries, next) = match at {
                Cursor::Queue { shard, .. } if shard >= SHARDS => (Vec::new(), has_settled.then_some(NEWEST)),
                Cursor::Queue { shard, from } => self.unsettled_entry(wanted, shard, from).await?,
                Cursor::Settled { revision, entry } => {
                    self.settled_entries(wanted, revision, entry, wanted.limit - page.len()).await?
                }
            };
            examined += entries.len().max(1);
            let load = async |(id, generation)| {
                Ok(self.current(id).await?.map(|record| record.value).filter(|task| task.generation == generation))
            };
            let found: Result<Vec<_>> = stream::iter(entries).map(load).buffered(4).try_collect().await;
            let fits = |task: &Task| {
                task.is_settled() == matches!(at, Cursor::Settled { .. })
                    && wanted.status.is_none_or(|status| status == task.status())
                    && wanted.agent.is_none_or(|agent| *agent == task.agent)
            };
            page.extend(found?.into_iter().flatten().filter(|task| fits(task) && seen.insert(task.id())));
            cursor = next;
        }
        Ok((page, cursor))
    }

    async fn unsettled_entry(
        &self,
        wanted: &Selection<'_>,
        shard: usize,
        from: u64,
    ) -> Result<(Vec<(TaskId, u32)>, Option<Cursor>)> {
        let Some(lying) = self.pointer_from(shard, None, from).await? else {
            return Ok((Vec::new(), Some(Cursor::Queue { shard: shard + 1, from: 0 })));
        };
        let task = &lying.pointer.record.value;
        let is_wanted = wanted.owner.is_none() || wanted.owner == verified_name(task.owner());
        Ok((
            Vec::from_iter(is_wanted.then_some((task.id(), task.generation))),
            Some(Cursor::Queue { shard, from: lying.revision + 1 }),
        ))
    }

    async fn settled_entries(
        &self,
        wanted: &Selection<'_>,
        revision: u64,
        entry: usize,
        most: usize,
    ) -> Result<(Vec<(TaskId, u32)>, Option<Cursor>)> {
        let owner = wanted.owner.map_or("*".into(), |id| key_token(id.as_str()));
        let filter = format!("{}.{owner}", wanted.status.map_or("*", TaskStatus::as_str));
        let Some(mut batch) = self.settled.batch_before((revision, entry), &filter).await? else {
            return Ok((Vec::new(), None));
        };
        let taken = batch.entries.split_off(batch.entries.len().saturating_sub(most));
        Ok((
            taken.into_iter().rev().collect(),
            Some(Cursor::Settled { revision: batch.revision, entry: batch.entries.len() }),
        ))
    }
}
