// Workers, and the cards on each of their machines.

import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { bytes, count, plural } from "../lib/format.js";
import { idLink } from "../lib/links.js";
import { badge, card, chips, empty, heading, meter, toneOf } from "../lib/widgets.js";

const MIB = 2 ** 20;

function gpu({ device_id, uuid, model, state, job_id, memory_total_mib: total, memory_free_mib: free }) {
  const isMeasured = total > 0 && free != null;
  return h(
    "li.gpu",
    { key: uuid, "data-tone": toneOf(state) },
    h("div", h("b", `GPU ${device_id}`), badge(state)),
    h("p", { title: model }, model),
    meter(isMeasured ? 1 - free / total : 0, toneOf(state)),
    h(
      "div",
      h("small", isMeasured ? `${bytes(free * MIB)} free of ${bytes(total * MIB)}` : "Memory unknown"),
      job_id && idLink("jobs", job_id),
    ),
  );
}

function site({ host, sandboxes, reachable, gpus, gpu_warning, paused = [] }) {
  return h(
    "div.site",
    { key: host },
    h("h3", host ?? "Its own machine", chips(sandboxes), !reachable && badge("unreachable")),
    paused.map(({ part, name, reason }) => h("p", badge("paused"), ` ${part} ${name ?? ""}: ${reason}`)),
    gpu_warning && h("p", gpu_warning),
    gpus.length ? h("ul", gpus.map(gpu)) : h("p.faint", "No GPUs"),
  );
}

function worker({ name, queues, slots, running, draining, sites }) {
  const about = [
    h(
      "span.faint",
      `${queues.length > 1 ? "Queues" : "Queue"} ${queues.join(", ")}`,
      ` · ${count(running)} of ${plural(slots, "slot")} in use`,
    ),
    meter(running / slots, "active"),
  ];
  return h("div", { key: name }, card([name, draining && badge("draining")], about, sites.map(site)));
}

function render({ workers }) {
  const cards = workers.flatMap(({ sites }) => sites).flatMap(({ gpus }) => gpus);
  const free = cards.filter(({ state }) => state === "free");
  return [
    heading(
      "GPUs",
      `${count(free.length)} of ${plural(cards.length, "card")} free, at ${plural(workers.length, "worker")}`,
    ),
    workers.length
      ? workers.map(worker)
      : card(
          null,
          null,
          empty("gpus", "No workers yet", "Start one on each machine that should run jobs.", "reach worker"),
        ),
  ];
}

export const gpusView = () => ({ load: () => get("/v1/workers"), render });
