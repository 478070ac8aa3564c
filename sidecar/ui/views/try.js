// A form that calls a capability.

import { ApiError, get, path, post, session } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { errorBox } from "../lib/errors.js";
import { exampleFor } from "../lib/example.js";
import { duration } from "../lib/format.js";
import { address, agentLink } from "../lib/links.js";
import { badge, card, empty, heading, replyBlock, valueBlock } from "../lib/widgets.js";
import { noAgents } from "./agents.js";

/** The payload goes in as it was typed, because parsing it would round long numbers. */
function requestBody({ capability, agent, isTask, payload }) {
  try {
    JSON.parse(payload);
  } catch (cause) {
    throw new ApiError({ type: "error.invalid", code: "not_JSON", message: cause.message });
  }
  const fields = JSON.stringify({ capability, target: agent || undefined, mode: isTask ? "async" : undefined });
  return `${fields.slice(0, -1)},"payload":${payload}}`;
}

function outcomeCard({ answer, error, tookMs, isPending } = {}) {
  if (isPending)
    return card(
      "Reply",
      badge("running"),
      empty("calls", "Waiting for the reply", "Leaving this view stops the call."),
    );
  if (!answer && !error)
    return card("Reply", null, empty("try", "Nothing sent yet", "The reply shows here, with a link to its trace."));
  const { trace_id, task_id, agent } = answer ?? error;
  const about = [
    h("span.faint", agent && [agentLink(agent), " · "], duration(tookMs)),
    task_id && h("a.button", { href: address("tasks", task_id) }, "Open task"),
    trace_id && h("a.button", { href: address("traces", trace_id) }, "Open trace"),
  ];
  if (error) return card("Reply", about, errorBox(error));
  return card(
    "Reply",
    about,
    answer.type === "task" ? empty("tasks", "Sent as a task", "Open it to follow it.") : replyBlock(answer),
  );
}

// Outlasts the view, so that the way back from a trace leads to the same payload and reply. It ends with the session.
let form;

export function tryView({ place: { query }, app }) {
  let providers = new Map();
  if (form?.session !== session()) form = { session: session(), capability: "", agent: "", isTask: false, payload: "" };

  /** Takes the chosen provider's schema, and makes its example the payload unless one was typed for this capability. */
  async function describe() {
    const { capability, agent } = form;
    const { manifest } = await get(path`/v1/agents/${agent || providers.get(capability)[0].id}`, {}, { exact: true });
    if (capability !== form.capability || agent !== form.agent) return;
    const offer = manifest.capabilities?.find(({ name }) => name === capability);
    const example = JSON.stringify(exampleFor(offer?.input_schema), null, 2);
    if (form.payload === form.example || form.offer?.name !== capability) form.payload = example;
    Object.assign(form, { offer, example });
  }

  async function choose(changes) {
    Object.assign(form, changes);
    await describe().catch((error) => app.notify(error.message));
    app.draw();
  }

  async function load() {
    const { agents } = await get("/v1/agents");
    const offers = agents.flatMap(({ agent_id: id, manifest }) =>
      (manifest.capabilities ?? []).map(({ name }) => ({ id, name })),
    );
    providers = Map.groupBy(offers, ({ name }) => name);
    const names = [...providers.keys()].sort();
    if (names.length && (form.query !== JSON.stringify(query) || !form.capability)) {
      const isKnown = providers.has(query.capability);
      Object.assign(form, {
        capability: isKnown ? query.capability : names[0],
        agent: (isKnown && query.agent) || "",
        outcome: undefined,
      });
      await describe();
      form.query = JSON.stringify(query);
    }
    return names;
  }

  async function submit(event) {
    event.preventDefault();
    if (form.outcome?.isPending) return;
    const [started, leaving] = [performance.now(), new AbortController()];
    addEventListener("hashchange", () => leaving.abort(), { signal: leaving.signal });
    const outcome = (form.outcome = { isPending: true });
    app.draw();
    try {
      outcome.answer = await post("/v1/route", { body: requestBody(form), exact: true, signal: leaving.signal });
    } catch (error) {
      if (!leaving.signal.aborted) outcome.error = error;
    }
    Object.assign(outcome, { isPending: false, tookMs: performance.now() - started });
    leaving.abort();
    app.draw();
  }

  /** What is chosen stays an option, also when its agent has left. */
  function select(label, value, values, changesFor) {
    const options = [...new Set([...values, value])].map((each) =>
      h("option", { key: each, value: each }, each || "Any, by rank"),
    );
    return h(
      "label",
      label,
      h("select", { value, "aria-label": label, onchange: ({ target }) => choose(changesFor(target.value)) }, options),
    );
  }

  function fields(names) {
    const agents = (providers.get(form.capability) ?? []).map(({ id }) => id);
    const onkeydown = (event) =>
      event.key === "Enter" && (event.ctrlKey || event.metaKey) ? submit(event) : undefined;
    return h(
      "form",
      { onsubmit: submit, onkeydown },
      h(
        "div.pair",
        select("Capability", form.capability, names, (capability) => ({ capability, agent: "" })),
        select("Agent", form.agent, ["", ...agents], (agent) => ({ agent })),
      ),
      form.offer?.description && h("p.faint", form.offer.description),
      h(
        "label",
        "Payload",
        h("textarea", {
          value: form.payload,
          rows: 12,
          spellcheck: "false",
          oninput: ({ target }) => void (form.payload = target.value),
        }),
      ),
      h(
        "div.controls",
        h("button.primary", { "aria-busy": String(Boolean(form.outcome?.isPending)), title: "Ctrl+Enter" }, "Send"),
        h(
          "label.check",
          h("input", {
            type: "checkbox",
            checked: form.isTask,
            onchange: ({ target }) => void (form.isTask = target.checked),
          }),
          "As a task, without waiting",
        ),
      ),
    );
  }

  const render = (names) => [
    heading("Try a capability", "This makes a real call, in your name"),
    form.capability
      ? h(
          "div.pair",
          card(
            "Request",
            null,
            fields(names),
            form.offer?.input_schema && h("details", h("summary", "Input schema"), valueBlock(form.offer.input_schema)),
          ),
          h("div", { "aria-live": "polite" }, outcomeCard(form.outcome)),
        )
      : card(null, null, noAgents()),
  ];

  return { load, render };
}
