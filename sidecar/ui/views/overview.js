// The mesh at a glance: key figures, who calls whom, and the latest failures.

import { picture } from "../graph/picture.js";
import { traffic } from "../graph/traffic.js";
import { get, hasSession, now } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { NONE, count, duration, percent, plural, rounded } from "../lib/format.js";
import { address } from "../lib/links.js";
import { RecentCalls, isFailure } from "../lib/recent-calls.js";
import { card, heading, meter, tabs } from "../lib/widgets.js";
import { noAgents } from "./agents.js";
import { callTable, noCalls } from "./calls.js";
import { signInAdvice } from "./sign-in.js";

const PERIODS = new Map([
  ["5m", 300_000],
  ["24h", 86_400_000],
]);
const HOUR = 3_600_000;
const SHORTEST_SPAN_MS = 10_000;
const CARD_BORDERS = 2;
const BARS = 30;
const FAILURES_SHOWN = 5;

export function overviewView(page) {
  const recent = new RecentCalls(PERIODS.get(page.place.query.period) ?? HOUR);
  let graph, lit;

  async function load() {
    const [{ agents }, { gpus }] = await Promise.all([
      get("/v1/agents"),
      hasSession() ? get("/v1/gpus") : {},
      hasSession() && recent.update(),
    ]);
    graph = traffic(recent.calls, graph);
    return { agents, gpus, calls: recent.calls, at: now() };
  }

  function onLight(id) {
    lit = id;
    // Not at once: a node also loses its focus while a redraw removes it.
    requestAnimationFrame(page.app.draw);
  }

  function graphContent({ agents, gpus }) {
    if (!gpus) return signInAdvice();
    if (!graph.edges.length) return agents.length ? noCalls() : noAgents();
    const states = new Map(agents.map(({ agent_id, state }) => [agent_id, state]));
    const room = document.querySelector(".view").clientWidth - CARD_BORDERS;
    return picture(graph, { room, states, lit, onLight });
  }

  function render(data) {
    const failures = data.calls.filter(isFailure).slice(0, FAILURES_SHOWN);
    const title = graph.isPartial ? `Who calls whom: the busiest ${graph.nodes.length}` : "Who calls whom";
    const subtitle = data.calls.length
      ? `From the last ${plural(data.calls.length, "call")}, over ${duration(span(data))}`
      : "Agents, and the calls between them";
    return [
      heading(
        "Overview",
        subtitle,
        data.gpus && tabs(page.place, "period", { "5 min": "5m", "1 hour": "", "24 hours": "24h" }),
      ),
      h("div.tiles", agentTile(data), data.gpus && [callTiles(data), gpuTile(data)]),
      card(title, graph.edges.length > 0 && legend(), graphContent(data)),
      failures.length > 0 &&
        card(
          "Latest failures",
          h("a", { href: address("calls", null, { failed: true }) }, "All failures"),
          callTable(failures),
        ),
    ];
  }

  return { load, render };
}

const span = ({ calls, at }) => Math.max(at - (calls.at(-1)?.ended ?? at), SHORTEST_SPAN_MS);

function legend() {
  const entries = { "No failures": null, "Some fail": "warning", "A quarter or more fail": "bad" };
  return Object.entries(entries).map(([label, tone]) => h("span.legend", { "data-tone": tone }, label));
}

function tile(href, label, value, note, chart) {
  return h("a.tile", { href }, h("span", label), h("p", h("strong", value), h("small", note)), chart);
}

function agentTile({ agents }) {
  const live = agents.filter(({ state }) => state === "live").length;
  const note = live < agents.length && `${count(agents.length - live)} away`;
  return tile(address("agents"), "Live agents", count(live), note, meter(live / (agents.length || 1), "good"));
}

function gpuTile({ gpus }) {
  const taken = gpus.filter(({ state }) => state !== "free").length;
  const [value, note] = gpus.length ? [count(taken), `of ${count(gpus.length)}`] : [NONE, "none found"];
  return tile(address("gpus"), "GPUs in use", value, note, meter(taken / (gpus.length || 1), "active"));
}

/** Of the calls that an agent answered. A job's duration is no latency. */
function latency(calls, share) {
  const times = calls
    .filter(({ kind, outcome }) => kind === "call" && outcome === "ok")
    .map((call) => call.duration_ms);
  return times.sort((a, b) => a - b)[Math.floor(times.length * share)];
}

function callTiles(data) {
  const { calls, at } = data;
  const slices = Array.from({ length: BARS }, () => []);
  const sliceMs = span(data) / BARS;
  for (const call of calls)
    slices[BARS - 1 - Math.min(Math.max(Math.floor((at - call.ended) / sliceMs), 0), BARS - 1)].push(call);
  const bars = (tone, measure) => {
    const values = slices.map((slice) => measure(slice) ?? 0);
    const most = Math.max(...values) || 1;
    return h(
      "span.bars",
      { "data-tone": tone },
      values.map((value) => h("i", { "--share": value / most })),
    );
  };
  const failures = (some) => some.filter(isFailure).length;
  const slow = latency(calls, 0.95);
  return [
    tile(
      address("calls"),
      "Calls a minute",
      rounded((calls.length * 60_000) / span(data)),
      null,
      bars("active", (slice) => slice.length),
    ),
    tile(
      address("calls", null, { failed: true }),
      "Success",
      percent(calls.length ? 1 - failures(calls) / calls.length : null),
      failures(calls) > 0 && `${count(failures(calls))} failed`,
      bars("bad", failures),
    ),
    tile(
      address("agents"),
      "Median latency",
      duration(latency(calls, 0.5)),
      slow != null && `p95 ${duration(slow)}`,
      bars("quiet", (slice) => latency(slice, 0.5)),
    ),
  ];
}
