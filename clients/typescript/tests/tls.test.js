import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { readFileSync } from "node:fs";
import { Agent, call, Client, ReachableError } from "reach-client";
import { all, fails, until, withMesh } from "./mesh.js";

const UNTRUSTED = { code: "certificate_untrusted", retryable: false, delivered: "no" };

function declare(mesh, test) {
  const { url, caFile, operator } = mesh;
  const noise = randomBytes(5_000_000);

  test("agents join, and serve calls, streams, events and nested calls", async () => {
    await mesh.agent("secure", {
      echo: (_, { body }) => body,
      *count() {
        yield* [1, 2];
      },
    });
    await mesh.agent("helper", { relay: () => call("count") });
    assert.ok(noise.equals(await operator.call("echo", noise)));
    assert.deepEqual(await all(operator.stream("count")), [1, 2]);
    const events = await all(operator.tasks.events((await operator.tasks.submit("relay")).task_id));
    assert.deepEqual(events.at(-1).task.reply, [1, 2]);
  });

  test("a job with its folder, log and artifacts", async () => {
    mesh.reach(["worker", "--gpus", "none"]);
    mesh.write("project/noise", noise);
    const { job_id } = await operator.jobs.submit({ command: "cp noise copy; echo done", dir: mesh.path("project") });
    assert.deepEqual(await all(operator.jobs.logs(job_id, { follow: true })), ["done\n"]);
    await operator.jobs.download(job_id, mesh.path("saved"));
    assert.ok(noise.equals(readFileSync(mesh.path("saved/copy"))));
  });

  test("trust comes from the variable or the system", async () => {
    const source = `import { call } from "reach-client"; console.log(await call("count"));`;
    for (const variable of ["REACH_CA_FILE", "SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"]) {
      assert.equal(await mesh.node(source, { [variable]: caFile }).output(), "[ 1, 2 ]\n");
    }
  });

  test("an untrusted or misnamed certificate is an error at once", async () => {
    const other = mesh.selfSigned("other").certificate;
    const misnamed = url.replace("127.0.0.1", "localhost");
    for (const options of [{ url }, { url, caFile: other }, { url: misnamed, caFile }]) {
      const started = performance.now();
      const { message } = await fails(new Client(options).call("count"), ReachableError, UNTRUSTED);
      assert.match(message, /REACH_CA_FILE/);
      assert.ok(performance.now() - started < 5000);
    }
    await fails(new Agent("wary", { url }).capability("one", () => 1).start(), ReachableError, UNTRUSTED);
  });

  test("Node's own switch does not turn verification off", async () => {
    const source = `import { call } from "reach-client"; await call("count").catch(({ code }) => console.log(code));`;
    assert.equal(await mesh.node(source, { NODE_TLS_REJECT_UNAUTHORIZED: "0" }).output(), `${UNTRUSTED.code}\n`);
  });

  test("a CA file without a certificate is named", () => {
    for (const name of ["missing", "sidecar.key"]) {
      assert.throws(() => new Client({ url, caFile: mesh.path(name) }), /REACH_CA_FILE/);
    }
  });

  test("a call outlasts a crash of the sidecar", async () => {
    await mesh.restart("SIGKILL");
    assert.deepEqual(await until("the agent is back", () => operator.call("count")), [1, 2]);
  });
}

await withMesh("a sidecar with a self-signed certificate", declare, { tls: true });
