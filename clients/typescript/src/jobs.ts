/** Jobs, their logs and files, and GPUs. */

import { createWriteStream } from "node:fs";
import { mkdir } from "node:fs/promises";
import { dirname, join, relative, sep } from "node:path";
import { pipeline } from "node:stream/promises";
import { collect, encode, texts } from "./body.js";
import { entriesOf } from "./folder.js";
import { fetchAcrossRestarts, KeyedOutage, keyOf, Outage } from "./outage.js";
import { type Answer, route, type Sidecar } from "./sidecar.js";
import { tar } from "./tar.js";
import type {
  Abortable,
  Allocation,
  AllocationFields,
  Artifact,
  Filters,
  Gpu,
  Job,
  JobFields,
  Keyed,
  Stream,
} from "./types.js";
import { list, waitFor, type WaitOptions } from "./work.js";

export interface JobOptions extends JobFields, Abortable {
  /** A folder to send as the job's bundle. */
  dir?: string;
}

export interface LogOptions extends Abortable {
  /** Go on until the job has settled. */
  follow?: boolean;
  attempt?: number;
  /** Only this many bytes from the end. */
  tail?: number;
  offset?: number;
}

export class Jobs {
  constructor(private readonly sidecar: () => Sidecar) {}

  async submit({ dir, ...job }: JobOptions): Promise<Job> {
    if (dir !== undefined && job.bundle !== undefined) throw new TypeError("A job takes dir or bundle, not both.");
    const bundle = dir === undefined ? job.bundle : await this.upload(dir, job);
    return this.#post("/v1/jobs", { sender: this.sidecar().sender, ...job, bundle });
  }

  /** Sends a folder once for many jobs, and returns the id for their `bundle`. */
  async upload(dir: string, { signal }: Abortable = {}): Promise<string> {
    const entries = await entriesOf(dir);
    const request = { method: "POST", path: "/v1/bundles", body: () => tar(dir, entries), signal } as const;
    return (await fetchAcrossRestarts<{ bundle_id: string }>(this.sidecar(), request)).bundle_id;
  }

  get(id: string, options: Abortable = {}): Promise<Job> {
    return this.#get(route`/v1/jobs/${id}`, options);
  }

  /** The job once it has settled, or as it stands after `timeout`. */
  wait(id: string, options: WaitOptions = {}): Promise<Job> {
    return waitFor(this.sidecar(), route`/v1/jobs/${id}`, options);
  }

  list(filters: Filters & { queue?: string } = {}): Stream<Job> {
    return list(this.sidecar(), "jobs", filters);
  }

  /** Also gives back the cards of an allocation. */
  cancel(id: string, { signal }: Abortable = {}): Promise<Job> {
    return fetchAcrossRestarts(this.sidecar(), { method: "POST", path: route`/v1/jobs/${id}/cancel`, signal });
  }

  logs(id: string, options: LogOptions = {}): Stream<string> {
    return texts(this.logsRaw(id, options));
  }

  logsRaw(id: string, { signal, ...query }: LogOptions = {}): Stream<Buffer> {
    const [sidecar, path] = [this.sidecar(), route`/v1/jobs/${id}/logs`];
    // Where a tail began is not known, so it cannot be resumed.
    const graceMs = query.tail !== undefined ? 0 : query.follow ? Infinity : undefined;
    return new Outage(sidecar, signal, graceMs).resume(async function* () {
      for await (const chunk of (await sidecar.send({ method: "GET", path, query, signal })).chunks) {
        query.offset = (query.offset ?? 0) + chunk.length;
        yield chunk;
      }
    });
  }

  async artifacts(id: string, options: Abortable = {}): Promise<Artifact[]> {
    return (await this.#get<{ artifacts: Artifact[] }>(route`/v1/jobs/${id}/artifacts`, options)).artifacts;
  }

  artifact(id: string, path: string, options: Abortable = {}): Promise<Buffer> {
    return this.#readArtifact(id, path, options, collect);
  }

  /** Saves the stored artifacts under `dir`, over any files of the same names, and returns them. */
  async download(id: string, dir: string, options: Abortable = {}): Promise<Artifact[]> {
    const stored = (await this.artifacts(id, options)).filter(({ left_at }) => !left_at);
    for (const { path } of stored) {
      const file = join(dir, path);
      if (relative(dir, file).split(sep)[0] === "..") throw new Error(`The artifact ${path} leads out of ${dir}.`);
      await mkdir(dirname(file), { recursive: true });
      await this.#readArtifact(id, path, options, (chunks) => pipeline(chunks, createWriteStream(file)));
    }
    return stored;
  }

  async gpus(options: Abortable = {}): Promise<Gpu[]> {
    return (await this.#get<{ gpus: Gpu[] }>("/v1/gpus", options)).gpus;
  }

  allocate(fields: AllocationFields & Abortable = {}): Promise<Allocation> {
    return this.#post("/v1/gpus/allocate", fields);
  }

  #readArtifact<T>(id: string, name: string, { signal }: Abortable, read: (chunks: Answer["chunks"]) => Promise<T>) {
    const [sidecar, path] = [this.sidecar(), route`/v1/jobs/${id}/artifacts/${name}`];
    const attempt = async () => read((await sidecar.send({ method: "GET", path, signal })).chunks);
    return new Outage(sidecar, signal).repeat(attempt);
  }

  #get<T>(path: string, { signal }: Abortable): Promise<T> {
    return fetchAcrossRestarts(this.sidecar(), { method: "GET", path, signal });
  }

  #post<T, Fields extends Keyed & Abortable>(path: string, { signal, ...fields }: Fields): Promise<T> {
    const [sidecar, request_id] = [this.sidecar(), keyOf(fields)];
    const request = { method: "POST", path, body: encode({ ...fields, request_id }), signal } as const;
    return new KeyedOutage(sidecar, signal, request_id).repeat(() => sidecar.json(request));
  }
}
