// What tasks, jobs and the calls of a tree share.

import { path, post } from "./api.js";
import { tabs } from "./widgets.js";

export const PAGE_SIZE = 50;

export const isUnsettled = (state) => state === "queued" || state === "running";

export function statusTabs(place) {
  const choices = {
    All: "",
    Queued: "queued",
    Running: "running",
    Succeeded: "succeeded",
    Failed: "failed",
    Cancelled: "cancelled",
  };
  return tabs(place, "status", choices);
}

/** A button that posts to a route such as /v1/tasks/ID/cancel. A viewer gets none. */
export function change(page, label, kind, id, verb, query) {
  const route = path`/v1/${kind}/${id}/${verb}`;
  return !page.app.isReadOnly() && page.action(label, route, () => post(route, { query }));
}
