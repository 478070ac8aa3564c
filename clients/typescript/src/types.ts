/** The HTTP API's JSON, under its own field names. */

/** Seconds, or text such as `"1m 30s"`. */
export type Duration = number | string;
export type Status = "queued" | "running" | "succeeded" | "failed" | "cancelled";
type Scalar = string | number | boolean;
type DeviceId = number | string;
type Sandbox = "local" | "docker" | "ssh";

/** Read it with `for await`. Leaving the loop closes it. */
export type Stream<Item> = AsyncGenerator<Item, void, undefined>;

export interface Abortable {
  signal?: AbortSignal;
}

export interface Keyed {
  /** Default: a new one. With `null` the request has no key, and is never repeated. */
  request_id?: string | null;
}

export interface ErrorBody {
  type: `error.${"reachable" | "timeout" | "internal" | "loop" | "forbidden" | "invalid" | "busy" | "cancelled"}`;
  code: string;
  message: string;
  retryable: boolean;
  delivered: "no" | "yes" | "unknown";
  /** Added by the client: the key with which to repeat the request. */
  request_id?: string;
  trace_id?: string;
  task_id?: string;
  replayed?: boolean;
  agent?: string;
  attempts?: number;
  chain?: string[];
  retry_after?: number;
  agent_status?: number;
  agent_reply?: unknown;
  agent_reply_encoding?: "base64";
}

export interface CapabilityFields {
  description?: string;
  input_schema?: object | boolean;
  output_schema?: object | boolean;
  input?: unknown;
  output?: unknown;
  tags?: string[];
  cost_hint?: string;
  callers?: string[];
  timeout?: Duration;
  run_timeout?: Duration;
}

export interface ManifestFields {
  name?: string;
  description?: string;
  tags?: string[];
  metadata?: unknown;
  max_concurrency?: number;
  reentrant?: boolean;
  restart_grace?: Duration;
  timeout?: Duration;
  run_timeout?: Duration;
  ttl?: Duration;
  allow_scope?: { callers?: string[]; capabilities?: string[]; rate_limit?: string };
}

export interface Search {
  capability?: string;
  q?: string;
  tag?: string | string[];
  fields?: string | string[];
  limit?: number;
}

export interface Provider {
  agent_id: string;
  capability: string;
  description?: string | null;
  match: "exact" | "partial" | "near" | "text";
  score: number;
  stats: {
    calls: number;
    in_flight: number;
    success_rate: number | null;
    latency_ms: number | null;
    rating: number | null;
    expected_ms: number | null;
  };
}

/** What tasks and jobs have in common. */
export interface Work {
  status: Status;
  sender: string;
  request_id: string;
  trace_id: string;
  created_at: string;
  settled_at?: string | null;
}

export interface Task<Value = unknown> extends Work {
  type: "task";
  task_id: string;
  agent: string;
  capability?: string | null;
  attempts: number;
  setbacks?: { attempt: number; agent: string; code: string }[];
  reply?: Value;
  reply_encoding?: "base64";
  error?: ErrorBody;
}

export interface Filters extends Abortable {
  status?: Status;
  sender?: string;
}

interface Placement extends Keyed {
  gpu_memory?: string;
  gpu_model?: string;
  queue?: string;
  worker?: string;
  priority?: number;
}

export interface JobFields extends Placement {
  command: string | Scalar[];
  name?: string;
  files?: Record<string, string>;
  bundle?: string;
  env?: Record<string, Scalar>;
  requirements?: string[];
  mounts?: string[];
  profile?: string;
  secrets?: string[];
  gpus?: number;
  sandbox?: Sandbox;
  image?: string;
  memory?: string;
  network?: boolean;
  remote_server?: string;
  timeout?: Duration;
  expires_in?: Duration;
  max_attempts?: number;
  outputs?: string[];
  after?: string[];
  sweep?: Record<string, Scalar[]>;
  auto_fix?: boolean | { capability?: string; max_attempts?: number };
  callback?: boolean;
  sender?: string;
}

export interface Job extends Work {
  type: "job";
  job_id: string;
  name?: string | null;
  reason?: string | null;
  exit_code: number | null;
  worker?: string | null;
  gpus: DeviceId[];
  command?: string | Scalar[] | null;
  queue: string;
  priority: number;
  attempts: Attempt[];
  parent_id?: string;
  variables?: Record<string, Scalar>;
  jobs?: Job[];
}

export interface Attempt {
  attempt: number;
  worker: string;
  sandbox: Sandbox;
  host?: string | null;
  gpus: DeviceId[];
  started_at: string;
  ended_at?: string | null;
  outcome?: string | null;
  exit_code?: number | null;
  diff?: string;
}

export interface Artifact {
  path: string;
  size: number;
  left_at?: string;
  /** Its permission bits. */
  mode?: number;
  modified_at?: string;
  /** For a link to another artifact: that one's `path`. */
  link_to?: string;
}

export interface Artifacts {
  artifacts: Artifact[];
  /** The empty folders, and the links to folders, that the job has made. */
  folders?: { path: string; link_to?: string }[];
}

export interface Gpu {
  worker: string;
  host?: string | null;
  device_id: DeviceId;
  uuid: string;
  model: string;
  memory_total_mib?: number | null;
  memory_free_mib?: number | null;
  state: "free" | "in_use" | "occupied";
  job_id?: string | null;
}

export interface AllocationFields extends Placement {
  count?: number;
  ttl?: Duration;
  wait?: Duration;
}

export interface Allocation {
  job_id: string;
  worker: string;
  host?: string | null;
  device_ids: DeviceId[];
  cuda_env: Record<string, string>;
  expires_at: string;
}
