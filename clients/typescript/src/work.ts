/** What tasks and jobs share: they outlive the sidecar, so waiting for them does too. */

import { fetchAcrossRestarts, isOutage, Outage } from "./outage.js";
import type { Sidecar } from "./sidecar.js";
import type { Abortable, Stream, Work } from "./types.js";

const LONG_POLL_SECONDS = 30;
const SLACK_SECONDS = 10;

export interface WaitOptions extends Abortable {
  /** Seconds. Default: no limit. */
  timeout?: number;
}

export function isSettled({ status }: Work): boolean {
  return status !== "queued" && status !== "running";
}

/** The work once it has settled, or as it was last seen when the time is up. */
export async function waitFor<T extends Work>(sidecar: Sidecar, path: string, options: WaitOptions): Promise<T> {
  const { signal, timeout = Infinity } = options;
  const deadline = performance.now() / 1000 + timeout;
  const secondsLeft = () => Math.max(deadline - performance.now() / 1000, 0);
  const outage = new Outage(sidecar, signal, Infinity);
  let work: T | undefined;
  do {
    const wait = Math.min(secondsLeft(), LONG_POLL_SECONDS);
    const query = { wait: wait.toFixed(3) };
    try {
      work = await sidecar.json<T>({ method: "GET", path, query, signal, silence: wait + SLACK_SECONDS });
    } catch (error) {
      if (secondsLeft() > 0) await outage.bear(error);
      else if (!work || !isOutage(error)) throw error;
    }
  } while (!work || (!isSettled(work) && secondsLeft() > 0));
  return work;
}

/** The entries under `name` in every page of a list. */
export async function* list<T>(sidecar: Sidecar, name: "tasks" | "jobs", options: Abortable): Stream<T> {
  const { signal, ...filters } = options;
  type Page = Record<typeof name, T[]> & { next_cursor: string | null };
  let cursor: string | null = null;
  do {
    const query: object = { ...filters, cursor };
    const page = await fetchAcrossRestarts<Page>(sidecar, { method: "GET", path: `/v1/${name}`, query, signal });
    yield* page[name];
    cursor = page.next_cursor;
  } while (cursor);
}
