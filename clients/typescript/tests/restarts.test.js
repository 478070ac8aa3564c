import assert from "node:assert/strict";
import { InternalError } from "reach-client";
import { all, fails, gate, until, withMesh } from "./mesh.js";

await withMesh("when the sidecar restarts", (mesh, test) => {
  const { call, stream, tasks } = mesh.client;

  test("an agent waits for it, and for the token file that it writes", async () => {
    await mesh.sidecar.stop();
    const source = `
      import { Agent } from "reach-client";
      await new Agent("early").capability("early", () => "worm").run();`;
    const early = mesh.node(source, { REACH_TOKEN_FILE: mesh.path("token") });
    await until("it misses the token", () => early.stderr.includes("cannot be read"));
    mesh.write("token", mesh.operatorToken);
    await until("it misses the sidecar", () => early.stderr.includes("No sidecar answers"));
    await mesh.up();
    await mesh.untilLive("early");
    assert.equal(await call("early"), "worm");
  });

  test("after SIGKILL, keyed calls and streams go on, and a plain call fails", async () => {
    const [release, served] = [gate(), []];
    await mesh.agent("steady", {
      hold: (name) => (served.push(name), release),
      async *count() {
        yield 1;
        yield await release;
      },
    });
    const keyed = call("hold", "keyed");
    const plain = fails(call("hold", "plain", { request_id: null }), InternalError, { delivered: "unknown" });
    const items = stream("count");
    assert.equal((await items.next()).value, 1);
    await until("the agent has both calls", () => served.length === 2);
    await mesh.restart("SIGKILL");
    release.open(2);
    assert.deepEqual([await keyed, await all(items)], [2, [2]]);
    await plain;
    assert.equal(served.filter((name) => name === "plain").length, 1);
  });

  test("after SIGTERM, waits and events go on, and a new call gets through", async () => {
    await (await mesh.agent("away", { away: () => "gone" })).stop();
    const { task_id } = await tasks.submit({ target: "away" });
    const [result, events] = [tasks.result(task_id), tasks.events(task_id)];
    assert.equal((await events.next()).value.task.status, "queued");
    const rest = all(events);
    await mesh.sidecar.stop();
    const meanwhile = call("early");
    await mesh.up();
    await mesh.agent("away", { away: () => "back" });
    assert.deepEqual([await result, await meanwhile], ["back", "worm"]);
    assert.deepEqual((await rest).flatMap(({ data }) => data ?? []), ['"back"']);
    assert.equal((await rest).at(-1).task.status, "succeeded");
  });
});
