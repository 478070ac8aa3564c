/** Staying registered. */

import { setTimeout as sleep } from "node:timers/promises";
import { encode } from "../body.js";
import { ReachError } from "../errors.js";
import { isOutage } from "../outage.js";
import { route, type Sidecar } from "../sidecar.js";

/** A heartbeat is also how a lost lease is found out, so even a long lease gets them often. */
const LONGEST_PAUSE_SECONDS = 10;
const RETRY_SECONDS = 0.25;
const SILENCE_SECONDS = 10;

export class Lease {
  #granted: { lease_id: string; expires_in: number } | undefined;

  constructor(
    private readonly sidecar: Sidecar,
    private readonly manifest: { id: string },
    private readonly log: (message: string, error?: unknown) => void,
  ) {}

  /** Registers, renews until `stopping`, and leaves. Only a refusal of the first registration is thrown. */
  async hold(onJoined: () => void, stopping: AbortSignal): Promise<void> {
    let hasJoined = false;
    let lastTrouble: string | undefined;
    while (!stopping.aborted) {
      let pause = RETRY_SECONDS;
      try {
        pause = Math.min((await this.#renew()) / 3, LONGEST_PAUSE_SECONDS);
        if (!hasJoined) onJoined();
        [hasJoined, lastTrouble] = [true, undefined];
      } catch (error) {
        const isPassing = isOutage(error) || (error instanceof ReachError && error.retryable);
        if (!hasJoined && !isPassing) throw error;
        if (!isPassing) pause = LONGEST_PAUSE_SECONDS;
        const { message } = error as Error;
        if (message !== lastTrouble) this.log(`${message} Trying again.`);
        lastTrouble = message;
      }
      await sleep(pause * 1000, undefined, { signal: stopping }).catch(() => {});
    }
    await this.#leave();
  }

  /** Returns the lease's length. Stopping does not abort it, which could leave a lease whose id nobody knows. */
  async #renew(): Promise<number> {
    try {
      if (this.#granted) await this.#tell("POST", route`/v1/agents/${this.manifest.id}/heartbeat`);
    } catch (error) {
      if (!(error instanceof ReachError && ["agent_not_found", "agent_expired"].includes(error.code))) throw error;
      this.#granted = undefined;
    }
    this.#granted ??= await this.sidecar.json<{ lease_id: string; expires_in: number }>({
      method: "POST",
      path: "/v1/register",
      body: encode(this.manifest),
      silence: SILENCE_SECONDS,
    });
    return this.#granted.expires_in;
  }

  async #leave(): Promise<void> {
    try {
      if (this.#granted) await this.#tell("DELETE", route`/v1/agents/${this.manifest.id}`);
    } catch (error) {
      this.log(`Could not leave, so the lease will run out by itself. ${(error as Error).message}`);
    }
  }

  #tell(method: "POST" | "DELETE", path: string): Promise<unknown> {
    return this.sidecar.json({ method, path, query: { lease_id: this.#granted?.lease_id }, silence: SILENCE_SECONDS });
  }
}
