//! `GET /v1/tasks/{id}/events`: a task's states and output as server-sent events.

use std::{fmt::Write, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::{HeaderName, header};
use reach_schemas::{ErrorCode, Result, TaskId};
use serde_json::json;
use tokio::time::timeout;

use super::{
    Api,
    request::Request,
    response::{Response, set_header},
    tasks::Intent,
};
use crate::{
    access::Principal,
    call::Body,
    tasks::{Content, Event, Follower, Outcome, Position, State, Tasks},
};

/// Keeps proxies from closing a quiet stream, and finds out that its reader has left.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

impl Api {
    pub(super) async fn task_events(&self, id: TaskId, request: &mut Request, caller: &Principal) -> Result<Response> {
        let resumed =
            request.header(const { HeaderName::from_static("last-event-id") })?.map(position_in).transpose()?;
        let watch = self.tasks.watch(id).await?;
        let follower = self.tasks.follower(
            watch,
            self.task_for(caller, Intent::Read, id).await?.value,
            resumed.unwrap_or_default(),
        );
        let writer = Writer { follower, characters: WholeCharacters::default() };
        Ok(self.event_stream(stream::try_unfold((writer, self.tasks.clone()), |(mut writer, tasks)| async move {
            match writer.follower.next().await? {
                Some(event) => Ok(Some((writer.write(event, &tasks).await?.into(), (writer, tasks)))),
                None => Ok(None),
            }
        })))
    }

    pub(super) fn event_stream(&self, events: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Response {
        let kept_alive = stream::unfold(events.boxed(), async |mut events| {
            let next =
                timeout(KEEP_ALIVE, events.next()).await.unwrap_or(Some(Ok(Bytes::from_static(b": waiting\n\n"))));
            Some((next?, events))
        });
        // A reader of server-sent events reconnects by itself, to this sidecar's successor.
        let mut response =
            Response::new(Body::streamed(None, kept_alive.take_until(self.closing.clone().cancelled_owned())));
        set_header(&mut response, header::CONTENT_TYPE, "text/event-stream");
        set_header(&mut response, header::CACHE_CONTROL, "no-store");
        response
    }
}

/// The same JSON in ASCII. Common readers take a stream for Latin-1, or end a line at characters such as U+2028.
pub fn on_one_line(json: &str) -> String {
    let mut line = String::with_capacity(json.len());
    for character in json.chars() {
        match character {
            // These can stand only between values, and what is not ASCII only within strings.
            '\n' | '\r' => line.push(' '),
            _ if character.is_ascii() => line.push(character),
            _ => character.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(line, "\\u{unit:04x}")),
        }
    }
    line
}

/// Keeps a character whole although its bytes come in two chunks.
#[derive(Default)]
pub struct WholeCharacters {
    pub held_back: Vec<u8>,
}

impl WholeCharacters {
    pub fn take(&mut self, chunk: &[u8]) -> Vec<u8> {
        let mut bytes = [&self.held_back[..], chunk].concat();
        let whole_up_to =
            str::from_utf8(&bytes).err().filter(|error| error.error_len().is_none()).map(|error| error.valid_up_to());
        self.held_back = bytes.split_off(whole_up_to.unwrap_or(bytes.len()));
        bytes
    }
}

fn position_in(event_id: &str) -> Result<Position> {
    let mut parts = event_id.split('-');
    let mut position = || {
        Some(Position {
            attempt: parts.next()?.parse().ok()?,
            offset: parts.next()?.parse().ok()?,
            status: parts.next()?.parse().ok(),
        })
    };
    position()
        .ok_or_else(|| ErrorCode::BadRequest.because("Last-Event-ID must be the id of an earlier event of this task."))
}

struct Writer {
    follower: Follower,
    characters: WholeCharacters,
}

impl Writer {
    async fn write(&mut self, event: Event, tasks: &Tasks) -> Result<String> {
        let Event::Output(chunk) = event else {
            let (task, held_back) = (&self.follower.task, std::mem::take(&mut self.characters.held_back));
            // A large reply has just gone by as output.
            let is_small =
                matches!(task.state, State::Settled { outcome: Outcome::Answered(_, Content::Inline(_)), .. });
            let view = if is_small { tasks.view(task).await? } else { task.summary() };
            let state = self.event("state", &String::from_utf8_lossy(&crate::stored::to_json(&view)), true);
            return Ok(if held_back.is_empty() || !task.is_settled() {
                state
            } else {
                self.output(&held_back) + &state
            });
        };
        let bytes = self.characters.take(&chunk);
        Ok(if bytes.is_empty() { ": waiting\n\n".into() } else { self.output(&bytes) })
    }

    fn output(&self, bytes: &[u8]) -> String {
        let attempt = self.follower.position.attempt;
        let data = match str::from_utf8(bytes) {
            Ok(text) => json!({"attempt": attempt, "text": text}),
            Err(_) => json!({"attempt": attempt, "base64": BASE64_STANDARD.encode(bytes)}),
        };
        self.event("output", &data.to_string(), false)
    }

    fn event(&self, name: &str, json: &str, is_state: bool) -> String {
        let Position { attempt, offset, status } = self.follower.position;
        let status = status.filter(|status| is_state || !status.is_settled()).map_or("", |status| status.as_str());
        let offset = offset - self.characters.held_back.len() as u64;
        format!("id: {attempt}-{offset}-{status}\nevent: {name}\ndata: {}\n\n", on_one_line(json))
    }
}
