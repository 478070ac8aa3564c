/** Values as HTTP bodies, and back. */

import { parse, stringify } from "./json.js";
import type { Stream } from "./types.js";

export const JSON_TYPE = "application/json";
export const NDJSON_TYPE = "application/x-ndjson";

/** Bytes with a media type, as a payload or a reply. */
export class Bytes {
  constructor(readonly data: Uint8Array, readonly type = "application/octet-stream") {}
}

export function isBytes(value: unknown): value is Bytes | Uint8Array {
  return value instanceof Bytes || value instanceof Uint8Array;
}

export function encode(value: unknown): Bytes {
  if (value instanceof Bytes) return value;
  return value instanceof Uint8Array ? new Bytes(value) : new Bytes(Buffer.from(stringify(value)), JSON_TYPE);
}

type Format = "json" | "ndjson" | "text" | "vague" | "bytes";

function formatOf(label = ""): Format {
  const type = label.replace(/\s*;.*/, "").toLowerCase();
  if (type === JSON_TYPE || type.endsWith("+json")) return "json";
  if (type === NDJSON_TYPE) return "ndjson";
  // What web frameworks and curl put on JSON unless told otherwise.
  if (["", "text/html", "application/x-www-form-urlencoded"].includes(type)) return "vague";
  return type.startsWith("text/") ? "text" : "bytes";
}

/** A body that is not what its label says is passed on as text or bytes, so that nothing is lost. */
export function decode(body: Buffer, label?: string): unknown {
  const format = formatOf(label);
  if (format === "bytes") return body;
  const text = body.toString();
  if (text.includes("\ufffd") && !body.equals(Buffer.from(text))) return body;
  if (format === "text" && !/^\s*[{[]/.test(text)) return text;
  try {
    if (format === "ndjson") return text.split("\n").filter(isFilled).map(parse);
    return text ? parse(text.replace(/^\ufeff/, "")) : null;
  } catch {
    return text;
  }
}

/** NDJSON comes as values, text as strings and other types as bytes. A JSON body is one value. */
export async function* decodeStream(chunks: AsyncIterable<Buffer>, label?: string): Stream<unknown> {
  const format = formatOf(label);
  if (format === "bytes") yield* chunks;
  else if (format === "text") yield* texts(chunks);
  else if (format !== "ndjson") yield decode(await collect(chunks), label);
  else for await (const line of lines(chunks)) if (isFilled(line)) yield parse(line);
}

function isFilled(line: string): boolean {
  return /\S/.test(line);
}

export async function collect(chunks: AsyncIterable<Buffer>): Promise<Buffer> {
  const all = [];
  for await (const chunk of chunks) all.push(chunk);
  return Buffer.concat(all);
}

export async function* texts(chunks: AsyncIterable<Buffer>): Stream<string> {
  const decoder = new TextDecoder();
  for await (const chunk of chunks) {
    const text = decoder.decode(chunk, { stream: true });
    if (text) yield text;
  }
  const rest = decoder.decode();
  if (rest) yield rest;
}

export async function* lines(chunks: AsyncIterable<Buffer>): Stream<string> {
  let unfinished = "";
  for await (const text of texts(chunks)) {
    const pieces = text.split("\n");
    pieces[0] = unfinished + pieces[0];
    unfinished = pieces.pop() ?? "";
    yield* pieces;
  }
  if (unfinished) yield unfinished;
}

/** A `reply` or `agent_reply` from inside the sidecar's JSON. */
export function unwrap(reply: unknown, encoding: unknown): unknown {
  return encoding === "base64" ? Buffer.from(String(reply), "base64") : reply;
}
