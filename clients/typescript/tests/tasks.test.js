import assert from "node:assert/strict";
import { CancelledError, InvalidError, Refusal, TimeoutError } from "reach-client";
import { all, fails, gate, until, withMesh } from "./mesh.js";

await withMesh("tasks", (mesh, test) => {
  const { tasks, discover } = mesh.client;

  test("a task is waited for, cancelled, retried and rated", async () => {
    const release = gate();
    await mesh.agent("patient", { wait: () => release });
    const { task_id } = await tasks.submit("wait");
    await until("it runs", async () => (await tasks.wait(task_id, { timeout: 0.05 })).status === "running");
    await fails(tasks.result(task_id, { timeout: 0 }), TimeoutError, { task_id });
    await fails(tasks.wait(task_id, { signal: AbortSignal.timeout(50) }), DOMException);
    assert.equal((await tasks.cancel(task_id)).status, "cancelled");
    await fails(tasks.result(task_id), CancelledError, { code: "cancelled" });

    release.open(Buffer.from([0xff, 0]));
    await tasks.retry(task_id);
    assert.deepEqual(await tasks.result(task_id), Buffer.from([0xff, 0]));
    await tasks.rate(task_id, 4);
    await until("the rating counts", async () => (await discover("wait"))[0].stats.rating === 4);
    await fails(tasks.get("0".repeat(32)), InvalidError, { code: "not_found" });
  });

  test("events carry states and output, and resume after an id", async () => {
    const release = gate();
    await mesh.agent("writer", {
      async *write() {
        yield Buffer.from("first: é\n");
        yield await release;
      },
    });
    const { task_id } = await tasks.submit("write");
    let after;
    for await (const event of tasks.events(task_id)) {
      after = event.id;
      if (event.event !== "output") continue;
      assert.deepEqual([event.attempt, event.data], [1, "first: é\n"]);
      break;
    }
    release.open(Buffer.from([0xff]));
    const rest = await all(tasks.events(task_id, { after }));
    assert.deepEqual(rest.flatMap(({ data }) => data ?? []), [Buffer.from([0xff])]);
    assert.equal(rest.at(-1).task.status, "succeeded");
    assert.deepEqual(await all(tasks.events(task_id, { after: rest.at(-1).id })), []);
  });

  test("a refusal with retry_after has the task run again under the same key", async () => {
    const keys = [];
    await mesh.agent("warming", {
      warm(_, { attempt, idempotency_key }) {
        keys.push(idempotency_key);
        if (attempt === 1) throw new Refusal("Still cold.", { retry_after: 0 });
        return attempt;
      },
    });
    assert.equal(await tasks.result((await tasks.submit("warm")).task_id), 2);
    assert.deepEqual(keys, [keys[0], keys[0]]);
    assert.match(keys[0], /^reach:/);
  });

  test("an agent gets the callback of a task that it submitted", async () => {
    const received = gate();
    const planner = mesh.newAgent("planner").onResult((task, { sender }) => received.open([task, sender]));
    await planner.start();
    const { task_id } = await planner.client.tasks.submit("warm", {}, { callback: true });
    const [task, sender] = await received;
    assert.deepEqual([task.task_id, task.status, task.reply, sender], [task_id, "succeeded", 2, "warming"]);
  });

  test("events keep every character, and only a newline ends a line", async () => {
    const text = "é \u2028 \u2029 \x85 \r 😀";
    await mesh.agent("speaker", {
      async *speak() {
        yield text;
      },
    });
    const events = await all(tasks.events((await tasks.submit("speak")).task_id));
    const output = events.filter(({ event }) => event === "output").map(({ data }) => data);
    assert.deepEqual([JSON.parse(output.join("")), events.at(-1).task.reply], [text, text]);
    assert.deepEqual(await all(mesh.client.stream("speak")), [text]);
  });

  test("a key that looks like the sidecar's own is a key", async () => {
    let runs = 0;
    await mesh.agent("tally", { tally: () => ++runs });
    const options = { request_id: `reach:${"0123456789abcdef".repeat(2)}` };
    const first = await mesh.client.callRaw("tally", {}, options);
    const repeat = await tasks.submit("tally", {}, options);
    assert.deepEqual([repeat.task_id, runs], [first.task_id, 1]);
  });

  test("a list goes through every page", async () => {
    await mesh.agent("quick", { quick: () => 1 });
    const submit = () => mesh.operator.callRaw("quick", {}, { sender: "lister" });
    const made = await Promise.all(Array.from({ length: 60 }, submit));
    const listed = await all(mesh.operator.tasks.list({ sender: "lister", status: "succeeded" }));
    const ids = (each) => each.map(({ task_id }) => task_id).sort();
    assert.deepEqual(ids(listed), ids(made));
  });
});
