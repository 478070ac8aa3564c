/** From a request of the sidecar to the handler that it is for. */

import type { IncomingMessage, ServerResponse } from "node:http";
import { collect, decode, JSON_TYPE } from "../body.js";
import { serving } from "../context.js";
import type { Sidecar } from "../sidecar.js";
import type { CapabilityFields, Job, Task } from "../types.js";
import { Refusal, sendFailure, sendResult } from "./answer.js";

/** Returns a value, bytes, or a generator of either; or a promise of one of those. */
export type Handler<Payload> = (payload: Payload, call: ServedCall) => unknown;
export type ResultHandler = (settled: Task | Job, call: ServedCall) => unknown;

/** What the sidecar says about a call. */
export class ServedCall {
  readonly capability: string | undefined;
  readonly sender: string;
  /** Whether a token backs `sender`. */
  readonly sender_verified: boolean;
  readonly chain: string[];
  readonly request_id: string;
  /** The same for every run of a task. */
  readonly idempotency_key: string;
  readonly attempt: number;
  readonly task_id: string | undefined;
  /** For a child process's `REACH_CONTEXT`. Calls made in the handler carry it by themselves. */
  readonly context: string | undefined;
  readonly content_type: string | undefined;
  readonly #response: ServerResponse;
  #hangUp: AbortController | undefined;

  constructor({ headers }: IncomingMessage, response: ServerResponse, readonly body: Buffer) {
    const header = (name: string) => headers[name] as string | undefined;
    this.capability = header("reach-capability");
    this.sender = header("reach-sender") ?? "anonymous";
    this.sender_verified = header("reach-sender-verified") === "true";
    this.chain = header("reach-chain")?.split(",") ?? [];
    this.request_id = header("reach-request-id") ?? "";
    this.idempotency_key = header("idempotency-key") ?? "";
    this.attempt = Number(header("reach-attempt") ?? 1);
    this.task_id = header("reach-task-id");
    this.context = header("reach-context");
    this.content_type = header("content-type");
    this.#response = response;
  }

  /** Aborts when the call is cancelled or out of time. It is made on demand, as most handlers never ask. */
  get signal(): AbortSignal {
    if (!this.#hangUp) {
      const hangUp = (this.#hangUp = new AbortController());
      const check = () => this.#response.writableEnded || hangUp.abort();
      if (this.#response.destroyed) check();
      else this.#response.on("close", check);
    }
    return this.#hangUp.signal;
  }
}

export class Dispatcher {
  onResult: ResultHandler | undefined;
  readonly #capabilities = new Map<string, { fields: CapabilityFields; handler: Handler<unknown> }>();

  constructor(private readonly sidecar: Sidecar, private readonly log: (message: string, error?: unknown) => void) {}

  add(name: string, fields: CapabilityFields, handler: Handler<unknown>): void {
    if (this.#capabilities.has(name)) throw new Error(`The agent already has the capability "${name}".`);
    if (typeof handler !== "function") throw new TypeError(`The capability "${name}" needs a handler function.`);
    this.#capabilities.set(name, { fields, handler });
  }

  /** The manifest's `capabilities`. */
  offers(): object[] {
    return Array.from(this.#capabilities, ([name, { fields }]) => ({ ...fields, name }));
  }

  async serve(request: IncomingMessage, response: ServerResponse): Promise<void> {
    // The probe of a manifest file's `health`.
    if (request.method === "GET") return void response.writeHead(204).end();
    try {
      const call = new ServedCall(request, response, await collect(request));
      await serving.run({ sidecar: this.sidecar, context: call.context }, async () => {
        const result = request.headers["reach-kind"] === "result" ? this.#receive(call) : this.#handle(call);
        await sendResult(response, await result, () => call.signal);
      });
    } catch (error) {
      const isExpected = response.destroyed || (error instanceof Refusal && !response.headersSent);
      if (!isExpected) this.log(`${request.headers["reach-capability"] ?? "A call"} failed.`, error);
      sendFailure(response, error);
    }
  }

  #handle(call: ServedCall): unknown {
    const names = [...this.#capabilities.keys()];
    const capability = this.#capabilities.get(call.capability ?? (names.length === 1 ? names.join() : ""));
    if (!capability) throw new Refusal("Name one of this agent's capabilities. Discovery lists them.");
    // The sidecar checks a schema against JSON, whatever the label says.
    const label = capability.fields.input_schema === undefined ? call.content_type : JSON_TYPE;
    return capability.handler(call.body.length ? decode(call.body, label) : {}, call);
  }

  async #receive(call: ServedCall): Promise<void> {
    if (!this.onResult) throw new Refusal("This agent takes no callbacks.");
    await this.onResult(decode(call.body, JSON_TYPE) as Task | Job, call);
  }
}
