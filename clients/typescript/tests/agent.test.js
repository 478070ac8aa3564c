import assert from "node:assert/strict";
import { request } from "node:http";
import { setImmediate as nextTurn } from "node:timers/promises";
import { call, Client, ForbiddenError, InternalError, InvalidError, ReachableError } from "reach-client";
import { all, fails, gate, until, withMesh } from "./mesh.js";

/** Its `hold` answers once the file named in the payload exists. */
const HOLDER = `
  import { existsSync } from "node:fs";
  import { setTimeout as sleep } from "node:timers/promises";
  import { Agent } from "reach-client";
  const agent = new Agent("holder").capability("hold", async (file) => {
    console.log("holding");
    while (!existsSync(file)) await sleep(10);
    return agent.id;
  });
  await agent.run();
  console.log("stopped");`;

function statusOf(url, headers) {
  return new Promise((resolve, reject) => {
    const options = { method: "POST", agent: false, headers: { "reach-sender": "operator", ...headers } };
    request(url, options, (response) => resolve(response.resume().statusCode)).on("error", reject).end("{}");
  });
}

await withMesh("an agent", (mesh, test) => {
  const endpointOf = async (id) => (await mesh.api(`/v1/agents/${id}`)).instances[0].endpoint;

  test("passes each call's context on, through timers and generators", async () => {
    await mesh.agent("inner", { inner: (_, { chain, sender_verified }) => [chain.join(), sender_verified] });
    const handlers = {
      outer: () => nextTurn().then(() => call("inner")),
      async *outer_stream() {
        yield await call("inner");
        yield await call("inner");
      },
      recurse: () => call("outer"),
    };
    await mesh.agent("outer", handlers, { token: mesh.token("outer") });
    const senders = Array.from({ length: 10 }, (_, number) => `s${number}`);
    const replies = await Promise.all(senders.map((sender) => mesh.client.call("outer", {}, { sender })));
    assert.deepEqual(replies, senders.map((sender) => [`${sender},outer,inner`, true]));
    const items = await all(mesh.client.stream("outer_stream", {}, { sender: "ann" }));
    assert.deepEqual(items, Array(2).fill(["ann,outer,inner", true]));
    assert.equal((await fails(mesh.client.call("recurse"), InternalError)).agent_reply.code, "loop_detected");
    await fails(mesh.client.call({ target: "outer" }), InternalError, { agent_status: 400 });
  });

  test("logs a handler's failure, and tells the caller nothing of it", async () => {
    const circle = {};
    circle.circle = circle;
    await mesh.agent("faulty", { boom: () => JSON.parse("/secret/path"), circle: () => circle });
    for (const capability of ["boom", "circle"]) {
      const agent_reply = { error: "The agent failed. Its log has the cause." };
      await fails(mesh.client.call(capability), InternalError, { agent_status: 500, agent_reply });
    }
    assert.match(mesh.log.join(), /boom failed.*SyntaxError.*agent\.test\.js/s);
  });

  test("answers only its sidecar", async () => {
    let runs = 0;
    await mesh.agent("vault", { open: () => ++runs });
    const endpoint = await endpointOf("vault");
    for (const headers of [{}, { "reach-secret": "" }, { "reach-secret": "0".repeat(64) }]) {
      assert.equal(await statusOf(endpoint, headers), 403);
    }
    assert.equal(await mesh.client.call("open"), 1);
  });

  test("has its manifest's fields and access rules", async () => {
    const options = { description: "Guarded", max_concurrency: 3, ttl: 90, allow_scope: { callers: ["ann"] } };
    await fails(mesh.agent("guarded", {}, options), ForbiddenError, { code: "token_required" });
    await fails(mesh.agent("a b", {}), InvalidError, { code: "bad_manifest" });
    await mesh.agent("guarded", { guarded: (_, { sender }) => sender }, { ...options, token: mesh.token("guarded") });
    const { agent, ttl } = (await mesh.api("/v1/agents/guarded")).manifest;
    assert.deepEqual([agent.description, agent.max_concurrency, ttl], ["Guarded", 3, 90]);
    const as = (holder) => new Client({ url: mesh.url, token: mesh.token(holder) });
    assert.equal(await as("ann").call("guarded"), "ann");
    await fails(as("bob").call({ target: "guarded" }), ForbiddenError, { code: "caller_not_allowed" });
  });

  test("renews its lease, and registers again when it is forgotten", async () => {
    await mesh.agent("brief", { brief: () => "here" }, { ttl: 3 });
    const timeLeft = async () => (await mesh.api("/v1/agents/brief")).instances[0].expires_in;
    let last = await timeLeft();
    await until("the lease grows", async () => last < (last = await timeLeft()));
    await mesh.api("/v1/agents/brief?forget=true", "DELETE");
    await mesh.untilLive("brief");
    assert.equal(await mesh.client.call("brief"), "here");
  });

  test("is replaced under load without a failed call", async () => {
    const start = (name) => mesh.agent("relay", { relay: () => nextTurn(name) }, { shutdown_timeout: 30 });
    const answered = new Set();
    let [current, isDone] = [await start(0), false];
    const load = Array.from({ length: 8 }, async () => {
      while (!isDone) answered.add(await mesh.client.call("relay", {}, { request_id: null }));
    });
    const replacing = (async () => {
      for (let name = 1; name <= 5; name++) {
        const next = await start(name);
        await current.stop();
        current = next;
        await until("the new instance answers", () => answered.has(name));
      }
    })();
    await Promise.all([...load, replacing.finally(() => (isDone = true))]);
  });

  test("stops waiting for a call after shutdown_timeout, and stops on a signal", async () => {
    const [served, controller] = [gate(), new AbortController()];
    const agent = mesh.newAgent("stuck", { shutdown_timeout: 0.1, restart_grace: 0 });
    const running = agent.capability("stick", () => (served.open(), gate())).run(controller);
    await mesh.untilLive("stuck");
    const lost = fails(mesh.client.call("stick", {}, { request_id: null }), InternalError, { code: "connection_lost" });
    await served;
    controller.abort();
    await Promise.all([running, lost]);
    await fails(mesh.client.call({ target: "stuck" }), ReachableError, { code: "agent_expired" });
  });

  test("leaves on SIGTERM, finishes its call and exits", async () => {
    const holder = mesh.node(HOLDER);
    await mesh.untilLive("holder");
    const calling = mesh.client.call("hold", mesh.path("go"), { request_id: null });
    await until("it has the call", () => holder.stdout.includes("holding"));
    const exit = holder.stop();
    await until("it has left", async () => (await mesh.client.discover("hold")).length === 0);
    mesh.write("go", "");
    assert.deepEqual([await calling, await exit], ["holder", 0]);
    await until("run() has returned", () => holder.stdout.includes("stopped"));
  });

  test("comes back after SIGKILL, and no call fails", async () => {
    const first = mesh.node(HOLDER);
    await mesh.untilLive("holder");
    await first.stop("SIGKILL");
    mesh.node(HOLDER);
    assert.equal(await mesh.client.call("hold", mesh.folder), "holder");
  });

  test("serves the manifest file's id under reach run", async () => {
    const manifest = mesh.write("manifest.json", '{"id": "given", "capabilities": ["hold"], "health": "/up"}');
    const run = mesh.reach(["run", manifest, "--", process.execPath, mesh.write("holder.js", HOLDER)]);
    await mesh.untilLive("given");
    assert.equal(await mesh.client.call({ target: "given" }, mesh.folder), "given");
    assert.equal((await mesh.api("/v1/agents/given")).instances.length, 1);
    assert.equal(await run.stop(), 0);
    await until("run() has returned", () => run.stdout.includes("stopped"));
  });
});
