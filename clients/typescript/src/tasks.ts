/** Async calls, and the tasks of all recorded calls. */

import { encode, lines, unwrap } from "./body.js";
import { type Address, Call, type SubmitOptions } from "./call.js";
import { errorFrom, ownError } from "./errors.js";
import { parse } from "./json.js";
import { fetchAcrossRestarts, Outage } from "./outage.js";
import { route, type Sidecar } from "./sidecar.js";
import type { Abortable, Filters, Stream, Task } from "./types.js";
import { isSettled, list, waitFor, type WaitOptions } from "./work.js";

/** The sidecar writes to a quiet stream every 15 s. */
const SILENCE_SECONDS = 45;

export type TaskEvent =
  | { id: string; event: "state"; task: Task }
  /** `data` is a `Buffer` where it is not UTF-8. When `attempt` changes, the output starts over. */
  | { id: string; event: "output"; attempt: number; data: string | Buffer };

export interface EventOptions extends Abortable {
  /** The `id` of the last event that the reader already has. */
  after?: string;
}

export class Tasks {
  constructor(private readonly sidecar: () => Sidecar) {}

  async submit(to: Address, payload?: unknown, options: SubmitOptions = {}): Promise<Task> {
    return new Call(this.sidecar(), to, payload, options).submit();
  }

  get<Value = unknown>(id: string, { signal }: Abortable = {}): Promise<Task<Value>> {
    return fetchAcrossRestarts(this.sidecar(), { method: "GET", path: route`/v1/tasks/${id}`, signal });
  }

  /** The task once it has settled, or as it stands after `timeout`. */
  wait<Value = unknown>(id: string, options: WaitOptions = {}): Promise<Task<Value>> {
    return waitFor(this.sidecar(), route`/v1/tasks/${id}`, options);
  }

  /** Waits for the task's reply, and throws its error. */
  async result<Value = unknown>(id: string, options: WaitOptions = {}): Promise<Value> {
    const task = await this.wait(id, options);
    if (task.error) throw errorFrom(task.error);
    if (!isSettled(task)) throw ownError("deadline_exceeded", `The task is still ${task.status}.`, { task_id: id });
    return unwrap(task.reply ?? null, task.reply_encoding) as Value;
  }

  /** Follows the task until it settles, with no gap or repeat when the sidecar restarts. */
  events(id: string, { after, signal }: EventOptions = {}): Stream<TaskEvent> {
    const [sidecar, path] = [this.sidecar(), route`/v1/tasks/${id}/events`];
    return new Outage(sidecar, signal, Infinity).resume(async function* () {
      // A stopping sidecar ends the stream in good order, so only an event's id tells that the task has settled.
      do {
        const headers = after ? { "last-event-id": after } : {};
        const { chunks } = await sidecar.send({ method: "GET", path, headers, signal, silence: SILENCE_SECONDS });
        for await (const event of eventsIn(chunks)) {
          after = event.id;
          yield event;
        }
      } while (!/-(succeeded|failed|cancelled)$/.test(after ?? ""));
    });
  }

  list(filters: Filters & { request_id?: string } = {}): Stream<Task> {
    return list(this.sidecar(), "tasks", filters);
  }

  cancel(id: string, { signal }: Abortable = {}): Promise<Task> {
    return fetchAcrossRestarts(this.sidecar(), { method: "POST", path: route`/v1/tasks/${id}/cancel`, signal });
  }

  retry(id: string, { signal }: Abortable = {}): Promise<Task> {
    return this.sidecar().json({ method: "POST", path: route`/v1/tasks/${id}/retry`, signal });
  }

  /** From 1 to 5. */
  async rate(id: string, rating: number, { signal }: Abortable = {}): Promise<void> {
    await this.sidecar().json({ method: "POST", path: "/v1/ratings", body: encode({ task_id: id, rating }), signal });
  }
}

async function* eventsIn(chunks: AsyncIterable<Buffer>): Stream<TaskEvent> {
  const fields = new Map<string, string>();
  for await (const line of lines(chunks)) {
    if (line) {
      const colon = line.indexOf(":");
      fields.set(line.slice(0, colon), line.slice(colon + 1).trim());
      continue;
    }
    const [id = "", event, data = ""] = ["id", "event", "data"].map((name) => fields.get(name));
    fields.clear();
    if (event === "state") yield { id, event, task: parse(data) as Task };
    if (event === "output") {
      const { attempt, text, base64 = "" } = parse(data) as { attempt: number; text?: string; base64?: string };
      yield { id, event, attempt, data: text ?? Buffer.from(base64, "base64") };
    }
  }
}
