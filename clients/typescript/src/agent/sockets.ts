/** Which user is at the other end of a loopback connection. Only Linux tells. */

import { readFile } from "node:fs";
import { promisify } from "node:util";

const LISTENING = "0A";
/** Only connected and listening sockets: a closed one is listed as root's, whoever opened it. */
const ROW = /: \w+:(\w{4}) \w+:(\w{4}) (01|0A) \S+ \S+ \w+ +(\d+) /g;

/** In Node 18, the one in `fs/promises` stops after the first page of these files. */
const readWhole = promisify(readFile);

let lastRead: Promise<unknown> = Promise.resolve();
let nextRead: Promise<string> | undefined;

/** Empty where the system has none. A read takes milliseconds, so connections that come during one share the next. */
export function socketTable(): Promise<string> {
  nextRead ??= lastRead.then(async () => {
    nextRead = undefined;
    const reads = ["/proc/net/tcp", "/proc/net/tcp6"].map((path) => readWhole(path, "latin1").catch(() => ""));
    return (await Promise.all(reads)).join("");
  });
  return (lastRead = nextRead);
}

/** Whether the peer runs as the agent's user or as the sidecar's, either of whom could take over the agent anyway. */
export function isFromTrustedUser(table: string, ports: { agent: number; peer: number; sidecar: number }): boolean {
  const rows = Array.from(table.matchAll(ROW), ([, local = "", remote = "", state, user]) => ({
    local: parseInt(local, 16),
    remote: parseInt(remote, 16),
    state,
    user,
  }));
  const listenersOn = (port: number) => rows.filter(({ local, state }) => state === LISTENING && local === port);
  const ours = listenersOn(ports.agent);
  if (ours.length === 0) return true;
  const trusted = [...ours, ...listenersOn(ports.sidecar)].map(({ user }) => user);
  const peers = rows.filter(({ local, remote }) => local === ports.peer && remote === ports.agent);
  return peers.some(({ user }) => trusted.includes(user));
}
