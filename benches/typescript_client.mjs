// The Node side of typescript_client.py. `serve` runs two echo agents; `time PAYLOAD_FILE TURNS` prints medians in ms.

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import http from "node:http";
import { Agent, call } from "reach-client";

const { REACH_URL, REACH_TOKEN } = process.env;
const { hostname, port } = new URL(REACH_URL);
const keepAlive = new http.Agent({ keepAlive: true, noDelay: true });

function readJson(message, then) {
  const chunks = [];
  message.on("data", (chunk) => chunks.push(chunk)).on("end", () => then(JSON.parse(Buffer.concat(chunks).toString())));
}

function bareCall(target, payload) {
  const path = `/v1/call?target=${target}&request_id=${randomUUID()}`;
  const headers = { authorization: `Bearer ${REACH_TOKEN}`, "content-type": "application/json" };
  return new Promise((resolve, reject) => {
    const request = http.request({ hostname, port, path, headers, method: "POST", agent: keepAlive }, (response) =>
      readJson(response, response.statusCode === 200 ? resolve : reject),
    );
    request.on("error", reject).end(Buffer.from(JSON.stringify(payload)));
  });
}

async function serve(barePort) {
  const echo = (request, response) =>
    readJson(request, (payload) => {
      response.setHeader("content-type", "application/json").end(Buffer.from(JSON.stringify(payload)));
    });
  http.createServer({ noDelay: true }, echo).listen(Number(barePort), "127.0.0.1");
  await new Agent("node-agent").capability("node_echo", (payload) => payload).run();
  process.exit();
}

/** The two take turns, also at going first, so that the machine's drift hits both alike. */
async function compare(actions, payload, turns) {
  const warmUp = Math.ceil(turns / 4);
  const times = [[], []];
  for (let turn = -warmUp; turn < turns; turn++) {
    for (const side of turn % 2 ? [0, 1] : [1, 0]) {
      const started = performance.now();
      const reply = await actions[side](payload);
      if (turn >= 0) times[side].push(performance.now() - started);
      if (turn === -warmUp) assert.deepEqual(reply, payload);
    }
  }
  return times.map((each) => each.sort((a, b) => a - b)[each.length >> 1]);
}

async function time(file, turns) {
  const payload = JSON.parse(readFileSync(file, "utf8"));
  const bare = (target) => (sent) => bareCall(target, sent);
  const calling = await compare([bare("echo"), (sent) => call({ target: "echo" }, sent)], payload, Number(turns));
  const serving = await compare([bare("node-bare"), bare("node-agent")], payload, Number(turns));
  console.log(JSON.stringify({ Calling: calling, Serving: serving }));
}

const [command, ...words] = process.argv.slice(2);
await { serve, time }[command](...words);
