import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { getEventListeners, once } from "node:events";
import * as reach from "reach-client";
import { all, fails, freePort, gate, server, until, withMesh } from "./mesh.js";

const { Bytes, Client, Refusal } = reach;

await withMesh("calls", (mesh, test) => {
  const { call, callRaw, discover, stream, streamRaw, tasks } = mesh.client;

  test("values come back as they were sent", async () => {
    await mesh.agent("echo", { echo: (payload) => payload });
    for (const value of [{ a: [1, 2.5, null] }, "42", "", "héllo 🌍", 0, false, null, "x".repeat(5e6)]) {
      assert.deepEqual(await call("echo", value), value);
    }
    assert.deepEqual(await call({ target: "echo" }), {});
  });

  test("integers beyond 2^53 keep their digits, sync and async", async () => {
    const payload = {
      big: [1223372036854775811n, -(10n ** 30n) - 1n, 2n ** 53n, 10n ** 400n],
      plain: [Number.MAX_SAFE_INTEGER, 1e21, 0.1234567890123456],
      'text \\" 1223372036854775811': "1223372036854775811 \\",
    };
    assert.deepEqual(await call("echo", payload), payload);
    assert.deepEqual(await tasks.result((await tasks.submit("echo", payload)).task_id), payload);
    assert.equal(await call("echo", 2n ** 64n + 1n), 2n ** 64n + 1n);
    assert.match((await callRaw("echo", payload)).body.toString(), /"big":\[1223372036854775811,-10{29}1,/);
  });

  test("bytes go both ways, with their type", async () => {
    await mesh.agent("mirror", { mirror: (_, { body, content_type }) => new Bytes(body, content_type) });
    const noise = randomBytes(300_000);
    assert.deepEqual(await call("echo", noise), noise);
    const reply = await callRaw("mirror", new Bytes(noise, "image/png"));
    assert.deepEqual([reply.body, reply.content_type, reply.agent], [noise, "image/png", "mirror"]);
    const exact = new Bytes(Buffer.from('{"a": 1.0}'), "application/json");
    assert.deepEqual((await callRaw("mirror", exact)).body, exact.data);
  });

  test("replies are read by their label, and loosely labelled JSON is JSON", async () => {
    const cases = [
      ["text/plain", "42", "42"],
      ["text/plain", '{"a": 1}', { a: 1 }],
      ["text/html; charset=utf-8", "[1]", [1]],
      ["text/html", "<p>", "<p>"],
      ["application/problem+json", "", null],
      ["application/octet-stream", "42", Buffer.from("42")],
      ["text/plain", [0xff], Buffer.from([0xff])],
    ];
    for (const [label, body, value] of cases) {
      assert.deepEqual(await call("mirror", new Bytes(Buffer.from(body), label)), value);
    }
  });

  test("every call has a new key unless told otherwise", async () => {
    let runs = 0;
    await mesh.agent("counter", { count: () => ++runs });
    const [first, second] = [await callRaw("count"), await callRaw("count")];
    assert.deepEqual([first.value(), second.value()], [1, 2]);
    assert.equal((await tasks.get(first.task_id)).status, "succeeded");
    assert.equal((await callRaw("count", {}, { request_id: null })).task_id, undefined);

    const options = { request_id: "a key & more+" };
    const [keyed, repeat] = [await callRaw("count", {}, options), await callRaw("count", {}, options)];
    assert.deepEqual([keyed.value(), keyed.replayed, repeat.value(), repeat.replayed], [4, false, 4, true]);
    await fails(call("count", { other: 1 }, options), reach.InvalidError, { code: "request_id_conflict" });
  });

  test("discovery finds by name, text and tag, and schemas are enforced", async () => {
    const input_schema = { type: "object", required: ["city"] };
    const fields = { description: "Forecasts the weather", tags: ["sky", "rain"], input_schema };
    await mesh.newAgent("weather").capability("forecast", fields, ({ city }) => city).start();
    for (const search of ["forcast", { q: "the weather" }, { tag: ["sky", "rain"] }]) {
      const found = (await discover(search)).map(({ agent_id, description }) => [agent_id, description]);
      assert.deepEqual(found, [["weather", "Forecasts the weather"]]);
    }
    await fails(call("forecast", {}), reach.InvalidError, { code: "payload_invalid" });
    assert.equal(await call("forecast", Buffer.from('{"city": "Oslo"}')), "Oslo");
  });

  test("each error type has its class, with the error's facts", async () => {
    const missing = { code: "no_provider", delivered: "no", retryable: false, trace_id: "t-1" };
    const error = await fails(call("nothing", {}, { trace_id: "t-1" }), reach.ReachableError, missing);
    assert.ok(error instanceof reach.ReachError);
    assert.match(error.stack, /^ReachableError: /);
    const impostor = new Client({ url: mesh.url, token: "wrong" });
    await fails(impostor.call("echo"), reach.ForbiddenError, { code: "bad_token" });
    await fails(call("echo", {}, { no_such_field: 1 }), reach.InvalidError, { code: "bad_request" });
    await fails(call("echo", Buffer.alloc(65 << 20)), reach.InvalidError, { code: "too_large" });
    const loop = { code: "loop_detected", chain: ["echo", "echo"] };
    await fails(call("echo", {}, { sender: "echo" }), reach.LoopError, loop);

    const limited = { token: mesh.token("scarce"), allow_scope: { rate_limit: "1/h" } };
    await mesh.agent("scarce", { scarce: () => 1 }, limited);
    await call("scarce");
    assert.ok((await fails(call("scarce"), reach.BusyError, { code: "rate_limited" })).retry_after > 0);
  });

  test("an agent's own error has its status and words", async () => {
    await mesh.agent("picky", { picky: () => Promise.reject(new Refusal("No such city.", { status: 404 })) });
    const facts = { code: "agent_error", agent: "picky", agent_status: 404, agent_reply: { error: "No such city." } };
    const error = await fails(call("picky"), reach.InternalError, facts);
    assert.match(error.message, /No such city/);
    await fails(tasks.result(error.task_id), reach.InternalError, facts);
    await fails(all(stream("picky")), reach.InternalError, facts);
  });

  test("a call that times out ran once, and its task goes on", async () => {
    const [release, runs] = [gate(), []];
    await mesh.agent("slow", { slow: () => (runs.push(1), release) });
    const error = await fails(call("slow", {}, { timeout: 0.3 }), reach.TimeoutError, { code: "deadline_exceeded" });
    release.open("late");
    assert.equal(await tasks.result(error.task_id), "late");
    assert.equal(await call("slow", {}, { request_id: error.request_id }), "late");
    assert.equal(runs.length, 1);
  });

  test("an abort stops the agent's work, unless the caller holds the key", async () => {
    const served = [];
    await mesh.agent("idler", { idle: (_, each) => (served.push(each), once(each.signal, "abort")) });
    const abortOnceServed = async (options) => {
      const [controller, count] = [new AbortController(), served.length];
      const calling = call("idle", {}, { ...options, signal: controller.signal });
      await until("the agent has the call", () => served.length > count);
      controller.abort(new RangeError("enough"));
      await fails(calling, RangeError);
      return served.at(-1);
    };
    const [kept, plain] = [await abortOnceServed({ request_id: "kept" }), await abortOnceServed({ request_id: null })];
    await fails(tasks.result((await abortOnceServed({})).task_id), reach.CancelledError);
    await until("the work stops", () => plain.signal.aborted && served.at(-1).signal.aborted);
    assert.equal((await tasks.get(kept.task_id)).status, "running");
    await fails(call("idle", {}, { signal: AbortSignal.abort() }), Error, { name: "AbortError" });
    assert.equal(served.length, 3);

    const { signal } = new AbortController();
    await call("echo", 1, { signal });
    await until("no listener is left behind", () => getEventListeners(signal, "abort").length === 0);
  });

  for (const [kind, options] of Object.entries({ keyed: {}, plain: { request_id: null } })) {
    test(`each item of a ${kind} stream arrives before the next is made`, async () => {
      const gates = [gate(), gate()];
      await mesh.agent(`${kind}-talker`, {
        async *[`talk_${kind}`]() {
          yield { n: 2n ** 60n + 1n };
          yield await gates[0];
          yield await gates[1];
        },
      });
      const items = [];
      for await (const item of stream(`talk_${kind}`, {}, options)) {
        gates[items.length]?.open(["two\nlines", "é".repeat(200_000)][items.length]);
        items.push(item);
      }
      assert.deepEqual(items, [{ n: 2n ** 60n + 1n }, "two\nlines", "é".repeat(200_000)]);
      assert.deepEqual(await call(`talk_${kind}`, {}, options), items);
    });

    test(`a ${kind} stream times out, and leaving one ends its generator`, async () => {
      const ended = [];
      await mesh.agent(`${kind}-staller`, {
        async *[`stall_${kind}`](name, { signal }) {
          try {
            yield 1;
            await once(signal, "abort");
            yield 2;
          } finally {
            ended.push(name);
          }
        },
      });
      await fails(all(stream(`stall_${kind}`, "late", { ...options, timeout: 0.5 })), reach.TimeoutError);
      for await (const _ of stream(`stall_${kind}`, "left", options)) break;
      await until("the generator has ended", () => ended.includes("left"));
    });
  }

  test("generators may be sync, empty, or of bytes", async () => {
    await mesh.agent("maker", {
      *each(items) {
        yield* items;
      },
      *words() {
        yield new Bytes(Buffer.from([0x61, 0xc3]), "text/plain");
        yield Buffer.from([0xa9]);
      },
    });
    assert.deepEqual(await all(stream("each", [])), []);
    assert.equal((await callRaw("each", [1])).content_type, "application/x-ndjson");
    assert.equal(Buffer.concat(await all(streamRaw("each", [1, { a: 2 }]))).toString(), '1\n{"a":2}\n');
    assert.equal((await all(stream("words"))).join(""), "aé");
    assert.deepEqual(await all(stream("echo", [1, 2])), [[1, 2]]);
  });

  test("a slow reader holds the generator back", async () => {
    let made = 0;
    await mesh.agent("hose", {
      *hose() {
        for (made = 0; made < 200; made++) yield Buffer.alloc(1e6);
      },
    });
    let [received, lead] = [0, 0];
    for await (const chunk of streamRaw("hose", {}, { request_id: null })) {
      received += chunk.length;
      lead = Math.max(lead, made * 1e6 - received);
    }
    assert.equal(received, 200e6);
    assert.ok(lead < 100e6, `the agent was ${lead} bytes ahead`);
  });

  test("a generator that throws never looks complete", async () => {
    await mesh.agent("breaker", {
      async *crack(first, { attempt }) {
        yield first ?? attempt;
        if (attempt === 1) throw new Error("cracked");
        yield "whole";
      },
    });
    await fails(all(stream("crack", 0, { request_id: null })), reach.InternalError);
    await fails(all(stream("crack", 0, { max_attempts: 1 })), reach.InternalError, { code: "connection_lost" });
    assert.deepEqual(await all(stream("crack", "same")), ["same", "whole"]);
  });

  test("a stream whose next run differs is an error, not a mix", async () => {
    const seen = gate();
    await mesh.agent("fickle", {
      async *fickle(_, { attempt }) {
        yield attempt;
        if (attempt === 1) throw await seen;
      },
    });
    const items = stream("fickle");
    assert.equal((await items.next()).value, 1);
    seen.open(new Error("cracked"));
    const { request_id } = await fails(items.next(), reach.InternalError, { code: "stream_changed" });
    assert.deepEqual(await all(stream("fickle", {}, { request_id })), [2]);
  });

  test("the environment gives the URL, the token and the context", async () => {
    await mesh.agent("who", { who: (_, { sender, sender_verified, chain }) => [sender, sender_verified, chain] });
    const source = `import { call } from "reach-client"; console.log(JSON.stringify(await call("who")));`;
    const ask = async (env) => JSON.parse(await mesh.node(source, env).output());
    const token = mesh.token("ann");
    assert.deepEqual(await ask({ REACH_TOKEN: token }), ["ann", true, ["ann", "who"]]);
    assert.deepEqual(await ask({ REACH_TOKEN_FILE: mesh.write("token", `${token}\n`) }), ["ann", true, ["ann", "who"]]);
    await mesh.agent("parent", { spawn: (_, { context }) => ask({ REACH_CONTEXT: context }) });
    assert.deepEqual(await call("spawn"), ["parent", false, ["parent", "who"]]);
  });

  test("a wrong address fails at once, and redirects are not followed", async (t) => {
    const nowhere = new Client({ url: `http://127.0.0.1:${await freePort()}` });
    const signal = AbortSignal.timeout(5000);
    await fails(nowhere.call("echo", 1, { signal }), reach.ReachableError, { code: "no_sidecar", delivered: "no" });

    const paths = [];
    const url = await server(t, (request, response) => {
      paths.push(request.url);
      response.writeHead(307, { location: "/elsewhere" }).end();
    });
    await fails(new Client({ url: `${url}/base/` }).discover(), reach.ReachableError, { code: "not_a_sidecar" });
    assert.deepEqual(paths, ["/base/v1/discover"]);
  });

  test("calls share one connection, and a silent sidecar does not outlast the timeout", async (t) => {
    const sockets = new Set();
    const url = await server(t, (request, response) => {
      sockets.add(request.socket);
      if (request.url.includes("capability=quick")) response.end("1");
    });
    const client = new Client({ url });
    for (let count = 0; count < 5; count++) assert.equal(await client.call("quick"), 1);
    assert.equal(sockets.size, 1);
    await fails(client.call("silent", {}, { timeout: 0.05 }), reach.TimeoutError);
  });

  test("no reply waits for a delayed acknowledgement", async () => {
    const times = [];
    for (let count = 0; count < 21; count++) {
      const started = performance.now();
      await all(stream("each", [1, 2, 3], { request_id: null }));
      times.push(performance.now() - started);
    }
    assert.ok(times.sort((a, b) => a - b)[10] < 35, `Nagle's algorithm costs 40 ms, and calls took ${times}`);
  });
});
