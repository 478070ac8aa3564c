// An error body, with what its reader can do next.

import { h } from "./dom.js";
import { words } from "./format.js";
import { valueBlock, withCode } from "./widgets.js";

const STEPS_BY_CODE = {
  payload_invalid: "Change the payload to meet the input schema.",
  agent_error: "The agent itself gave this answer. Check the payload, then the agent's own log.",
  no_answer: "Check that `reach up` is running.",
  broker_unavailable: "Run `reach doctor` to check NATS.",
  not_found: "Check the id. What is past its retention, or is another caller's, is not shown.",
  storage_full: "Wait for the retention, or restart the sidecars with more storage.",
};

const STEPS_BY_TYPE = {
  "error.reachable": "Check with `reach agents` that a provider is live.",
  "error.timeout": "Allow more time, or send the call as a task.",
  "error.loop": "Open the trace to see which agent passes the call on.",
  "error.forbidden": "Run `reach ui` with a token that may do this, and open its link.",
  "error.invalid": "Correct the request, and send it again.",
  "error.busy": "Wait a moment, and send it again.",
  "error.internal": "Check the agent's own log.",
};

export function errorBox(error) {
  const step = STEPS_BY_CODE[error.code] ?? STEPS_BY_TYPE[error.type];
  return h(
    "div.error",
    { role: "alert" },
    h("strong", words(error.code ?? "error"), error.agent_status && ` (HTTP ${error.agent_status})`),
    h("p", error.message),
    error.agent_reply != null && valueBlock(error.agent_reply),
    step && h("p", h("b", "Next: "), withCode(step)),
    error.delivered === "unknown" && h("p", "The agent may have got the call, so sending it again can run it twice."),
  );
}
