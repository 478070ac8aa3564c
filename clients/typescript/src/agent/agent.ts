/** An agent's life: listen, join, serve, leave. */

import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { Client } from "../client.js";
import { type ClientOptions, Sidecar } from "../sidecar.js";
import type { Abortable, CapabilityFields, ManifestFields } from "../types.js";
import { Dispatcher, type Handler, type ResultHandler } from "./dispatch.js";
import { Lease } from "./lease.js";
import { Listener } from "./listener.js";

const STOP_SIGNALS = ["SIGTERM", "SIGINT"];

export interface AgentOptions extends ManifestFields, Pick<ClientOptions, "url" | "token" | "caFile"> {
  /** Seconds that stopping waits for calls in progress. Default: 30. */
  shutdown_timeout?: number;
  /** Gets what callers are not shown: failed handlers and trouble with the sidecar. Default: `console.error`. */
  log?: (message: string, error?: unknown) => void;
}

export class Agent {
  readonly id: string;
  /** Calls as this agent, also outside its handlers. */
  readonly client: Client;
  readonly #sidecar: Sidecar;
  readonly #dispatcher: Dispatcher;
  readonly #manifest: ManifestFields;
  readonly #shutdownTimeout: number;
  readonly #log: (message: string, error?: unknown) => void;
  /** Set by `reach run`, which registers the agent itself, from its manifest file. */
  readonly #givenPort: number | undefined;
  #life: { stopping: AbortController; ended: Promise<void> } | undefined;

  constructor(id: string, { url, token, caFile, shutdown_timeout = 30, log, ...manifest }: AgentOptions = {}) {
    const { PORT, REACH_AGENT_ID } = process.env;
    const given = PORT && REACH_AGENT_ID ? { port: Number(PORT), id: REACH_AGENT_ID } : undefined;
    this.id = given?.id ?? id;
    this.#givenPort = given?.port;
    this.#manifest = manifest;
    this.#shutdownTimeout = shutdown_timeout;
    this.#log = log ?? ((message, error = "") => console.error("%s: %s", this.id, message, error));
    this.client = new Client({ url, token, caFile, sender: this.id });
    this.#sidecar = new Sidecar({ url, token, caFile, sender: this.id });
    this.#dispatcher = new Dispatcher(this.#sidecar, this.#log);
  }

  capability<Payload>(name: string, handler: Handler<Payload>): this;
  capability<Payload>(name: string, fields: CapabilityFields, handler: Handler<Payload>): this;
  capability(name: string, ...rest: [Handler<never>] | [CapabilityFields, Handler<never>]): this {
    if (this.#life) throw new Error("Add capabilities before the agent starts.");
    const [fields, handler] = rest.length === 1 ? [{}, rest[0]] : rest;
    this.#dispatcher.add(name, fields, handler as Handler<unknown>);
    return this;
  }

  /** Receives the settled tasks and jobs that this agent submitted with `callback: true`. */
  onResult(handler: ResultHandler): this {
    this.#dispatcher.onResult = handler;
    return this;
  }

  /** Serves until SIGTERM, SIGINT, `signal` or `stop()`, and resolves when its calls have finished. */
  async run({ signal }: Abortable = {}): Promise<void> {
    if (signal?.aborted) return;
    const ended = this.#begin(() => {});
    const unlisten = () => {
      STOP_SIGNALS.forEach((name) => process.off(name, stop));
      signal?.removeEventListener("abort", stop);
    };
    // With the listeners gone, a second signal ends the process.
    const stop = () => {
      unlisten();
      this.#life?.stopping.abort();
    };
    STOP_SIGNALS.forEach((name) => process.on(name, stop));
    signal?.addEventListener("abort", stop);
    await ended.finally(unlisten);
  }

  /** Resolves once the agent can be called, and leaves signals to the program. */
  start(): Promise<void> {
    return new Promise((resolve, reject) => {
      this.#begin(resolve).then(() => reject(new Error("The agent was stopped before it had joined.")), reject);
    });
  }

  /** Leaves the mesh, and resolves when the calls in progress have finished. */
  async stop(): Promise<void> {
    this.#life?.stopping.abort();
    // A failure to join is for `start` or `run` to report.
    await this.#life?.ended.catch(() => {});
  }

  #begin(onReady: () => void): Promise<void> {
    if (this.#life) throw new Error("The agent is already running.");
    const stopping = new AbortController();
    const ended = this.#live(onReady, stopping.signal).finally(() => (this.#life = undefined));
    this.#life = { stopping, ended };
    return ended;
  }

  async #live(onReady: () => void, stopping: AbortSignal): Promise<void> {
    const stopped = once(stopping, "abort");
    const secret = process.env["REACH_AGENT_SECRET"] || randomBytes(32).toString("hex");
    const listener = new Listener(secret, (request, response) => this.#dispatcher.serve(request, response));
    const port = await listener.open(this.#givenPort ?? 0);
    try {
      if (this.#givenPort === undefined) {
        const endpoint = `http://127.0.0.1:${port}/`;
        const manifest = { ...this.#manifest, id: this.id, endpoint, secret, capabilities: this.#dispatcher.offers() };
        await new Lease(this.#sidecar, manifest, this.#log).hold(onReady, stopping);
      } else {
        onReady();
        await stopped;
      }
    } finally {
      await listener.close(this.#shutdownTimeout);
    }
  }
}
