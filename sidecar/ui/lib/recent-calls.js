// The latest calls of a period, kept current by fetching only what is new.

import { list, now } from "./api.js";

const MOST_FETCHED = 1000;
const MOST_KEPT = 5000;
// Sidecars write their entries in batches, so one can turn up late.
const OVERLAP_MS = 5000;

export const isFailure = ({ outcome }) => outcome !== "ok" && outcome !== "cancelled";

export class RecentCalls {
  /** Last ended first, each with `ended` in ms. */
  calls = [];
  #updated = -Infinity;

  constructor(periodMs) {
    this.periodMs = periodMs;
  }

  async update() {
    const asked = now();
    const since = Math.ceil(Math.min(asked - this.#updated + OVERLAP_MS, this.periodMs) / 1000);
    const { items, cursor } = await list("calls", { since: `${since}s`, limit: MOST_FETCHED });
    const fresh = items.map((call) => ({ ...call, ended: Date.parse(call.started_at) + call.duration_ms }));
    const known = new Map(this.calls.map((call) => [call.call_id, call]));
    // Older calls beyond a gap would make the rates look lower than they are.
    if (cursor && !fresh.some((call) => known.has(call.call_id))) known.clear();
    for (const call of fresh) known.set(call.call_id, call);
    this.calls = [...known.values()]
      .filter((call) => call.ended >= asked - this.periodMs)
      .sort((a, b) => b.ended - a.ended)
      .slice(0, MOST_KEPT);
    this.#updated = asked;
  }
}
