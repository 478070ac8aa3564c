/** The call that the running code serves, followed through promises, timers and generators. */

import { AsyncLocalStorage } from "node:async_hooks";
import type { Sidecar } from "./sidecar.js";

export const serving = new AsyncLocalStorage<{ sidecar: Sidecar; context: string | undefined }>();
