// The call log.

import { list } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { duration, shortId } from "../lib/format.js";
import { address, agentLink, idLink, isAgent } from "../lib/links.js";
import { ago, badge, card, empty, heading, pager, table, tabs } from "../lib/widgets.js";
import { PAGE_SIZE } from "../lib/work.js";

export const noCalls = () =>
  empty("calls", "No calls to show", "Call an agent from the Try view, or from a terminal.", "reach call AGENT '{}'");

export function sender(call) {
  const isClaimed = !call.sender_verified && isAgent(call.sender);
  return [agentLink(call.sender), isClaimed && h("abbr", { title: "No token backs this name" }, "?")];
}

export function receiver({ kind, job_id, agent }) {
  return kind === "job" ? h("a", { href: address("jobs", job_id) }, `job ${shortId(job_id)}`) : agentLink(agent);
}

const COLUMNS = [
  { title: "Trace", cell: ({ trace_id }) => idLink("traces", trace_id) },
  { title: "From", kind: "optional", cell: sender },
  { title: "To", kind: "name", cell: receiver },
  { title: "Capability", kind: "optional", cell: ({ capability }) => capability },
  { title: "Outcome", cell: ({ outcome }) => badge(outcome) },
  { title: "Took", kind: "number", cell: ({ duration_ms }) => duration(duration_ms) },
  { title: "Started", kind: "number faint optional", cell: ({ started_at }) => ago(started_at) },
];

export const callTable = (calls) => table(COLUMNS, calls, ({ call_id, started_at }) => `${call_id} ${started_at}`);

export function callsView({ place }) {
  const { failed, agent, cursor } = place.query;
  let shown;

  async function load() {
    // On a busy mesh, each refresh replaces every row.
    if (!shown || scrollY === 0) shown = await list("calls", { failed, agent, cursor, limit: PAGE_SIZE });
    return shown;
  }

  const render = (calls) => [
    heading(
      "Calls",
      agent ? ["To ", agentLink(agent), ", newest first"] : "Newest first. Scrolling down holds the list still.",
      tabs(place, "failed", { All: "", Failed: "true" }),
    ),
    card(null, null, calls.items.length ? callTable(calls.items) : noCalls(), pager(place, calls.cursor)),
  ];

  return { load, render };
}
