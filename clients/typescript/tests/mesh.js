/** A mesh for one test file: a real sidecar with its own data folder and port, and the processes around it. */

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { createServer, get } from "node:http";
import https from "node:https";
import { dirname, join, resolve } from "node:path";
import { after, describe, it } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Agent, Client } from "reach-client";

const { REACH } = process.env;
const PATIENCE_MS = 30_000;

for (const name of Object.keys(process.env)) {
  if (/^(REACH_|PORT$|CUDA_)/.test(name)) delete process.env[name];
}

/** Declares a suite whose tests share one mesh, and run in order. */
export async function withMesh(name, declare, { tls = false } = {}) {
  const mesh = new Mesh(await freePort(), tls);
  await mesh.up();
  mesh.operatorToken = mesh.token("--operator");
  mesh.operator = new Client({ url: mesh.url, token: mesh.operatorToken, caFile: mesh.caFile });
  describe(name, () => {
    after(() => mesh.close());
    declare(mesh, (title, body) => it(title, { timeout: 2 * PATIENCE_MS }, body));
  });
}

class Mesh {
  #processes = [];
  #agents = [];
  #tlsFlags = [];
  /** What the agents have logged. */
  log = [];

  constructor(port, tls) {
    // Inside the project, so that scripts there find the installed package.
    this.folder = mkdtempSync(resolve("mesh-"));
    this.listen = `127.0.0.1:${port}`;
    this.url = `${tls ? "https" : "http"}://${this.listen}`;
    if (tls) {
      const { certificate, key } = this.selfSigned("sidecar");
      this.caFile = certificate;
      this.#tlsFlags = ["--tls-cert", certificate, "--tls-key", key];
    }
    this.client = new Client({ url: this.url, caFile: this.caFile });
    this.env = { ...process.env, REACH_DATA_DIR: this.path("data"), REACH_BUSY_POLL: "0" };
  }

  path(name) {
    return join(this.folder, name);
  }

  write(name, content, mode) {
    mkdirSync(dirname(this.path(name)), { recursive: true });
    writeFileSync(this.path(name), content, { mode });
    return this.path(name);
  }

  selfSigned(name) {
    const [certificate, key] = [this.path(`${name}.crt`), this.path(`${name}.key`)];
    const subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"];
    const files = ["-out", certificate, "-keyout", key];
    execFileSync("openssl", ["req", "-x509", "-newkey", "rsa:2048", "-nodes", ...subject, ...files], { stdio: "pipe" });
    return { certificate, key };
  }

  async up(...flags) {
    this.sidecar = this.reach(["up", "--listen", this.listen, ...this.#tlsFlags, ...flags]);
    await until("the sidecar is ready", () => this.#isReady());
  }

  /** Not by `fetch`, which takes no CA file. */
  async #isReady() {
    const request = this.caFile
      ? https.get(`${this.url}/readyz`, { ca: readFileSync(this.caFile) })
      : get(`${this.url}/readyz`);
    const [response] = await once(request, "response");
    return response.resume().statusCode === 200;
  }

  async restart(signal) {
    await this.sidecar.stop(signal);
    await this.up();
  }

  token(holder) {
    return execFileSync(REACH, ["token", holder], { env: this.env, encoding: "utf8", stdio: "pipe" }).trim();
  }

  reach(words, env) {
    return this.#spawn(REACH, words, env);
  }

  /** Runs a module in a process of its own, with the sidecar's URL in its environment. */
  node(source, env) {
    const script = this.write(`script-${this.#processes.length}.js`, source);
    return this.#spawn(process.execPath, [script], { REACH_URL: this.url, ...env });
  }

  #spawn(program, words, env) {
    const child = spawn(program, words, { cwd: this.folder, env: { ...this.env, ...env }, stdio: "pipe" });
    const running = { stdout: "", stderr: "", exit: once(child, "exit").then(([code, signal]) => code ?? signal) };
    for (const name of ["stdout", "stderr"]) child[name].on("data", (data) => (running[name] += data));
    running.stop = (signal = "SIGTERM") => (child.kill(signal), running.exit);
    running.output = async () => {
      await once(child, "close");
      assert.equal(await running.exit, 0, running.stderr);
      return running.stdout;
    };
    this.#processes.push(running);
    return running;
  }

  /** An agent that is not started yet. */
  newAgent(id, options) {
    const log = (message, error) => this.log.push(`${message} ${error?.stack ?? ""}`);
    const agent = new Agent(id, { url: this.url, caFile: this.caFile, log, shutdown_timeout: 1, ...options });
    this.#agents.push(agent);
    return agent;
  }

  async agent(id, handlers, options) {
    const agent = this.newAgent(id, options);
    for (const [name, handler] of Object.entries(handlers)) agent.capability(name, handler);
    await agent.start();
    return agent;
  }

  /** The HTTP API without the client, as an operator. */
  async api(path, method = "GET", body = undefined) {
    const headers = { authorization: `Bearer ${this.operatorToken}` };
    const response = await fetch(this.url + path, { method, headers, body: JSON.stringify(body) });
    return JSON.parse((await response.text()) || "null");
  }

  untilLive(id) {
    return until(`${id} is live`, async () => (await this.api(`/v1/agents/${id}`)).state === "live");
  }

  async close() {
    await Promise.all(this.#agents.map((agent) => agent.stop()));
    for (const running of this.#processes.reverse()) await running.stop();
    rmSync(this.folder, { recursive: true });
  }
}

export async function until(fact, holds) {
  let trouble;
  for (const deadline = Date.now() + PATIENCE_MS; Date.now() < deadline; await sleep(20)) {
    try {
      const value = await holds();
      if (value) return value;
    } catch (error) {
      trouble = error;
    }
  }
  throw new Error(`waited in vain until ${fact}`, { cause: trouble });
}

/** A plain HTTP server that ends with the test. Returns its URL. */
export async function server(test, handle) {
  const listening = createServer(handle).listen(0, "127.0.0.1");
  test.after(() => {
    listening.close();
    listening.closeAllConnections();
  });
  await once(listening, "listening");
  return `http://127.0.0.1:${listening.address().port}`;
}

export async function freePort() {
  const probe = createServer().listen(0, "127.0.0.1");
  await once(probe, "listening");
  const { port } = probe.address();
  await new Promise((resolve) => probe.close(resolve));
  return port;
}

/** A promise that its `open` resolves. */
export function gate() {
  let open;
  return Object.assign(new Promise((resolve) => (open = resolve)), { open });
}

export async function all(stream) {
  const items = [];
  for await (const item of stream) items.push(item);
  return items;
}

/** Checks the error's class and facts, and returns it. */
export async function fails(promise, kind, facts = {}) {
  const error = await promise.then(
    (value) => assert.fail(`expected ${kind.name}, got ${value}`),
    (thrown) => thrown,
  );
  assert.ok(error instanceof kind, `expected ${kind.name}, got ${error?.stack}`);
  for (const [name, value] of Object.entries(facts)) assert.deepEqual(error[name], value, `${name} of ${error}`);
  return error;
}
