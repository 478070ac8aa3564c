// A tree of calls and jobs, as a waterfall.

import { get, now, path } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, duration } from "../lib/format.js";
import { address, idLink } from "../lib/links.js";
import { isFailure } from "../lib/recent-calls.js";
import { ago, badge, card, facts, heading, table, toneOf } from "../lib/widgets.js";
import { change, isUnsettled } from "../lib/work.js";
import { receiver, sender } from "./calls.js";

const MOST_ROWS = 2000;
// How the API refuses an id under which several callers each have a trace.
const AMBIGUOUS = /^(?<total>\d+) callers .*: (?<names>.+)\.$/;

/** Each call comes right after its parent, with its `depth`, and its `start` and `length` in ms. */
function inTreeOrder(calls) {
  const ids = new Set(calls.map(({ call_id }) => call_id));
  const children = Map.groupBy(calls, ({ parent_id }) => (ids.has(parent_id) ? parent_id : null));
  const below = (parent, depth) =>
    (children.get(parent) ?? []).flatMap((call) => {
      const start = Date.parse(call.started_at);
      return [
        { ...call, depth, start, length: call.duration_ms ?? Math.max(now() - start, 0) },
        ...below(call.call_id, depth + 1),
      ];
    });
  return below(null, 0);
}

function name(call) {
  return h(
    "span.branch",
    { "--depth": call.depth },
    call.depth === 0 && h("span.faint", sender(call), " → "),
    receiver(call),
    h("span.faint", " ", call.capability),
    call.setbacks.length > 0 &&
      h(
        "abbr",
        { title: call.setbacks.map(({ agent, code }) => `${agent}: ${code}`).join("\n") },
        `↻${call.setbacks.length}`,
      ),
  );
}

function waterfall(rows, first, total) {
  const bar = ({ start, length, outcome }) =>
    h("span.span", {
      "--from": (start - first) / total,
      "--share": length / total,
      "data-tone": toneOf(outcome),
      title: `Starts at +${duration(start - first)}`,
    });
  const columns = [
    { title: "Call", kind: "tree", cell: name },
    {
      title: h(
        "span.axis",
        [0, 0.5, 1].map((share) => h("span", duration(total * share))),
      ),
      kind: "timeline",
      cell: bar,
    },
    { title: "Took", kind: "number", cell: ({ length }) => duration(length) },
    { title: "Outcome", cell: ({ outcome }) => badge(outcome) },
    { title: "Task", kind: "optional", cell: ({ task_id }) => task_id && idLink("tasks", task_id) },
  ];
  return [
    table(columns, rows.slice(0, MOST_ROWS), ({ call_id }) => call_id),
    rows.length > MOST_ROWS && h("footer", `These are the first ${count(MOST_ROWS)}.`),
  ];
}

/** Throws any other error again. */
function sendersIn(error) {
  const found = error.code === "bad_request" && error.message.match(AMBIGUOUS);
  if (!found) throw error;
  return { senders: found.groups.names.split(", "), total: Number(found.groups.total) };
}

function senderChoice(id, { senders, total }) {
  const link = (owner) => h("a", { href: address("traces", id, { sender: owner }) }, owner);
  return [
    heading("Call tree", h("span.id", id)),
    card(
      `${count(total)} callers chose this id`,
      h("span.faint", "Each has a trace of their own"),
      table([{ title: "Sender", cell: link }], senders, (owner) => owner),
      total > senders.length &&
        h(
          "footer",
          `These are the first ${count(senders.length)}. For another, end the address with`,
          h("code", "?sender=NAME"),
        ),
    ),
  ];
}

export function traceView(page) {
  const { id } = page.place;
  const query = { sender: page.place.query.sender };

  const load = () =>
    get(path`/v1/traces/${id}`, query).then(
      ({ calls, cancelled }) => ({ cancelled, rows: inTreeOrder(calls) }),
      sendersIn,
    );

  function tree({ rows, cancelled }) {
    const first = rows.reduce((least, { start }) => Math.min(least, start), Infinity);
    const total = rows.reduce((most, { start, length }) => Math.max(most, start - first + length), 0.1);
    const [unsettled, settled] = [true, false].map((wanted) =>
      rows.filter(({ outcome }) => isUnsettled(outcome) === wanted),
    );
    return [
      heading(
        ["Call tree", cancelled && badge("cancelled")],
        [h("span.id", id), query.sender && ` from ${query.sender}`],
        unsettled.length > 0 && !cancelled && change(page, "Cancel tree", "traces", id, "cancel", query),
      ),
      card(
        null,
        null,
        facts({
          Started: ago(rows[0].started_at),
          Took: duration(total),
          "Calls and jobs": count(rows.length),
          "Under way": count(unsettled.length),
          Failed: count(settled.filter(isFailure).length),
        }),
      ),
      card(null, null, waterfall(rows, first, total)),
    ];
  }

  return { load, render: (loaded) => (loaded.senders ? senderChoice(id, loaded) : tree(loaded)) };
}
