// Shows the end of a growing text, in bounded memory. A carriage return starts its line anew.

import { printable } from "./dom.js";

const MOST_KEPT = 300_000;
const BLOCK_SIZE = 8000;

/** What is left of a line once each carriage return has taken effect. The last one waits for what follows it. */
function redrawn(line) {
  let end = line.length;
  while (line[end - 1] === "\r") end--;
  return line.slice(line.lastIndexOf("\r", end - 1) + 1, end + 1);
}

const shown = (line) => printable(redrawn(line).replace("\r", ""));

export class LogScreen {
  element = Object.assign(document.createElement("pre"), { className: "log", tabIndex: 0, ariaLabel: "Log" });
  isCut = false;
  #lines = document.createElement("div");
  #lastLine = document.createTextNode("");
  #unfinished = "";
  #waiting = "";
  #size = 0;
  #frame = 0;

  constructor() {
    this.element.append(this.#lines, this.#lastLine);
    // Text can arrive before the element is on the page, where it cannot scroll yet.
    new ResizeObserver((_, observer) => {
      if (!this.element.isConnected) return;
      this.#scrollToEnd();
      observer.disconnect();
    }).observe(this.element);
  }

  clear() {
    this.#lines.replaceChildren();
    [this.#unfinished, this.#waiting, this.#size] = ["", "", 0];
  }

  write(text) {
    const lines = (this.#unfinished + text).split("\n");
    this.#unfinished = redrawn(lines.pop());
    if (this.#unfinished.length > MOST_KEPT / 10) {
      lines.push(this.#unfinished);
      this.#unfinished = "";
    }
    this.#waiting += lines.map((line) => `${shown(line)}\n`).join("");
    if (this.#waiting.length > MOST_KEPT) {
      this.#waiting = this.#waiting.slice(-MOST_KEPT);
      this.isCut = true;
    }
    this.#frame ||= requestAnimationFrame(() => this.#paint());
  }

  #paint() {
    const { scrollTop, clientHeight, scrollHeight } = this.element;
    for (let start = 0, end; start < this.#waiting.length; start = end) {
      end = this.#waiting.indexOf("\n", start + BLOCK_SIZE) + 1 || this.#waiting.length;
      this.#append(this.#waiting.slice(start, end));
    }
    while (this.#size > MOST_KEPT) {
      this.#size -= this.#lines.firstChild.firstChild.length;
      this.#lines.firstChild.remove();
      this.isCut = true;
    }
    this.#lastLine.data = shown(this.#unfinished);
    [this.#waiting, this.#frame] = ["", 0];
    const wasAtEnd = scrollHeight - scrollTop - clientHeight < 8;
    if (wasAtEnd && getSelection().isCollapsed) this.#scrollToEnd();
  }

  #scrollToEnd() {
    this.element.scrollTop = this.element.scrollHeight;
  }

  /** In blocks, so that the browser lays out only the last one again. */
  #append(text) {
    const last = this.#lines.lastChild?.firstChild;
    if (last?.length < BLOCK_SIZE) last.appendData(text);
    else this.#lines.appendChild(document.createElement("div")).append(text);
    this.#size += text.length;
  }
}
