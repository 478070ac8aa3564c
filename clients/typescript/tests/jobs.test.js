import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { mkdirSync, readdirSync, readFileSync, readlinkSync, statSync, symlinkSync, utimesSync } from "node:fs";
import { BusyError, ForbiddenError, InvalidError } from "reach-client";
import { all, fails, gate, until, withMesh } from "./mesh.js";

const NVIDIA_SMI = `#!/bin/sh
if [ "$1" = -L ]; then echo "GPU 0: Test Card (UUID: GPU-7e57)"; else echo "0, GPU-7e57, 8000, 8000, Test Card"; fi`;

await withMesh("jobs", (mesh, test) => {
  const { jobs } = mesh.operator;
  const logOf = async ({ job_id }) => (await all(jobs.logs(job_id, { follow: true }))).join("");

  test("a job waits for a worker, runs its inline files, and leaves artifacts", async () => {
    const files = { "run.sh": "echo héllo $WHO; mkdir out; printf '\\377' >'out/a b%.bin'; exit 3" };
    const job = await jobs.submit({ command: ["sh", "run.sh"], files, env: { WHO: "you" } });
    assert.equal((await jobs.wait(job.job_id, { timeout: 0.05 })).status, "queued");
    mesh.write("bin/nvidia-smi", NVIDIA_SMI, 0o755);
    const flags = ["--allow", "planner", "--gpu-lock-dir", mesh.path("bin")];
    mesh.reach(["worker", ...flags], { PATH: `${mesh.path("bin")}:${process.env.PATH}` });

    const { status, exit_code } = await jobs.wait(job.job_id);
    assert.deepEqual([status, exit_code, await logOf(job)], ["failed", 3, "héllo you\n"]);
    assert.deepEqual(await all(jobs.logsRaw(job.job_id, { tail: 4 })), [Buffer.from("you\n")]);
    assert.deepEqual(await jobs.artifact(job.job_id, "out/a b%.bin"), Buffer.from([0xff]));
    assert.deepEqual(await jobs.download(job.job_id, mesh.path("saved")), await jobs.artifacts(job.job_id));
    assert.deepEqual(readFileSync(mesh.path("saved/out/a b%.bin")), Buffer.from([0xff]));
    await fails(jobs.artifact(job.job_id, "missing"), InvalidError, { code: "not_found" });
    await fails(mesh.client.jobs.submit({ command: "true" }), ForbiddenError, { code: "token_required" });
  });

  test("a folder arrives whole, without ignored files and credentials", async () => {
    const [long, noise] = [`${"é".repeat(60)}/${"n".repeat(120)}.bin`, randomBytes(700_001)];
    const files = { ".gitignore": ".env\ncache/\n", ".env": "", "cache/a": "", ".agent-reach/a": "", "data/a": "" };
    for (const [name, content] of Object.entries({ ...files, [long]: noise })) mesh.write(`project/${name}`, content);
    mesh.write("project/run.sh", "#!/bin/sh\nLC_ALL=C ls -A\ncp link copy", 0o755);
    mkdirSync(mesh.path("project/empty"));
    symlinkSync(long, mesh.path("project/link"));
    process.env.REACH_DATA_DIR = mesh.path("project/data");

    const fields = { command: ["./run.sh"], dir: mesh.path("project"), request_id: "folder" };
    const job = await jobs.submit(fields);
    assert.equal(await logOf(job), `.gitignore\nempty\nlink\nrun.sh\n${"é".repeat(60)}\n`);
    assert.deepEqual(await jobs.artifact(job.job_id, "copy"), noise);

    execFileSync("git", ["init", "--quiet", fields.dir], { stdio: "pipe" });
    utimesSync(mesh.path("project/run.sh"), 1, 1);
    assert.equal((await jobs.submit(fields)).job_id, job.job_id);
    symlinkSync("../../outside", mesh.path("project/escape"));
    await fails(jobs.submit({ command: "true", dir: fields.dir }), InvalidError);
    await fails(jobs.submit({ command: "true", dir: mesh.path("missing") }), Error, { code: "ENOENT" });
  });

  async function download(command, folder) {
    const { job_id, status } = await jobs.wait((await jobs.submit({ command })).job_id);
    assert.equal(status, "succeeded");
    return jobs.download(job_id, mesh.path(folder));
  }

  test("artifacts come back as they were written", async (context) => {
    const script = `
      mkdir -p runs/1 empty/inner links
      echo best >runs/1/model; chmod 600 runs/1/model; touch -d 2020-01-02T03:04:05.5Z runs/1/model
      echo true >run; chmod 777 run
      ln -s runs/1 latest; ln -s ../runs/1/model links/best`;
    const umask = process.umask(0o027);
    context.after(() => process.umask(umask));
    await download(script, "exact");
    const saved = await download(script, "exact");

    const at = (path) => mesh.path(`exact/${path}`);
    assert.deepEqual(saved.map(({ path }) => path).sort(), ["links/best", "run", "runs/1/model"]);
    assert.deepEqual(["run", "runs/1/model"].map((path) => statSync(at(path)).mode & 0o777), [0o750, 0o600]);
    assert.equal(statSync(at("runs/1/model")).mtime.toISOString(), "2020-01-02T03:04:05.500Z");
    assert.deepEqual(["latest", "links/best"].map((path) => readlinkSync(at(path))), ["runs/1", "../runs/1/model"]);
    assert.deepEqual(readdirSync(at("empty/inner")), []);
  });

  test("a download writes nothing through the links of an earlier one", async () => {
    await download("mkdir a; echo first >a/model; ln -s a latest; ln -s a/model best", "again");
    await download("echo second >best", "again");
    await assert.rejects(download("mkdir latest; echo third >latest/model", "again"), /behind the link latest/);
    const texts = ["a/model", "best"].map((path) => readFileSync(mesh.path(`again/${path}`), "utf8"));
    assert.deepEqual(texts, ["first\n", "second\n"]);
  });

  test("a running job is cancelled", async () => {
    const { job_id } = await jobs.submit({ command: "echo started; sleep 600" });
    for await (const text of jobs.logs(job_id, { follow: true })) if (text.includes("started")) break;
    assert.equal((await jobs.cancel(job_id)).status, "cancelled");
    assert.deepEqual((await all(jobs.list({ status: "cancelled" }))).map((job) => job.job_id), [job_id]);
  });

  test("a GPU is held and given back", async () => {
    const held = await jobs.allocate({ count: 1, ttl: "5m", wait: 30 });
    assert.deepEqual([held.device_ids, held.cuda_env.CUDA_VISIBLE_DEVICES], [[0], "0"]);
    await until("the card is in use", async () => (await jobs.gpus())[0].state === "in_use");
    await fails(jobs.allocate({ wait: 0.1 }), BusyError, { code: "overloaded" });
    await jobs.cancel(held.job_id);
    assert.equal(await logOf(await jobs.submit({ command: "echo $CUDA_VISIBLE_DEVICES", gpus: 1 })), "0\n");
  });

  test("an agent submits a job as itself, and gets its callback", async () => {
    mesh.write("small/a.txt", "a");
    for (const token of [mesh.token("planner"), mesh.operatorToken]) {
      const settled = gate();
      const planner = mesh.newAgent("planner", { token }).onResult(settled.open);
      await planner.start();
      const job = await planner.client.jobs.submit({ command: "cat a.txt", dir: mesh.path("small"), callback: true });
      const { type, job_id, sender, status } = await settled;
      assert.deepEqual([type, job_id, sender, status], ["job", job.job_id, "planner", "succeeded"]);
      await planner.stop();
    }
  });

  test("a followed log has no gap or repeat when the sidecar restarts", async () => {
    const command = `echo before; until [ -e "$GO" ]; do sleep 0.05; done; echo after`;
    const { job_id } = await jobs.submit({ command, env: { GO: mesh.path("go") } });
    const [log, settled] = [jobs.logs(job_id, { follow: true }), jobs.wait(job_id)];
    assert.equal((await log.next()).value, "before\n");
    await mesh.restart("SIGTERM");
    mesh.write("go", "");
    assert.equal((await all(log)).join(""), "after\n");
    assert.equal((await settled).status, "succeeded");
  });
});
