/** The agent's port on loopback, and closing it without cutting calls off. */

import { timingSafeEqual } from "node:crypto";
import { once } from "node:events";
import { createServer, type IncomingMessage, type Server, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { sendError } from "./answer.js";

export class Listener {
  readonly #server: Server;
  readonly #calls = new Set<ServerResponse>();

  constructor(secret: string, serve: (request: IncomingMessage, response: ServerResponse) => Promise<void>) {
    const expected = Buffer.from(secret);
    this.#server = createServer({ noDelay: true, maxHeaderSize: 64 * 1024 }, async (request, response) => {
      this.#calls.add(response);
      response.on("close", () => this.#finish(response));
      // Anyone else who reached the port could forge the `Reach-*` headers.
      const given = Buffer.from(String(request.headers["reach-secret"] ?? ""), "latin1");
      if (given.length === expected.length && timingSafeEqual(given, expected)) await serve(request, response);
      else sendError(response, 403, { error: "Only this agent's sidecar may call it." });
    });
    // Closing an idle connection could cross with the sidecar's next call on it.
    this.#server.keepAliveTimeout = 0;
  }

  async open(port: number): Promise<number> {
    await once(this.#server.listen(port, "127.0.0.1"), "listening");
    return (this.#server.address() as AddressInfo).port;
  }

  async close(patienceSeconds: number): Promise<void> {
    const closed = new Promise((resolve) => this.#server.close(resolve));
    // So that the sidecar sends no further call down a connection that is about to go.
    for (const response of this.#calls) response.shouldKeepAlive = false;
    const timer = setTimeout(() => this.#server.closeAllConnections(), this.#calls.size ? patienceSeconds * 1000 : 0);
    await closed;
    clearTimeout(timer);
  }

  #finish(response: ServerResponse): void {
    this.#calls.delete(response);
    if (!this.#server.listening && this.#calls.size === 0) this.#server.closeAllConnections();
  }
}
