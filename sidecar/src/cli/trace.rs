//! `reach trace`

use std::process::ExitCode;

use clap::builder::FalseyValueParser;
use foldhash::{HashMap, HashSet};
use reach_schemas::{AgentId, CallEntry, Trace as Tree, TraceId, TraceQuery};

use super::{
    options::{ClientOptions, Place},
    output,
};

#[derive(clap::Args)]
pub struct Trace {
    /// The trace_id of a reply or an error, or from `reach calls`
    id: TraceId,
    /// Stop every call, task and job of the tree
    #[arg(long, env = "REACH_CANCEL", value_parser = FalseyValueParser::new())]
    cancel: bool,
    /// Whose trace is meant, when several callers chose this id: an agent, `operator` or `anonymous`
    #[arg(long, env = "REACH_TRACE_SENDER", value_name = "ID")]
    sender: Option<AgentId>,
    #[command(flatten)]
    client: ClientOptions,
}

impl Trace {
    pub async fn run(self, place: &Place) -> anyhow::Result<ExitCode> {
        let client = self.client.client(place)?;
        let query = TraceQuery { sender: self.sender };
        let tree = match self.cancel {
            true => client.cancel_trace_of(&self.id, &query).await,
            false => client.trace_of(&self.id, &query).await,
        };
        let tree = output::or_json_error(tree, self.client.json)?;
        if self.client.json { output::json(&tree) } else { print(&tree) }.map(|()| ExitCode::SUCCESS)
    }
}

fn print(tree: &Tree) -> anyhow::Result<()> {
    let known: HashSet<_> = tree.calls.iter().map(|call| &call.call_id).collect();
    let mut children = HashMap::<_, Vec<&CallEntry>>::default();
    for call in &tree.calls {
        children.entry(call.parent_id.as_ref().filter(|parent| known.contains(parent))).or_default().push(call);
    }
    // Depth first, without recursion: callbacks can make a tree as deep as it is large.
    let (mut rows, mut to_do) =
        (Vec::new(), Vec::from_iter(children.remove(&None).into_iter().flatten().rev().map(|root| (root, 0))));
    while let Some((call, depth)) = to_do.pop() {
        let start = tree
            .calls
            .first()
            .and_then(|first| call.started_at.0.duration_since(first.started_at.0).ok())
            .unwrap_or_default();
        let target = call.job_id.map_or(output::or_dash(call.agent.as_ref()), |id| format!("job {id}"));
        let name = format!("{}{} → {target}", "  ".repeat(depth.min(16)), call.sender);
        let (start, took) = (format!("+{} ms", start.as_millis()), output::milliseconds(call.duration_ms));
        rows.push([name, output::or_dash(call.capability.as_ref()), start, took, output::outcome(call)]);
        to_do.extend(children.remove(&Some(&call.call_id)).into_iter().flatten().rev().map(|child| (child, depth + 1)));
    }
    output::table(["CALL", "CAPABILITY", "START", "TOOK", "OUTCOME"], rows.into_iter(), "No calls.")?;
    if tree.cancelled { output::line("This tree is cancelled.") } else { Ok(()) }
}
