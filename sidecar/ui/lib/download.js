// Saving files. A plain link could not send the token.

import { send } from "./api.js";

export function save(name, content) {
  // Under this type the browser never runs the file, whatever it holds.
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export async function download(name, route) {
  save(name, await (await send(route)).blob());
}
