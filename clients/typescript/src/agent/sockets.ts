/** Which user is at the other end of a loopback connection. Only Linux tells. */

import { readFile } from "node:fs/promises";

const [ESTABLISHED, LISTENING] = ["01", "0A"];

let lastRead: Promise<unknown> = Promise.resolve();
let nextRead: Promise<string> | undefined;

/** Empty where the system has none. A read takes milliseconds, so connections that come during one share the next. */
export function socketTable(): Promise<string> {
  nextRead ??= lastRead.then(async () => {
    nextRead = undefined;
    const reads = ["/proc/net/tcp", "/proc/net/tcp6"].map((path) => readFile(path, "latin1").catch(() => ""));
    return (await Promise.all(reads)).join("");
  });
  return (lastRead = nextRead);
}

/** Whether the peer runs as the agent's user or as the sidecar's, either of whom could take over the agent anyway. */
export function isFromTrustedUser(table: string, ports: { agent: number; peer: number; sidecar: number }): boolean {
  const rows = table.split("\n").map((line) => {
    const [, local = "", remote = "", state, , , , user] = line.trim().split(/\s+/);
    return { local, remote, state, user };
  });
  const portOf = (address: string) => parseInt(address.slice(-4), 16);
  const listenersOn = (port: number) => rows.filter(({ local, state }) => state === LISTENING && portOf(local) === port);
  const ours = listenersOn(ports.agent);
  if (ours.length === 0) return true;
  const trusted = [...ours, ...listenersOn(ports.sidecar)].map(({ user }) => user);
  // A closed socket is listed as root's, whoever opened it.
  return rows.some(
    ({ local, remote, state, user }) =>
      state === ESTABLISHED && portOf(local) === ports.peer && portOf(remote) === ports.agent && trusted.includes(user),
  );
}
