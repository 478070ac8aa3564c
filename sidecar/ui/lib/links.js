// The page's own addresses, all after the "#".

import { path, queryString } from "./api.js";
import { h } from "./dom.js";
import { NONE, shortId } from "./format.js";

// The senders that are no agents.
const ROLES = new Set(["operator", "anonymous"]);

export const isAgent = (sender) => !ROLES.has(sender);

export function address(section, id, query = {}) {
  return `#/${section}${id ? path`/${id}` : ""}${queryString(query)}`;
}

export function currentPlace() {
  const [, section, id, query] = location.hash.match(/^#\/([^/?]*)\/?([^?]*)\??(.*)/) ?? [];
  // Unlike decodeURIComponent, this bears with a mistyped address.
  const decoded = new URLSearchParams(`id=${id ?? ""}`).get("id");
  return { section: section ?? "", id: decoded, query: Object.fromEntries(new URLSearchParams(query)) };
}

export function agentLink(id) {
  if (!id) return NONE;
  return isAgent(id) ? h("a", { href: address("agents", id) }, id) : id;
}

export const idLink = (section, id) => h("a.id", { href: address(section, id), title: id }, shortId(id));
