/** The folder into which a job's artifacts are saved, as the job wrote them. */

import { randomUUID } from "node:crypto";
import { lstat, mkdir, rename, rm, symlink, utimes, writeFile } from "node:fs/promises";
import { dirname, isAbsolute, join, normalize, relative, sep } from "node:path";
import type { Artifact } from "./types.js";

export class Destination {
  constructor(private readonly root: string) {}

  /** The file gets its name only once it is whole. */
  async save({ path, mode = 0o666, modified_at }: Artifact, chunks: AsyncIterable<Buffer>): Promise<void> {
    const place = await this.#prepare(path);
    const partial = join(dirname(place), `.reach-${randomUUID()}`);
    try {
      // The umask still applies.
      await writeFile(partial, chunks, { flag: "wx", mode: (mode & 0o777) | 0o400 });
      if (modified_at) await utimes(partial, new Date(), new Date(modified_at));
      await rename(partial, place);
    } finally {
      await rm(partial, { force: true });
    }
  }

  async makeFolder(path: string): Promise<void> {
    await mkdir(await this.#prepare(path), { recursive: true });
  }

  /** It is relative, so that the folder can be moved. */
  async makeLink(path: string, target: string): Promise<void> {
    const place = await this.#prepare(path);
    const way = relative(dirname(place), this.#pathOf(target)) || ".";
    await rm(place, { force: true });
    await symlink(way, place);
  }

  #pathOf(path: string): string {
    const [first] = normalize(path).split(sep);
    if (isAbsolute(path) || first === ".." || first === ".") {
      throw new Error(`The artifact ${path} leads out of ${this.root}.`);
    }
    return join(this.root, path);
  }

  /** Makes the folders that lead to it. An earlier download may have left a link in place of one. */
  async #prepare(path: string): Promise<string> {
    const place = this.#pathOf(path);
    for (let parent = dirname(path); parent !== "."; parent = dirname(parent)) {
      const found = await lstat(join(this.root, parent)).catch(() => undefined);
      if (found?.isSymbolicLink()) throw new Error(`${place} is not written, since it lies behind the link ${parent}.`);
    }
    await mkdir(dirname(place), { recursive: true });
    return place;
  }
}
