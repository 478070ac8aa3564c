// One task, with its reply or error.

import { get, path } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { errorBox } from "../lib/errors.js";
import { agentLink, idLink } from "../lib/links.js";
import { ago, badge, card, elapsed, facts, heading, replyBlock, table } from "../lib/widgets.js";
import { taskAction } from "./tasks.js";

const SETBACK_COLUMNS = [
  { title: "Run", kind: "narrow", cell: ({ attempt }) => attempt },
  { title: "Agent", cell: ({ agent }) => agentLink(agent) },
  { title: "Cause", cell: ({ code }) => badge(code) },
];

export function taskView(page) {
  const { id } = page.place;
  let known;

  async function load() {
    // A reply can be large, and never changes.
    if (known?.status !== "succeeded") known = await get(path`/v1/tasks/${id}`, {}, { exact: true });
    return known;
  }

  const render = (task) => [
    heading(["Task", badge(task.status)], h("span.id", id), taskAction(page, task)),
    card(
      null,
      null,
      facts({
        From: agentLink(task.sender),
        To: agentLink(task.agent),
        Capability: task.capability,
        Sent: ago(task.created_at),
        Took: elapsed(task.created_at, task.settled_at),
        Runs: task.attempts,
        Trace: idLink("traces", task.trace_id),
        Key: h("span.id", task.request_id),
      }),
    ),
    task.error && errorBox(task.error),
    task.status === "succeeded" && card("Reply", null, replyBlock(task)),
    task.setbacks?.length > 0 &&
      card(
        "Runs that were cut short",
        null,
        table(SETBACK_COLUMNS, task.setbacks, () => null),
      ),
  ];

  return { load, render };
}
