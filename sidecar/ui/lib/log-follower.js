// Streams a job's log to a screen, and resumes after a break.

import { path, send } from "./api.js";
import { LogScreen } from "./log-screen.js";

const LARGEST_READ_WHOLE = 2 ** 21;
const TAIL = 2 ** 18;

export class LogFollower {
  screen = new LogScreen();
  #decoder = new TextDecoder();
  #offset = 0;
  #signal = null;
  #isComplete = false;

  constructor(jobId) {
    this.route = path`/v1/jobs/${jobId}/logs`;
  }

  /** Reads until the log ends, the connection breaks or `signal` fires. Does nothing while it is reading already. */
  async follow(signal) {
    if (this.#isComplete || this.#signal?.aborted === false) return;
    this.#signal = signal;
    try {
      const start = await this.#start(signal);
      const reader = await this.#open({ follow: true, ...start }, signal);
      for (let piece; !(piece = await reader.read()).done; ) {
        this.#offset += piece.value.length;
        this.screen.write(this.#decoder.decode(piece.value, { stream: true }));
      }
      this.#isComplete = true;
    } catch {
      // The view's next refresh reports what is wrong, and calls this again.
      if (this.#signal === signal) this.#signal = null;
    }
  }

  /** Skips to the end when much is unread. The place in the whole log is unknown from then on. */
  async #start(signal) {
    if (Number.isFinite(this.#offset)) {
      const probe = await this.#open({ offset: this.#offset + LARGEST_READ_WHOLE }, signal);
      const { done } = await probe.read();
      await probe.cancel();
      if (done) return { offset: this.#offset };
    }
    this.#offset = Infinity;
    this.screen.clear();
    this.screen.isCut = true;
    return { tail: TAIL };
  }

  async #open(query, signal) {
    return (await send(this.route, { query, signal })).body.getReader();
  }
}
