/** Keeps out all but the sidecar: whoever else reached the port could forge the `Reach-*` headers. */

import { randomBytes, timingSafeEqual } from "node:crypto";
import type { IncomingMessage } from "node:http";
import type { Socket } from "node:net";
import { isFromTrustedUser, socketTable } from "./sockets.js";

export class Guard {
  readonly path: string;
  readonly #sidecarPort: number;
  readonly #verdicts = new WeakMap<Socket, Promise<boolean>>();

  /** Under `reach run` the manifest file sets the endpoint, so there can be no secret in it. */
  constructor(sidecar: URL, private readonly hasSecret: boolean) {
    this.path = `/${randomBytes(16).toString("hex")}`;
    this.#sidecarPort = Number(sidecar.port);
  }

  async admits({ url = "", headers, socket }: IncomingMessage): Promise<boolean> {
    // A page cannot leave these out, and the sidecar never sends them.
    if ("origin" in headers || "sec-fetch-site" in headers) return false;
    if (this.hasSecret && !this.#isOurPath(Buffer.from(url))) return false;
    if (!this.#verdicts.has(socket)) this.#verdicts.set(socket, this.#checkUser(socket));
    return this.#verdicts.get(socket) ?? false;
  }

  #isOurPath(given: Buffer): boolean {
    return given.length === this.path.length && timingSafeEqual(given, Buffer.from(this.path));
  }

  /** A table that changes while it is read can lack a row, so a refusal takes a second look. */
  async #checkUser({ localPort = 0, remotePort = 0 }: Socket): Promise<boolean> {
    const ports = { agent: localPort, peer: remotePort, sidecar: this.#sidecarPort };
    return isFromTrustedUser(await socketTable(), ports) || isFromTrustedUser(await socketTable(), ports);
  }
}
