/** Repeating requests while the sidecar or its broker restarts. */

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { ReachError } from "./errors.js";
import type { Request, Sidecar } from "./sidecar.js";
import type { Keyed, Stream } from "./types.js";

const RESTART_GRACE_MS = 15_000;
const PAUSE_MS = 200;

export function isOutage(error: unknown): error is ReachError {
  if (!(error instanceof ReachError)) return false;
  if (error.code === "connection_lost") return error.retryable;
  return ["no_sidecar", "cut_off", "broker_unavailable"].includes(error.code);
}

/** The patience of one operation. */
export class Outage {
  #since: number | undefined;
  #lastFailure = -Infinity;

  constructor(
    private readonly sidecar: Sidecar,
    private readonly signal: AbortSignal | undefined,
    private readonly graceMs = RESTART_GRACE_MS,
  ) {}

  /** Resolves when it is time to try again, or throws the error if that is no use. */
  async bear(error: unknown): Promise<void> {
    const now = performance.now();
    // A request that lasted this long had a sidecar, so its failure begins another outage.
    if (now - this.#lastFailure > RESTART_GRACE_MS) this.end();
    this.#lastFailure = now;
    this.#since ??= now;
    if (!isOutage(error) || !this.sidecar.wasReached || now - this.#since >= this.graceMs) throw error;
    await sleep(PAUSE_MS, undefined, { signal: this.signal }).catch(() => Promise.reject(this.signal?.reason));
  }

  end(): void {
    this.#since = undefined;
  }

  async repeat<T>(attempt: () => Promise<T>): Promise<T> {
    for (;;) {
      try {
        return await attempt();
      } catch (error) {
        await this.bear(error);
      }
    }
  }

  /** `rest` must go on from where its last stream broke off. */
  async *resume<T>(rest: () => AsyncIterable<T>): Stream<T> {
    for (;;) {
      try {
        for await (const item of rest()) {
          this.end();
          yield item;
        }
        return;
      } catch (error) {
        await this.bear(error);
      }
    }
  }
}

/** For requests that do no harm when they arrive twice. */
export function fetchAcrossRestarts<T>(sidecar: Sidecar, request: Request): Promise<T> {
  return new Outage(sidecar, request.signal).repeat(() => sidecar.json<T>(request));
}

export function keyOf({ request_id }: Keyed): string | undefined {
  return request_id === null ? undefined : request_id ?? randomUUID();
}

/** With a key, a request may be repeated. */
export class KeyedOutage extends Outage {
  #mayHaveArrived = false;

  constructor(sidecar: Sidecar, signal: AbortSignal | undefined, private readonly key: string | undefined) {
    super(sidecar, signal);
  }

  override async bear(error: unknown): Promise<void> {
    if (this.key === undefined || !(error instanceof ReachError)) throw error;
    Object.assign(error, { request_id: this.key });
    if (isOutage(error)) {
      // The last try's refused connection says nothing about the tries before it.
      this.#mayHaveArrived ||= error.delivered !== "no";
      Object.assign(error, { retryable: true, delivered: this.#mayHaveArrived ? "unknown" : "no" });
    }
    await super.bear(error);
  }
}
