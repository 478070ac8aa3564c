// Recorded calls.

import { list } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { words } from "../lib/format.js";
import { agentLink, idLink } from "../lib/links.js";
import { ago, badge, card, elapsed, empty, heading, pager, table } from "../lib/widgets.js";
import { PAGE_SIZE, change, isUnsettled, statusTabs } from "../lib/work.js";

export function taskAction(page, { task_id, status }) {
  if (isUnsettled(status)) return change(page, "Cancel", "tasks", task_id, "cancel");
  return status !== "succeeded" && change(page, "Retry", "tasks", task_id, "retry");
}

export function tasksView(page) {
  const { place } = page;
  const columns = [
    { title: "Task", cell: ({ task_id }) => idLink("tasks", task_id) },
    { title: "From", kind: "optional", cell: ({ sender }) => agentLink(sender) },
    { title: "To", kind: "name", cell: ({ agent }) => agentLink(agent) },
    { title: "Capability", kind: "optional", cell: ({ capability }) => capability },
    {
      title: "Status",
      cell: ({ status, error }) => [
        badge(status),
        status === "failed" && error && h("span.faint.optional", " ", words(error.code)),
      ],
    },
    { title: "Runs", kind: "number optional", cell: ({ attempts }) => attempts },
    { title: "Took", kind: "number optional", cell: ({ created_at, settled_at }) => elapsed(created_at, settled_at) },
    { title: "Sent", kind: "number faint optional", cell: ({ created_at }) => ago(created_at) },
    { title: "", kind: "actions", cell: (task) => taskAction(page, task) },
  ];
  const none = empty(
    "tasks",
    "No tasks to show",
    "An async call, or a call with a key, is stored as a task.",
    "reach call --async AGENT '{}'",
  );

  return {
    load: () => list("tasks", { status: place.query.status, cursor: place.query.cursor, limit: PAGE_SIZE }),
    render: ({ items, cursor }) => [
      heading("Tasks", "Unsettled first, then the newest", statusTabs(place)),
      card(null, null, items.length ? table(columns, items, ({ task_id }) => task_id) : none, pager(place, cursor)),
    ],
  };
}
