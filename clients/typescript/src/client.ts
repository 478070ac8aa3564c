/** Everything that a caller can do. */

import { decodeStream } from "./body.js";
import { type Address, Call, type CallOptions, type Reply } from "./call.js";
import { serving } from "./context.js";
import { Jobs } from "./jobs.js";
import { fetchAcrossRestarts } from "./outage.js";
import { type ClientOptions, Sidecar } from "./sidecar.js";
import { Tasks } from "./tasks.js";
import type { Abortable, Provider, Search, Stream } from "./types.js";

/** Its functions are bound, so they can be passed around alone. */
export class Client {
  readonly tasks: Tasks;
  readonly jobs: Jobs;
  readonly #sidecar: () => Sidecar;

  /** Without options it follows its surroundings: inside a handler it acts as that agent. */
  constructor(options?: ClientOptions) {
    let own = options && new Sidecar(options);
    this.#sidecar = () => (options ? undefined : serving.getStore()?.sidecar) ?? (own ??= new Sidecar({}));
    this.tasks = new Tasks(this.#sidecar);
    this.jobs = new Jobs(this.#sidecar);
  }

  /** The reply as a value: parsed JSON, text, a `Buffer`, or an array for NDJSON. */
  readonly call = async <Value = unknown>(to: Address, payload?: unknown, options?: CallOptions): Promise<Value> =>
    (await this.callRaw(to, payload, options)).value<Value>();

  readonly callRaw = async (to: Address, payload?: unknown, options: CallOptions = {}): Promise<Reply> =>
    new Call(this.#sidecar(), to, payload, options).reply();

  /** The reply as the agent writes it: values for NDJSON, strings for text, else `Buffer`s. */
  readonly stream = <Item = unknown>(to: Address, payload?: unknown, options: CallOptions = {}) =>
    new Call(this.#sidecar(), to, payload, options).stream(decodeStream) as Stream<Item>;

  readonly streamRaw = (to: Address, payload?: unknown, options: CallOptions = {}): Stream<Buffer> =>
    new Call(this.#sidecar(), to, payload, options).stream((chunks) => chunks);

  /** The capabilities that this caller may call, best first. A string searches their names. */
  readonly discover = async (search: string | (Search & Abortable) = {}): Promise<Provider[]> => {
    const { signal, ...query }: Search & Abortable = typeof search === "string" ? { capability: search } : search;
    const request = { method: "GET", path: "/v1/discover", query, signal } as const;
    return (await fetchAcrossRestarts<{ agents: Provider[] }>(this.#sidecar(), request)).agents;
  };
}
