/** Which files of a folder go into a bundle. */

import { execFile } from "node:child_process";
import { existsSync } from "node:fs";
import { mkdtemp, readdir, realpath, rm } from "node:fs/promises";
import { homedir, tmpdir } from "node:os";
import { join, posix } from "node:path";
import { promisify } from "node:util";

/** Settings files hold the keys to people's models and servers. */
const NEVER_SENT = [".git", ".openags", ".agent-reach"];
const LIST_IGNORED = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"];

/** Relative paths in a fixed order, without what Git ignores and without the data folder's credentials. */
export async function entriesOf(dir: string): Promise<string[]> {
  const root = await realpath(dir);
  const [ignored, dataFolder] = [await ignoredIn(root), await findDataFolder()];
  const entries: string[] = [];
  const walk = async (folder: string) => {
    const children = await readdir(join(root, folder), { withFileTypes: true });
    for (const child of children.sort((a, b) => (a.name < b.name ? -1 : 1))) {
      const path = posix.join(folder, child.name);
      if (NEVER_SENT.includes(child.name) || ignored.has(path) || join(root, path) === dataFolder) continue;
      if (child.isFile() || child.isDirectory() || child.isSymbolicLink()) entries.push(path);
      if (child.isDirectory()) await walk(path);
    }
  };
  await walk("");
  return entries;
}

async function findDataFolder(): Promise<string | undefined> {
  const { REACH_DATA_DIR, XDG_DATA_HOME } = process.env;
  const folder = REACH_DATA_DIR || join(XDG_DATA_HOME || join(homedir(), ".local/share"), "agent-reach");
  return realpath(folder).catch(() => undefined);
}

async function ignoredIn(root: string): Promise<Set<string>> {
  const listed = await git(root, ...LIST_IGNORED).catch(() => listOutsideRepository(root));
  return new Set(listed.split("\0").map((path) => path.replace(/\/$/, "")));
}

/** Git reads `.gitignore` only for a repository, so the folder borrows an empty one. */
async function listOutsideRepository(root: string): Promise<string> {
  const repository = await mkdtemp(join(tmpdir(), "reach-"));
  try {
    await git(repository, "init", "--bare");
    return await git(root, "--git-dir", repository, "--work-tree", ".", ...LIST_IGNORED);
  } catch (cause) {
    if (!existsSync(join(root, ".gitignore"))) return "";
    throw new Error(`Sending ${root} needs git, to apply its .gitignore.`, { cause });
  } finally {
    await rm(repository, { recursive: true });
  }
}

async function git(cwd: string, ...words: string[]): Promise<string> {
  // A repository's own settings must not get to run a program.
  const command = ["-c", "core.fsmonitor=", ...words];
  return (await promisify(execFile)("git", command, { cwd, maxBuffer: Infinity })).stdout;
}
