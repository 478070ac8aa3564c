// What stands in for anything that takes a token, or a token with more rights.

import { empty } from "../lib/widgets.js";

export function signInAdvice() {
  return empty(
    "locked",
    "Sign in to see this",
    "Run this where the sidecar runs, and open the link that it prints.",
    "reach ui",
  );
}

export function readOnlyAdvice() {
  return empty("locked", "A viewer cannot make calls", "Run `reach ui` with another token, and open its link.");
}
