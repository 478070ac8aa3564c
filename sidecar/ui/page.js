// One visit to an address: its view, what that has loaded, and the actions under way in it.

import { hasSession } from "./lib/api.js";
import { h } from "./lib/dom.js";
import { errorBox } from "./lib/errors.js";
import { card, empty } from "./lib/widgets.js";
import { SECTIONS } from "./sections.js";
import { readOnlyAdvice, signInAdvice } from "./views/sign-in.js";

const fixed = (content) => ({ load() {}, render: () => card(null, null, content) });

function viewAt({ section, id }) {
  const found = SECTIONS.get(section);
  const view = id ? found?.one : found?.all;
  if (!view) return () => fixed(empty("overview", "There is no such page", "Choose a view from the navigation."));
  // Whoever has its id may read a task that was sent without a token.
  const isOpen = !found.needsToken || (section === "tasks" && id);
  return isOpen || hasSession() ? view : () => fixed(signInAdvice());
}

export class Page {
  #view;
  #data;
  #error;
  #actions = new Set();
  #streams = new AbortController();
  #loads = 0;
  isReady = false;

  /** `app` has `draw`, `refresh`, `notify` and `isReadOnly`. */
  constructor(place, app) {
    this.place = place;
    this.app = app;
    this.#view = viewAt(place)(this);
  }

  /** Fires when the page is left or its tab is hidden. */
  get signal() {
    return this.#streams.signal;
  }

  stopStreams() {
    this.#streams.abort();
    this.#streams = new AbortController();
  }

  async load() {
    const turn = ++this.#loads;
    const [data, error] = await Promise.resolve(this.#view.load()).then(
      (loaded) => [{ loaded }],
      (cause) => [this.#data, cause],
    );
    if (turn === this.#loads) [this.#data, this.#error, this.isReady] = [data, error, true];
  }

  /** A button that runs `work` once at a time, and then refreshes. It is never disabled, which would take its focus. */
  action(label, key, work) {
    const onclick = async () => {
      if (this.#actions.has(key)) return;
      this.#actions.add(key);
      this.app.draw();
      await work().catch((error) => this.app.notify(error.message));
      await this.app.refresh();
      this.#actions.delete(key);
      this.app.draw();
    };
    return h("button", { type: "button", onclick, "aria-busy": String(this.#actions.has(key)) }, label);
  }

  render() {
    if (!this.isReady) return h("p.loading", "Loading…");
    if (this.#error?.code === "token_required") return card(null, null, signInAdvice());
    const section = SECTIONS.get(this.place.section);
    if (section?.makesCalls && this.app.isReadOnly()) return card(null, null, readOnlyAdvice());
    // The shell tells of a lost sidecar.
    const isWorthSaying = this.#error && !(this.#data && this.#error.code === "no_answer");
    return [isWorthSaying && errorBox(this.#error), this.#data && this.#view.render(this.#data.loaded)];
  }
}
