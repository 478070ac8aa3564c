/**
 * Which files Git's ignore files name, by the rules of `reach job submit`. Git itself would choose other files now and
 * then, and is often missing where agents run.
 */

import { execFile } from "node:child_process";
import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { homedir } from "node:os";
import { dirname, join, resolve } from "node:path";
import { compileGlob } from "./glob.js";
import { bytesOf, type Raw, toRaw } from "./raw.js";

const EXCLUDES_SETTING = /^[ \t]*excludesfile[ \t]*=[ \t]*"?[ \t]*([^ \t\r\n]+?)[ \t]*"?[ \t]*$/im;
const WITHOUT_TRAILING_SPACES = /^((?:\\.|[^\\])*?) *$/s;

interface Rule {
  /** Where the part of a path begins that the pattern is about. */
  start: number;
  pattern: RegExp;
  onlyFolders: boolean;
  ignores: boolean;
}

/** Those in force in one folder. The first that matches decides. */
export class Rules {
  private constructor(
    private readonly isInRepository: boolean,
    private readonly fromUser: Rule[],
    private readonly fromRepository: Rule[] = [],
    private readonly fromFolders: Rule[] = [],
  ) {}

  /** Outside a repository, the folders above have no say. */
  static async above(root: Raw): Promise<Rules> {
    const folders = ancestorsOf(root);
    const depth = folders.findIndex((folder) => holds(folder, ".git"));
    const top = folders[depth];
    let rules = new Rules(top !== undefined, await rulesIn((await excludesFile(root)) ?? (await globalFile()), top ?? root));
    for (const parent of folders.slice(1, depth + 1).reverse()) rules = await rules.inside(parent);
    return rules;
  }

  async inside(folder: Raw): Promise<Rules> {
    const startsAnew = this.isInRepository && (holds(folder, ".git") || holds(folder, ".jj"));
    const outer = startsAnew ? new Rules(true, this.fromUser) : this;
    const fromRepository = [...(await rulesIn(await excludeFile(folder), folder)), ...outer.fromRepository];
    const fromFolders = [...(await rulesIn(join(folder, ".gitignore"), folder)), ...outer.fromFolders];
    return new Rules(this.isInRepository, this.fromUser, fromRepository, fromFolders);
  }

  ignore(path: Raw, isFolder: boolean): boolean {
    const matches = (rule: Rule) => (isFolder || !rule.onlyFolders) && rule.pattern.test(path.slice(rule.start));
    const rule = this.fromFolders.find(matches) ?? this.fromRepository.find(matches) ?? this.fromUser.find(matches);
    return rule?.ignores ?? false;
  }
}

/** The folder itself comes first. */
function ancestorsOf(folder: Raw): Raw[] {
  const parent = dirname(folder);
  return parent === folder ? [folder] : [folder, ...ancestorsOf(parent)];
}

function holds(folder: Raw, name: string): boolean {
  return existsSync(bytesOf(join(folder, name)));
}

function read(file: Raw): Promise<Raw> {
  return readFile(bytesOf(file), "latin1").catch(() => "");
}

/** Only Git reads its settings in full, with their includes, quotes and a repository's own. */
function excludesFile(folder: Raw): Promise<Raw | undefined> {
  const words = ["-C", bytesOf(folder).toString(), "config", "--path", "--null", "core.excludesFile"];
  return new Promise((done) => {
    execFile("git", words, { encoding: "latin1" }, (error, printed) =>
      done(error ? undefined : resolve(folder, printed.slice(0, -1))),
    );
  });
}

async function globalFile(): Promise<Raw> {
  const { GIT_CONFIG_GLOBAL, GIT_CONFIG_SYSTEM, XDG_CONFIG_HOME } = process.env;
  const home = homedir();
  const settings = join(XDG_CONFIG_HOME || join(home, ".config"), "git");
  const candidates = [
    GIT_CONFIG_GLOBAL ?? "",
    join(home, ".gitconfig"),
    join(settings, "config"),
    GIT_CONFIG_SYSTEM || "/etc/gitconfig",
  ];
  for (const candidate of candidates) {
    const file = EXCLUDES_SETTING.exec(await read(toRaw(candidate)))?.[1];
    if (file) return file.startsWith("~/") ? toRaw(home) + file.slice(1) : file;
  }
  return toRaw(join(settings, "ignore"));
}

/** In a linked worktree `.git` is a file, which leads to the folder that all worktrees share. */
async function excludeFile(folder: Raw): Promise<Raw> {
  const git = join(folder, ".git");
  const own = /^gitdir: (.+)/.exec(await read(git))?.[1];
  const shared = own && /^.+/.exec(await read(resolve(folder, own, "commondir")))?.[0];
  return join(shared ? resolve(folder, own, shared) : git, "info/exclude");
}

/** The last line comes first. */
async function rulesIn(file: Raw, base: Raw): Promise<Rule[]> {
  const start = join(base, "/").length;
  const lines = (await read(file)).replace(/^\xef\xbb\xbf/, "").split(/\r?\n/);
  return lines.reverse().flatMap((line) => ruleOf(line, start) ?? []);
}

function ruleOf(line: Raw, start: number): Rule | undefined {
  const trimmed = WITHOUT_TRAILING_SPACES.exec(line)?.[1];
  if (!trimmed || line.startsWith("#")) return undefined;
  const text = trimmed.replace(/^!/, "");
  const glob = text.replace(/\\?\/$/, "");
  if (!glob) return undefined;
  const pattern = compileGlob(glob.includes("/") ? glob.replace(/^\//, "") : `**/${glob}`);
  return pattern && { start, pattern, onlyFolders: text.endsWith("/"), ignores: !line.startsWith("!") };
}
