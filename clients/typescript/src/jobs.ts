/** Jobs, their logs and files, and GPUs. */

import { collect, encode, texts } from "./body.js";
import { Destination } from "./download.js";
import { readFolder } from "./folder.js";
import { fetchAcrossRestarts, KeyedOutage, keyOf, Outage } from "./outage.js";
import { type Answer, route, type Sidecar } from "./sidecar.js";
import { tar } from "./tar.js";
import type {
  Abortable,
  Allocation,
  AllocationFields,
  Artifact,
  Artifacts,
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
    const folder = await readFolder(dir);
    const request = { method: "POST", path: "/v1/bundles", body: () => tar(folder), signal } as const;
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
    return (await this.#get<Artifacts>(route`/v1/jobs/${id}/artifacts`, options)).artifacts;
  }

  artifact(id: string, path: string, options: Abortable = {}): Promise<Buffer> {
    return this.#readArtifact(id, path, options, collect);
  }

  /** Saves the stored artifacts under `dir`, over any files of the same names, and returns them. */
  async download(id: string, dir: string, options: Abortable = {}): Promise<Artifact[]> {
    const destination = new Destination(dir);
    const { artifacts, folders = [] } = await this.#get<Artifacts>(route`/v1/jobs/${id}/artifacts`, options);
    const stored = artifacts.filter(({ left_at }) => !left_at);
    const paths = new Set(stored.map(({ path }) => path));
    const links = new Map<string, string>();
    for (const artifact of stored) {
      const { path, link_to } = artifact;
      // A link whose target was not stored becomes a copy of it.
      if (link_to && paths.has(link_to)) links.set(path, link_to);
      else await this.#readArtifact(id, path, options, (chunks) => destination.save(artifact, chunks));
    }
    for (const { path, link_to } of folders) {
      if (link_to) links.set(path, link_to);
      else await destination.makeFolder(path);
    }
    // Links come last, so that nothing is written through one.
    for (const [path, target] of links) await destination.makeLink(path, target);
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
    // It is asked for only once it is read, so a reader that cannot start leaves no answer hanging.
    async function* chunks(): Stream<Buffer> {
      yield* (await sidecar.send({ method: "GET", path, signal })).chunks;
    }
    return new Outage(sidecar, signal).repeat(() => read(chunks()));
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
