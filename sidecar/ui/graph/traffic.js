// Sums calls up into a graph of who calls whom.

import { isFailure } from "../lib/recent-calls.js";

const MOST_NODES = 36;
const MOST_EDGES = 90;
// What is on show gives way only to something clearly busier, so that the picture does not flicker.
const INCUMBENT_BONUS = 1.5;

/** The node that stands for all workers. No agent can have this id. */
export const JOBS = "(jobs)";

function tally(map, id, fields, call) {
  if (!map.has(id)) map.set(id, { id, calls: 0, failures: 0, ...fields });
  const entry = map.get(id);
  entry.calls++;
  entry.failures += isFailure(call);
}

/** `calls` come newest first, and `before` is the result that is on show. */
export function traffic(calls, before) {
  const [edges, received, sent] = [new Map(), new Map(), new Map()];
  for (const call of calls) {
    const [from, to] = [call.sender, call.kind === "job" ? JOBS : call.agent];
    if (!to) continue;
    tally(edges, `${from} → ${to}`, { from, to, latest: call }, call);
    tally(received, to, {}, call);
    tally(sent, from, {}, call);
  }
  const shown = new Set(before?.edges.map(({ id }) => id));
  const weight = (edge) => edge.calls * (shown.has(edge.id) ? INCUMBENT_BONUS : 1);
  const [ids, kept] = [new Set(), []];
  for (const edge of [...edges.values()].sort((a, b) => weight(b) - weight(a) || byId(a, b))) {
    const added = [edge.from, edge.to].filter((id) => !ids.has(id));
    if (ids.size + added.length > MOST_NODES || kept.length === MOST_EDGES) continue;
    added.forEach((id) => ids.add(id));
    kept.push(edge);
  }
  return {
    nodes: [...ids].map((id) => received.get(id) ?? { ...sent.get(id), onlySends: true }).sort(byId),
    edges: kept.sort(byId),
    isPartial: kept.length < edges.size,
  };
}

const byId = (a, b) => a.id.localeCompare(b.id, "en");
