// Jobs and sweeps.

import { list } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { agentLink, idLink } from "../lib/links.js";
import { ago, badge, card, chips, elapsed, empty, heading, pager, table } from "../lib/widgets.js";
import { PAGE_SIZE, change, isUnsettled, statusTabs } from "../lib/work.js";

export const commandLine = ({ command }) => [command ?? []].flat().join(" ");
export const jobTitle = (job) => job.name ?? (commandLine(job) || "GPU allocation");
export const variables = (job) => chips(Object.entries(job.variables ?? {}).map((pair) => pair.join("=")));
export const cancelJob = (page, job) => isUnsettled(job.status) && change(page, "Cancel", "jobs", job.job_id, "cancel");

export function placement({ worker, gpus }) {
  return worker && [worker, gpus.length > 0 && h("span.faint", ` GPU ${gpus.join(", ")}`)];
}

export function jobTable(page, jobs) {
  const sweeps = new Set(jobs.map(({ parent_id }) => parent_id));
  const ids = new Set(jobs.map(({ job_id }) => job_id));
  const name = (job) =>
    h(
      "span.branch",
      { "--depth": Number(ids.has(job.parent_id)), title: commandLine(job) },
      jobTitle(job),
      " ",
      sweeps.has(job.job_id) ? h("span.faint", "sweep") : variables(job),
    );
  const columns = [
    { title: "Job", cell: ({ job_id }) => idLink("jobs", job_id) },
    { title: "Name", kind: "tree name", cell: name },
    { title: "Status", cell: ({ status, reason }) => h("span", { title: reason }, badge(status)) },
    { title: "Worker", kind: "optional", cell: placement },
    { title: "From", kind: "optional", cell: ({ sender }) => agentLink(sender) },
    { title: "Took", kind: "number optional", cell: ({ created_at, settled_at }) => elapsed(created_at, settled_at) },
    { title: "Sent", kind: "number faint optional", cell: ({ created_at }) => ago(created_at) },
    { title: "", kind: "actions", cell: (job) => cancelJob(page, job) },
  ];
  return table(columns, jobs, ({ job_id }) => job_id);
}

/** Newest first, and a sweep's jobs under it. The API's order, by last change, would keep moving the rows. */
function grouped(jobs) {
  const family = (job) => job.parent_id ?? job.job_id;
  const values = (job) => Object.values(job.variables ?? {}).join(" ");
  return jobs.toSorted(
    (a, b) =>
      b.created_at.localeCompare(a.created_at) ||
      family(a).localeCompare(family(b)) ||
      values(a).localeCompare(values(b), "en", { numeric: true }),
  );
}

export function jobsView(page) {
  const { place } = page;
  const none = empty(
    "jobs",
    "No jobs to show",
    "With `reach worker` running, submit a command.",
    "reach job submit -- echo hello",
  );

  return {
    load: () => list("jobs", { status: place.query.status, cursor: place.query.cursor, limit: PAGE_SIZE }),
    render: ({ items, cursor }) => [
      heading("Jobs", "Commands and sweeps on the workers' queues", statusTabs(place)),
      card(null, null, items.length ? jobTable(page, grouped(items)) : none, pager(place, cursor)),
    ],
  };
}
