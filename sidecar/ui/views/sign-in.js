// What stands in for anything that takes a token.

import { empty } from "../lib/widgets.js";

export function signInAdvice() {
  return empty(
    "locked",
    "Sign in to see this",
    "Run this where the sidecar runs, and open the link that it prints.",
    "reach ui",
  );
}
