/** What a handler returns or throws, as an HTTP response. */

import { once } from "node:events";
import type { ServerResponse } from "node:http";
import { type Bytes, encode, isBytes, NDJSON_TYPE } from "../body.js";
import { ReachError } from "../errors.js";
import { stringify } from "../json.js";

/** An error whose message is meant for the caller. With `retry_after`, a task runs again after that many seconds. */
export class Refusal extends Error {
  override readonly name = "Refusal";
  readonly status: number;
  readonly retry_after: number | undefined;

  constructor(message: string, { status, retry_after }: { status?: number; retry_after?: number } = {}) {
    super(message);
    this.status = status ?? (retry_after === undefined ? 400 : 503);
    this.retry_after = retry_after;
    if (!(this.status >= 400 && this.status <= 599)) throw new RangeError("A refusal's status is from 400 to 599.");
  }
}

export async function sendResult(response: ServerResponse, result: unknown, hungUp: () => AbortSignal): Promise<void> {
  if (!isStream(result)) return send(response, 200, encode(result));
  let isRaw: boolean | undefined;
  // The head waits for the first item, so that a failure before it can still be an error status.
  for await (const item of result) {
    if (response.destroyed) return;
    if (isRaw === undefined) {
      isRaw = isBytes(item);
      response.writeHead(200, { "content-type": isRaw ? encode(item).type : NDJSON_TYPE });
    }
    if (isRaw !== isBytes(item)) throw new TypeError("A stream has either bytes or values, not both.");
    const hasRoom = response.write(isRaw ? encode(item).data : `${stringify(item)}\n`);
    if (!hasRoom) await once(response, "drain", { signal: hungUp() });
  }
  if (isRaw === undefined) response.writeHead(200, { "content-type": NDJSON_TYPE });
  response.end();
}

function isStream(result: unknown): result is Iterable<unknown> | AsyncIterable<unknown> {
  if (typeof result !== "object" || !result) return false;
  return Symbol.asyncIterator in result || (Symbol.iterator in result && "next" in result);
}

/** Other messages stay here: they can hold paths, secrets, or a child process's stack. */
export function sendFailure(response: ServerResponse, error: unknown): void {
  // Only an unfinished body tells the caller that the stream is not whole.
  if (response.headersSent) response.socket?.destroySoon();
  else if (error instanceof Refusal) {
    if (error.retry_after !== undefined) response.setHeader("retry-after", Math.ceil(error.retry_after));
    sendError(response, error.status, { error: error.message });
  } else if (error instanceof ReachError) {
    sendError(response, 502, { error: `A request that the agent made failed with ${error.code}.`, code: error.code });
  } else sendError(response, 500, { error: "The agent failed. Its log has the cause." });
}

export function sendError(response: ServerResponse, status: number, body: { error: string; code?: string }): void {
  send(response, status, encode(body));
}

function send(response: ServerResponse, status: number, { data, type }: Bytes): void {
  response.writeHead(status, { "content-type": type, "content-length": data.length }).end(data);
}
