// One job or sweep, with its live log, artifacts and attempts.

import { get, path } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { download } from "../lib/download.js";
import { bytes, count, plural } from "../lib/format.js";
import { agentLink, idLink } from "../lib/links.js";
import { LogFollower } from "../lib/log-follower.js";
import { ago, badge, card, elapsed, facts, heading, table, toneOf, valueBlock } from "../lib/widgets.js";
import { isUnsettled } from "../lib/work.js";
import { cancelJob, commandLine, jobTable, jobTitle, placement, variables } from "./jobs.js";

const MOST_ARTIFACTS = 500;

const ATTEMPT_COLUMNS = [
  { title: "Attempt", kind: "narrow", cell: ({ attempt }) => attempt },
  { title: "Worker", cell: placement },
  { title: "Sandbox", cell: ({ sandbox, host }) => [sandbox, host && ` on ${host}`] },
  { title: "Outcome", cell: ({ outcome }) => badge(outcome ?? "running") },
  { title: "Exit code", kind: "number", cell: ({ exit_code }) => exit_code },
  { title: "Took", kind: "number", cell: ({ started_at, ended_at }) => elapsed(started_at, ended_at) },
];

const settled = (jobs) => jobs.filter(({ status }) => !isUnsettled(status));

function sweepProgress(jobs) {
  return [
    h("span.faint", `${count(settled(jobs).length)} of ${count(jobs.length)} settled`),
    h(
      "span.progress",
      jobs.map(({ status }) => h("i", { "data-tone": toneOf(status) })),
    ),
  ];
}

export function jobView(page) {
  const { id } = page.place;
  const route = path`/v1/jobs/${id}`;
  const log = new LogFollower(id);
  let known;
  let [artifacts, listedFor] = [[], 0];

  async function load() {
    const { signal } = page;
    if (!known || isUnsettled(known.status)) known = await get(route);
    log.follow(signal);
    // Artifacts are stored as a job settles, which a sweep's jobs do one by one.
    const parts = settled([known, ...(known.jobs ?? [])]).length;
    if (parts !== listedFor) [{ artifacts }, listedFor] = [await get(`${route}/artifacts`), parts];
    return known;
  }

  const saver = (label, name, from) => page.action(label, from, () => download(name, from));

  function artifactCard() {
    const fetcher = (file) =>
      saver(
        "Download",
        file.split("/").at(-1),
        `${route}/artifacts/${file.split("/").map(encodeURIComponent).join("/")}`,
      );
    const columns = [
      { title: "Path", kind: "prose", cell: (artifact) => h("span.id", artifact.path) },
      { title: "Size", kind: "number", cell: ({ size }) => bytes(size) },
      {
        title: "",
        kind: "actions",
        cell: (artifact) => (artifact.left_at ? `Left at ${artifact.left_at}` : fetcher(artifact.path)),
      },
    ];
    return card(
      "Artifacts",
      h("span.faint", plural(artifacts.length, "file")),
      table(columns, artifacts.slice(0, MOST_ARTIFACTS), (artifact) => artifact.path),
      artifacts.length > MOST_ARTIFACTS &&
        h("footer", `These are the first ${MOST_ARTIFACTS}. For all:`, h("code", `reach job get ${id}`)),
    );
  }

  const render = (job) => [
    heading([h("span", jobTitle(job)), badge(job.status), variables(job)], h("span.id", id), cancelJob(page, job)),
    card(
      null,
      null,
      facts({
        From: agentLink(job.sender),
        Queue: job.queue,
        Worker: placement(job),
        Sent: ago(job.created_at),
        Took: elapsed(job.created_at, job.settled_at),
        "Exit code": job.exit_code,
        Sweep: job.parent_id && idLink("jobs", job.parent_id),
        Trace: idLink("traces", job.trace_id),
      }),
      job.reason && h("p.note", job.reason),
      job.command && h("pre.block.command", { tabindex: 0 }, commandLine(job)),
    ),
    job.jobs?.length > 0 && card("Jobs of this sweep", sweepProgress(job.jobs), jobTable(page, job.jobs)),
    card(
      "Log",
      [log.screen.isCut && h("span.faint", "Only the end is shown."), saver("Download log", `${id}.log`, log.route)],
      log.screen.element,
    ),
    artifacts.length > 0 && artifactCard(),
    job.attempts.length > 0 &&
      card(
        "Attempts",
        null,
        table(ATTEMPT_COLUMNS, job.attempts, ({ attempt }) => attempt),
        job.attempts.map(
          ({ attempt, diff }) => diff && h("details", h("summary", `Auto-fix of attempt ${attempt}`), valueBlock(diff)),
        ),
      ),
  ];

  return { load, render };
}
