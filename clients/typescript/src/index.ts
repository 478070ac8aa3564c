import { Client } from "./client.js";

export { Agent, type AgentOptions } from "./agent/agent.js";
export { Refusal } from "./agent/answer.js";
export type { Handler, ResultHandler, ServedCall } from "./agent/dispatch.js";
export { Bytes } from "./body.js";
export type { Address, CallOptions, Reply, SubmitOptions } from "./call.js";
export {
  BusyError,
  CancelledError,
  ForbiddenError,
  InternalError,
  InvalidError,
  LoopError,
  ReachableError,
  ReachError,
  TimeoutError,
} from "./errors.js";
export type { JobOptions, Jobs, LogOptions } from "./jobs.js";
export type { ClientOptions } from "./sidecar.js";
export type { EventOptions, TaskEvent, Tasks } from "./tasks.js";
export * from "./types.js";
export type { WaitOptions } from "./work.js";
export { Client };

export const { call, callRaw, stream, streamRaw, discover, tasks, jobs } = new Client();
