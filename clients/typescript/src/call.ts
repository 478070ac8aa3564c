/** One call, over as many requests as it takes. */

import { createHash } from "node:crypto";
import { type Bytes, collect, decode, encode } from "./body.js";
import { ownError } from "./errors.js";
import { isOutage, KeyedOutage, keyOf } from "./outage.js";
import { type Answer, type Request, route, type Sidecar } from "./sidecar.js";
import type { Abortable, Duration, Keyed, Stream, Task } from "./types.js";

/** How long after a call's `timeout` the sidecar's own verdict is waited for. */
const VERDICT_SECONDS = 2;
const CANCEL_SECONDS = 5;

/** A capability's name, or an agent and perhaps one of its capabilities. */
export type Address = string | { target?: string; capability?: string };

export interface SubmitOptions extends Keyed, Abortable {
  /** Limits a call by capability to these agent ids, or prefixes such as `"team-*"`. */
  providers?: string[];
  sender?: string;
  trace_id?: string;
  run_timeout?: Duration;
  expires_in?: Duration;
  max_attempts?: number;
  callback?: boolean;
  max_hops?: number;
  max_calls?: number;
}

export interface CallOptions extends SubmitOptions {
  /** Seconds to wait, repeats included. Default: the agent's `timeout`. */
  timeout?: number;
}

/** An answer's exact bytes, and where they came from. */
export class Reply {
  readonly content_type: string | undefined;
  readonly agent: string;
  readonly trace_id: string;
  readonly task_id: string | undefined;
  readonly replayed: boolean;

  constructor(readonly body: Buffer, { header }: Answer) {
    this.content_type = header("content-type");
    this.agent = header("reach-agent") ?? "";
    this.trace_id = header("reach-trace-id") ?? "";
    this.task_id = header("reach-task-id");
    this.replayed = header("reach-replayed") === "true";
  }

  /** What `call` would have returned. */
  value<Value = unknown>(): Value {
    return decode(this.body, this.content_type) as Value;
  }
}

type Reader<T> = (chunks: AsyncIterable<Buffer>, label: string | undefined) => AsyncIterable<T>;

export class Call {
  readonly #fields: object;
  readonly #body: Bytes;
  readonly #key: string | undefined;
  readonly #deadline: number | undefined;
  readonly #outage: KeyedOutage;
  #taskId: string | undefined;

  constructor(private readonly sidecar: Sidecar, to: Address, payload: unknown, private readonly options: CallOptions) {
    const { signal, timeout, request_id: _, ...fields } = options;
    if (signal?.aborted) throw signal.reason;
    if (timeout !== undefined && !(Number.isFinite(timeout) && timeout > 0)) {
      throw new TypeError("timeout must be a number of seconds above 0.");
    }
    this.#key = keyOf(options);
    const address = typeof to === "string" ? { capability: to } : to;
    this.#fields = { sender: sidecar.sender, ...address, ...fields, request_id: this.#key };
    this.#body = encode(payload === undefined ? {} : payload);
    this.#deadline = timeout && performance.now() / 1000 + timeout;
    this.#outage = new KeyedOutage(sidecar, signal, this.#key);
  }

  submit(): Promise<Task> {
    return this.#outage.repeat(() => this.sidecar.json<Task>(this.#request({ mode: "async" })));
  }

  async reply(): Promise<Reply> {
    try {
      return await this.#openAcrossRestarts(async (answer) => new Reply(await collect(answer.chunks), answer));
    } catch (error) {
      if (this.options.signal?.aborted) this.#abandon();
      throw error;
    }
  }

  async *stream<T>(read: Reader<T>): Stream<T> {
    let isOver = false;
    try {
      const first = await this.#openAcrossRestarts((answer) => answer);
      const [seen, unread] = [new Seen(), [first]];
      const chunks = this.#outage.resume(() => this.#unseen(seen, unread.pop()));
      yield* read(chunks, first.header("content-type"));
      isOver = true;
    } catch (error) {
      isOver = !this.options.signal?.aborted;
      throw error;
    } finally {
      if (!isOver) this.#abandon();
    }
  }

  async *#unseen(seen: Seen, opened: Answer | undefined): Stream<Buffer> {
    try {
      yield* seen.skipIn(opened ?? (await this.#open()));
    } catch (error) {
      throw this.#explain(error);
    }
  }

  #openAcrossRestarts<T>(read: (answer: Answer) => T | Promise<T>): Promise<T> {
    const attempt = () => this.#open().then(read);
    return this.#outage.repeat(() => attempt().catch((error) => Promise.reject(this.#explain(error))));
  }

  async #open(): Promise<Answer> {
    const left = this.#secondsLeft();
    const timeout = left === undefined ? undefined : Math.max(left, 0.001);
    const silence = timeout && timeout + VERDICT_SECONDS;
    const answer = await this.sidecar.send({ ...this.#request({ timeout: timeout?.toFixed(3) }), silence });
    this.#taskId = answer.header("reach-task-id");
    return answer;
  }

  #request(fields: object): Request {
    const query = { ...this.#fields, ...fields };
    return { method: "POST", path: "/v1/call", query, body: this.#body, signal: this.options.signal };
  }

  #secondsLeft(): number | undefined {
    return this.#deadline && this.#deadline - performance.now() / 1000;
  }

  /** Once an answer has begun, the sidecar can report a timeout only by hanging up. Timers may be a little early. */
  #explain(error: unknown): unknown {
    if (!isOutage(error) || (this.#secondsLeft() ?? Infinity) > 0.005) return error;
    const facts = { task_id: this.#taskId, retryable: this.#key !== undefined };
    return ownError("deadline_exceeded", `The call did not finish within ${this.options.timeout} s.`, facts);
  }

  /** Nobody can come back for a task whose key was made up here, so it is cancelled, as far as that is possible. */
  #abandon(): void {
    if (this.options.request_id !== undefined) return;
    const patience = { signal: undefined, silence: CANCEL_SECONDS };
    const cancel = async () => {
      // A repeat names the task for any caller, with or without a token.
      const repeat = { ...this.#request({ mode: "async", expires_in: CANCEL_SECONDS }), ...patience };
      const id = this.#taskId ?? (await this.sidecar.json<Task>(repeat)).task_id;
      await this.sidecar.json({ method: "POST", path: route`/v1/tasks/${id}/cancel`, ...patience });
    };
    cancel().catch(() => {});
  }
}

/** The part of an answer that the caller has. A repeat starts over, and may come from a run that answers otherwise. */
class Seen {
  #length = 0;
  readonly #hash = createHash("sha1");

  async *skipIn(answer: Answer): Stream<Buffer> {
    let toSkip = this.#length;
    const skipped = createHash("sha1");
    for await (const chunk of answer.chunks) {
      const fresh = chunk.subarray(toSkip);
      if (toSkip > 0) {
        skipped.update(chunk.subarray(0, toSkip));
        toSkip -= chunk.length - fresh.length;
        if (toSkip === 0 && !skipped.digest().equals(this.#hash.copy().digest())) throw diverged(answer);
      }
      this.#length += fresh.length;
      this.#hash.update(fresh);
      if (fresh.length > 0) yield fresh;
    }
    if (toSkip > 0) throw diverged(answer);
  }
}

function diverged({ header }: Answer): Error {
  const message = "The stream broke off, and the next run answered differently. Repeat the call with its request_id.";
  return ownError("stream_changed", message, { task_id: header("reach-task-id") });
}
