/** Single requests to one sidecar. Every failure but an abort becomes a `ReachError`. */

import { readFileSync } from "node:fs";
import http, { type ClientRequest, type IncomingMessage, type OutgoingHttpHeaders } from "node:http";
import https from "node:https";
import { pipeline, Readable } from "node:stream";
import { TLSSocket } from "node:tls";
import { urlToHttpOptions } from "node:url";
import { type Bytes, collect, decode, JSON_TYPE } from "./body.js";
import { serving } from "./context.js";
import { errorFrom, ownError, type ReachError } from "./errors.js";
import { trusting } from "./tls.js";
import type { Abortable, ErrorBody, Stream } from "./types.js";

const IDLE_CONNECTION_MS = 5000;
const LONGEST_TIMER_MS = 2 ** 31 - 1;

export interface ClientOptions {
  /** Default: `REACH_URL`, else `http://127.0.0.1:9501`. */
  url?: string;
  /** Default: `REACH_TOKEN`, else what is in `REACH_TOKEN_FILE`. `null` means none. */
  token?: string | null;
  /** The certificates to trust for an `https` URL. Default: `REACH_CA_FILE`, else the system's roots. */
  caFile?: string;
  /** The `Reach-Context` for calls made outside a handler. Default: `REACH_CONTEXT`. */
  context?: string;
  /** The agent id to call as. */
  sender?: string;
}

export interface Request extends Abortable {
  method: "GET" | "POST" | "DELETE";
  path: string;
  query?: object;
  headers?: OutgoingHttpHeaders;
  body?: Bytes | (() => AsyncIterable<Uint8Array>);
  /** Seconds of silence after which the sidecar counts as lost. */
  silence?: number;
}

export interface Answer {
  header(name: string): string | undefined;
  chunks: AsyncIterable<Buffer>;
}

export class Sidecar {
  readonly url: URL;
  readonly sender: string | undefined;
  /** One that was there is worth waiting for; one that never was is more likely a wrong address. */
  wasReached = false;
  readonly #token: string | null | undefined;
  readonly #tokenFile = process.env.REACH_TOKEN_FILE;
  readonly #context: string | undefined;
  readonly #protocol: typeof http | typeof https;
  readonly #address: http.RequestOptions;

  constructor({ url, token, caFile, context, sender }: ClientOptions) {
    const address = url ?? (process.env.REACH_URL || "http://127.0.0.1:9501");
    if (!/^https?:\/\//.test(address)) throw new TypeError(`The sidecar's URL must start with http:// or https://.`);
    this.url = new URL(address);
    this.sender = sender;
    this.#token = token === undefined ? process.env.REACH_TOKEN || undefined : token;
    this.#context = context ?? process.env.REACH_CONTEXT;
    this.#protocol = this.url.protocol === "https:" ? https : http;
    const { hostname, port } = urlToHttpOptions(this.url);
    const trust = this.#protocol === https ? trusting(caFile || process.env.REACH_CA_FILE) : {};
    const agent = new this.#protocol.Agent({ keepAlive: true, noDelay: true, timeout: IDLE_CONNECTION_MS, ...trust });
    this.#address = { hostname, port, agent };
  }

  async json<T>(request: Request): Promise<T> {
    const value = decode(await collect((await this.send(request)).chunks), JSON_TYPE);
    if (typeof value !== "object") throw this.#stranger("no JSON");
    return value as T;
  }

  /** Resolves when a successful answer begins. Its chunks must be read. */
  async send(request: Request): Promise<Answer> {
    const response = await this.#exchange(request);
    const answer: Answer = {
      header: (name) => response.headers[name] as string | undefined,
      chunks: this.#read(response, request),
    };
    const status = response.statusCode ?? 0;
    if (status < 300) return answer;
    const body = decode(await collect(answer.chunks), answer.header("content-type"));
    if (answer.header("reach-agent")) throw agentError(status, answer, body);
    throw answer.header("reach-error") ? errorFrom(body as ErrorBody) : this.#stranger(`HTTP ${status}`);
  }

  #exchange(request: Request): Promise<IncomingMessage> {
    const { method, path, query, body, signal, silence } = request;
    return new Promise((resolve, reject) => {
      if (signal?.aborted) return reject(signal.reason);
      const outgoing = this.#protocol.request({
        ...this.#address,
        method,
        path: this.url.pathname.replace(/\/$/, "") + path + queryString(query),
        headers: this.#headers(request),
      });
      outgoing.on("response", resolve);
      outgoing.on("error", (cause) => {
        reject(isUntrusted(outgoing) ? this.#untrusted(cause) : this.#failure(cause, request));
      });
      outgoing.on("socket", (socket) => {
        const connected = socket instanceof TLSSocket ? "secureConnect" : "connect";
        if (socket.connecting) socket.once(connected, () => (this.wasReached = true));
      });
      if (signal) hangUpOn(signal, outgoing);
      if (silence !== undefined) hangUpAfter(silence, outgoing);
      if (typeof body !== "function") outgoing.end(body?.data);
      // A file that cannot be read is reported as itself, ahead of the broken request that follows.
      else pipeline(Readable.from(body()).on("error", reject), outgoing, () => {});
    });
  }

  #headers({ headers, body }: Request): OutgoingHttpHeaders {
    const all = { ...headers };
    const [token, context] = [this.#currentToken(), serving.getStore()?.context ?? this.#context];
    if (token) all.authorization = `Bearer ${token}`;
    if (context) all["reach-context"] = context;
    if (typeof body === "object") all["content-type"] = body.type;
    return all;
  }

  /** The file is read each time, since a sidecar may write it late or replace it. */
  #currentToken(): string | null | undefined {
    if (this.#token !== undefined || !this.#tokenFile) return this.#token;
    try {
      return readFileSync(this.#tokenFile, "utf8").trim();
    } catch (cause) {
      const message = `The token file ${this.#tokenFile} cannot be read.`;
      throw ownError("no_token", message, { cause });
    }
  }

  async *#read(response: IncomingMessage, request: Request): Stream<Buffer> {
    try {
      yield* response;
    } catch (cause) {
      throw this.#failure(cause as Error, request);
    }
  }

  #failure(cause: Error, { signal }: Request): unknown {
    if (signal?.aborted) return signal.reason;
    const { origin } = this.url;
    // A name with several addresses fails with one error for each.
    const { syscall }: NodeJS.ErrnoException = cause instanceof AggregateError ? cause.errors[0] : cause;
    if (!this.wasReached || syscall === "connect" || syscall === "getaddrinfo") {
      const message = `No sidecar answers at ${origin}. Start one with \`reach up\`, or point REACH_URL at one.`;
      return ownError("no_sidecar", message, { cause });
    }
    const message = `The connection to the sidecar at ${origin} broke: ${cause.message}.`;
    return ownError("cut_off", message, { cause });
  }

  #untrusted(cause: Error): ReachError {
    const message =
      `The certificate of ${this.url.origin} is not trusted: ${cause.message}. ` +
      "It must name that host, and REACH_CA_FILE or caFile must name it or its CA, unless the system has it.";
    return ownError("certificate_untrusted", message, { cause });
  }

  #stranger(answer: string): ReachError {
    const message = `${this.url.origin} answered with ${answer}, and not as a sidecar does.`;
    return ownError("not_a_sidecar", message);
  }
}

/** A tag for templates, which keeps each value inside its own path segment. */
export function route(parts: TemplateStringsArray, ...values: string[]): string {
  return String.raw(parts, ...values.map(encodeURIComponent));
}

function queryString(query: object = {}): string {
  const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== null);
  return given.map(([name, value], index) => `${index ? "&" : "?"}${name}=${encodeURIComponent(value)}`).join("");
}

function isUntrusted({ socket }: ClientRequest): boolean {
  return socket instanceof TLSSocket && Boolean(socket.authorizationError);
}

function hangUpOn(signal: AbortSignal, outgoing: ClientRequest): void {
  const hangUp = () => outgoing.destroy(new Error("aborted"));
  signal.addEventListener("abort", hangUp);
  outgoing.on("close", () => signal.removeEventListener("abort", hangUp));
}

function hangUpAfter(seconds: number, outgoing: ClientRequest): void {
  const hangUp = () => outgoing.destroy(new Error(`it was silent for ${Math.round(seconds)} s`));
  outgoing.setTimeout(Math.min(seconds * 1000, LONGEST_TIMER_MS), hangUp);
}

/** `/v1/call` passes an agent's own error on unchanged, with the facts in headers. */
function agentError(status: number, { header }: Answer, reply: unknown): ReachError {
  const agent = header("reach-agent");
  return ownError("agent_error", `Agent "${agent}" answered with HTTP ${status}.`, {
    agent,
    agent_status: status,
    agent_reply: reply,
    trace_id: header("reach-trace-id"),
    task_id: header("reach-task-id"),
    replayed: header("reach-replayed") === "true",
    retry_after: Number(header("retry-after")) || undefined,
  });
}
