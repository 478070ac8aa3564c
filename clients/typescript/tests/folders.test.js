import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomUUID } from "node:crypto";
import { linkSync, mkdirSync, symlinkSync } from "node:fs";
import { withMesh } from "./mesh.js";

const RULES = String.raw`
# note
*.log
!keep.log
/top
build/
docs/**/*.tmp
cache/**
\#hash
[^a]1
[[:digit:]]x
star\*
*.{bak,old}
unclosed{
tracked
`;
const IGNORED = "a.log top build/x docs/a.tmp docs/b/c/d.tmp cache/a/b #hash b1 7x star* a.bak space s/own tracked";
const SETTINGS = ".env .openags/key s/.agent-reach/key data/key inner/local";
const KEPT = "keep.log s/top s/b.log s/build s/docs/a.tmp a1 starry own unclosed{ s/.env a/b a.b a-b Z \uff5e 😀";
const SOMETIMES_KEPT = "outer.bin excluded inner/a.log";
/** Around the 100 bytes of a header's field, and cut within a character or after a dot. */
const LONG = ["n".repeat(100), "n".repeat(101), `x${"é".repeat(60)}/${"n".repeat(120)}`, `${"d".repeat(98)}/.hidden`];
const LINKS = { "to-folder": "s/", "s/up": ".././a//b", dangling: "./none", "to-long": LONG[2], "to-deep": LONG[3] };
const ALWAYS_SENT = [...KEPT.split(" "), ...LONG, ...Object.keys(LINKS), ".gitignore", "s/.gitignore", "run", "twin"];

await withMesh("a folder makes the same bundle from the client and the command", (mesh, test) => {
  const project = mesh.path("outer/project");
  const write = (name, content, mode) => mesh.write(`outer/project/${name}`, content, mode);
  for (const name of [...`${IGNORED} ${SETTINGS} ${KEPT} ${SOMETIMES_KEPT}`.split(" "), ...LONG]) write(name, "text");
  write(".gitignore", `\ufeffspace \r${RULES}`);
  write("s/.gitignore", "own\n!b.log\n!.env");
  write("inner/.git/info/exclude", "local");
  linkSync(write("run", "#!/bin/sh", 0o700), `${project}/twin`);
  mkdirSync(`${project}/empty`);
  execFileSync("mkfifo", [`${project}/pipe`]);
  for (const [name, target] of Object.entries(LINKS)) symlinkSync(target, `${project}/${name}`);
  mesh.write("outer/.gitignore", "project/*.bin");
  mesh.write("home/.config/git/ignore", ".env");
  process.env.HOME = mesh.path("home");
  process.env.GIT_CONFIG_SYSTEM = "/dev/null";
  process.env.REACH_DATA_DIR = `${project}/data`;
  delete process.env.XDG_CONFIG_HOME;
  delete process.env.GIT_CONFIG_GLOBAL;

  function git(...words) {
    execFileSync("git", ["-c", "user.name=a", "-c", "user.email=a@b", "-C", mesh.path("outer"), ...words]);
  }

  /** Submits it with one key from the command and then from the client. */
  async function assertBothSend(dir, files) {
    const request_id = randomUUID();
    const env = { ...process.env, REACH_URL: mesh.url, REACH_TOKEN: mesh.operatorToken };
    const submit = (...flags) => {
      const words = ["job", "submit", "--json", "--dir", dir, ...flags, "--", "true"];
      return JSON.parse(execFileSync(process.env.REACH, words, { env, stdio: "pipe" }));
    };
    const first = submit("--request-id", request_id);
    const repeat = await mesh.operator.jobs.submit({ command: ["true"], dir, request_id });
    assert.equal(repeat.job_id, first.job_id);
    assert.deepEqual(new Set(submit("--dry-run").files), new Set(files));
  }

  test("outside a repository, the folders above have no say", async () => {
    await assertBothSend(project, [...ALWAYS_SENT, "outer.bin", "excluded"]);
  });

  test("in a repository, its rules count even for tracked files, and end at an inner one", async () => {
    git("init", "--quiet");
    git("commit", "--quiet", "--allow-empty", "--message", "Start");
    git("add", "--force", "project/tracked");
    mesh.write("outer/.git/info/exclude", "excluded");
    await assertBothSend(project, [...ALWAYS_SENT, "inner/a.log"]);
  });

  test("a worktree follows its repository, and the global file that Git is set to", async () => {
    git("worktree", "add", "--quiet", mesh.path("tree"));
    git("config", "--global", "core.excludesFile", "~/ignored");
    mesh.write("home/ignored", "*.key");
    for (const name of ["excluded", "a.key", "kept"]) mesh.write(`tree/${name}`, "");
    await assertBothSend(mesh.path("tree"), ["kept"]);
  });
});
