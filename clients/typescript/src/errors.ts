/** One class for each error type. */

import { unwrap } from "./body.js";
import { stringify } from "./json.js";
import type { ErrorBody } from "./types.js";

const LONGEST_QUOTE = 500;

/** Every field of the error body is a property. */
export interface ReachError extends Readonly<Omit<ErrorBody, "message" | "agent_reply_encoding">> {}

export class ReachError extends Error {
  constructor({ message, agent_reply_encoding, ...facts }: ErrorBody, options?: { cause?: unknown }) {
    const reply = unwrap(facts.agent_reply, agent_reply_encoding);
    const isQuotable = reply !== undefined && !(reply instanceof Uint8Array);
    super(isQuotable ? `${message} ${stringify(reply).slice(0, LONGEST_QUOTE)}` : message, options);
    Object.assign(this, facts, reply === undefined ? {} : { agent_reply: reply });
  }

  override get name(): string {
    return this.constructor.name;
  }
}

export class ReachableError extends ReachError {}
export class TimeoutError extends ReachError {}
export class InternalError extends ReachError {}
export class LoopError extends ReachError {}
export class ForbiddenError extends ReachError {}
export class InvalidError extends ReachError {}
export class BusyError extends ReachError {}
export class CancelledError extends ReachError {}

const CLASSES: Record<ErrorBody["type"], typeof ReachError> = {
  "error.reachable": ReachableError,
  "error.timeout": TimeoutError,
  "error.internal": InternalError,
  "error.loop": LoopError,
  "error.forbidden": ForbiddenError,
  "error.invalid": InvalidError,
  "error.busy": BusyError,
  "error.cancelled": CancelledError,
};

/** A newer sidecar may have types that are not known here. */
export function errorFrom(body: ErrorBody, cause?: unknown): ReachError {
  return new (CLASSES[body.type] ?? ReachError)(body, cause === undefined ? {} : { cause });
}

/** The failures that the client finds out by itself. */
const OWN_ERRORS = {
  no_sidecar: { type: "error.reachable", retryable: true, delivered: "no" },
  not_a_sidecar: { type: "error.reachable", retryable: false, delivered: "unknown" },
  certificate_untrusted: { type: "error.reachable", retryable: false, delivered: "no" },
  no_token: { type: "error.forbidden", retryable: true, delivered: "no" },
  cut_off: { type: "error.internal", retryable: false, delivered: "unknown" },
  stream_changed: { type: "error.internal", retryable: true, delivered: "yes" },
  agent_error: { type: "error.internal", retryable: false, delivered: "yes" },
  deadline_exceeded: { type: "error.timeout", retryable: true, delivered: "unknown" },
} as const;

export function ownError(
  code: keyof typeof OWN_ERRORS,
  message: string,
  { cause, ...facts }: Partial<ErrorBody> & { cause?: unknown } = {},
): ReachError {
  return errorFrom({ ...OWN_ERRORS[code], code, message, ...facts }, cause);
}
