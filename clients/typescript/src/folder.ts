/** Which files of a folder go into a bundle. */

import { lstat, readdir, realpath } from "node:fs/promises";
import { homedir } from "node:os";
import { join, posix } from "node:path";
import { Rules } from "./ignore.js";
import { bytesOf, type Raw } from "./raw.js";

/** Settings files hold the keys to people's models and servers. */
const NEVER_SENT = [".git", ".openags", ".agent-reach"];

export interface Folder {
  root: Raw;
  /** Relative paths, in the order in which they are packed. */
  entries: Raw[];
}

/** Without what Git's ignore files name, and without the data folder's credentials. */
export async function readFolder(dir: string): Promise<Folder> {
  const root = await realpath(dir, "latin1");
  const dataFolder = await findDataFolder();
  const isWithin = (folder: Raw) => `${root}/`.startsWith(`${folder}/`);
  if (dataFolder && isWithin(dataFolder) && !isWithin(`${dataFolder}/workers`)) {
    throw new TypeError(`${dir} is in the data folder, which holds the mesh's credentials`);
  }
  const entries: Raw[] = [];
  const walk = async (folder: Raw, outer: Rules) => {
    const rules = await outer.inside(posix.join(root, folder));
    const names = await readdir(bytesOf(posix.join(root, folder)), "latin1");
    for (const name of names.sort()) {
      const entry = posix.join(folder, name);
      const path = join(root, entry);
      if (NEVER_SENT.includes(name) || path === dataFolder) continue;
      const stats = await lstat(bytesOf(path));
      if (rules.ignore(posix.join(root, entry), stats.isDirectory())) continue;
      if (stats.isFile() || stats.isDirectory() || stats.isSymbolicLink()) entries.push(entry);
      if (stats.isDirectory()) await walk(entry, rules);
    }
  };
  await walk("", await Rules.above(root));
  return { root, entries };
}

async function findDataFolder(): Promise<Raw | undefined> {
  const { REACH_DATA_DIR, XDG_DATA_HOME } = process.env;
  const folder = REACH_DATA_DIR || join(XDG_DATA_HOME || join(homedir(), ".local/share"), "agent-reach");
  return realpath(folder, "latin1").catch(() => undefined);
}
