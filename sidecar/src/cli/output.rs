//! Printing: tables for people, JSON for programs.

use std::{
    io::{self, IsTerminal, Write},
    process::ExitCode,
};

use anstream::adapter::StripBytes;
use comfy_table::{Table, presets};
use encoding_rs::{Decoder, UTF_8};
use reach_schemas::{CallEntry, ReplyEncoding, Stats, Timestamp};
use serde::Serialize;
use serde_json::value::RawValue;

pub fn bytes(bytes: &[u8]) -> anyhow::Result<()> {
    let mut stdout = io::stdout().lock();
    Ok(stdout.write_all(bytes).and_then(|()| stdout.flush())?)
}

pub fn line(text: impl std::fmt::Display) -> anyhow::Result<()> {
    let text = format!("{text}\n");
    bytes(if io::stdout().is_terminal() { plain(&text) } else { text }.as_bytes())
}

/// Prints other people's output as it comes: as it is into a pipe, and as plain text on a terminal.
pub struct Relay {
    to: Box<dyn Write + Send>,
    cleaners: Option<(StripBytes, Decoder)>,
}

impl Relay {
    pub fn to(stream: impl Write + IsTerminal + Send + 'static) -> Self {
        let cleaners = stream.is_terminal().then(|| (StripBytes::new(), UTF_8.new_decoder_without_bom_handling()));
        Self { to: Box::new(stream), cleaners }
    }

    pub fn print(&mut self, chunk: &[u8]) -> io::Result<()> {
        match &mut self.cleaners {
            None => self.to.write_all(chunk)?,
            Some((escapes, decoder)) => {
                let kept = escapes.strip_next(chunk).collect::<Vec<_>>().concat();
                let mut text = String::with_capacity(decoder.max_utf8_buffer_length(kept.len()).unwrap_or_default());
                let _fits = decoder.decode_to_string(&kept, &mut text, false);
                // Progress bars need their carriage returns.
                self.to.write_all(text.split('\r').map(plain).collect::<Vec<_>>().join("\r").as_bytes())?;
            }
        }
        self.to.flush()
    }
}

pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    line(serde_json::to_string(value)?)
}

/// Other people's text, with nothing in it that a terminal would act on.
pub fn plain(text: &str) -> String {
    let reorders = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if c.is_control() && c != '\n' && c != '\t' || reorders(c) { '\u{fffd}' } else { c }).collect()
}

/// `if_empty` goes to stderr in place of a table without rows.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
    if_empty: &str,
) -> anyhow::Result<()> {
    let cell = |text: String| {
        let text = plain(&text).replace(['\n', '\t'], " ");
        text.char_indices().nth(72).map(|(cut, _)| format!("{}…", &text[..cut])).unwrap_or(text)
    };
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header).add_rows(rows.map(|row| row.map(cell)));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    if table.is_empty() {
        eprintln!("{if_empty}");
        return Ok(());
    }
    line(table.trim_fmt())
}

pub fn hint_at_more(cursor: Option<&str>) {
    cursor.inspect(|cursor| eprintln!("For more, add --cursor {cursor}"));
}

/// A line for each field that has a value.
pub fn fields<'a>(fields: impl Iterator<Item = (&'a str, Option<String>)>) -> anyhow::Result<()> {
    fields.filter_map(|(name, value)| Some(format!("{name:<11} {}", value?))).try_for_each(|text| line(plain(&text)))
}

/// An agent's reply: text as text, and any other JSON as it is.
pub fn reply(json: &RawValue, encoding: Option<ReplyEncoding>) -> anyhow::Result<()> {
    if encoding.is_some() {
        eprintln!("The reply is not text, so this is its base64. `reach call --stream` writes the bytes.");
    }
    match serde_json::from_str::<String>(json.get()) {
        Ok(text) if io::stdout().is_terminal() => line(text.trim_end().replace("\r\n", "\n")),
        Ok(text) => line(text.strip_suffix('\n').unwrap_or(&text)),
        Err(_) => line(json),
    }
}

/// The time since then, in its one largest unit.
pub fn age(then: Timestamp) -> String {
    match then.0.elapsed().unwrap_or_default().as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn milliseconds(time: Option<f64>) -> String {
    or_dash(time.map(|time| if time < 10_000.0 { format!("{time:.1} ms") } else { format!("{:.1} s", time / 1000.0) }))
}

/// The columns CALLS, SUCCESS and LATENCY.
pub fn figures(stats: &Stats) -> [String; 3] {
    [
        stats.calls.to_string(),
        or_dash(stats.success_rate.map(|rate| format!("{:.0}%", rate * 100.0))),
        milliseconds(stats.latency_ms),
    ]
}

/// How a call ended, and what went wrong on the way.
pub fn outcome(call: &CallEntry) -> String {
    let status =
        call.agent_status.filter(|_| call.outcome != "ok").map(|status| format!(" {status}")).unwrap_or_default();
    let mut causes: Vec<_> =
        call.setbacks.iter().map(|setback| format!("{} at {}", setback.code.as_str(), setback.agent)).collect();
    causes.dedup();
    format!("{}{status}{}{}", call.outcome, if causes.is_empty() { "" } else { " after " }, causes.join(", "))
}

/// With `--json`, a sidecar's error is a result like any other, and goes to stdout.
pub fn or_json_error<T>(result: Result<T, reach_client::Error>, as_json: bool) -> anyhow::Result<T> {
    if let (Err(reach_client::Error::Refused(error)), true) = (&result, as_json) {
        json(error)?;
    }
    Ok(result?)
}

pub fn fail(error: &anyhow::Error) -> ExitCode {
    // The reader has seen enough, as in `reach agents | head`.
    if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        eprintln!("error: {}", plain(&format!("{error:#}")));
    }
    ExitCode::FAILURE
}
