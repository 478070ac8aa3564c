// The pieces that several views are made of.

import { now } from "./api.js";
import { h } from "./dom.js";
import { save } from "./download.js";
import { NONE, age, duration, words } from "./format.js";
import { icon } from "./icons.js";
import { address } from "./links.js";

const LONGEST_SHOWN = 200_000;
const TONES = {
  good: ["ok", "succeeded", "live", "free"],
  active: ["running", "in_use"],
  warning: ["queued", "restarting", "occupied", "draining", "handed_back"],
  quiet: ["cancelled", "expired"],
};

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "bad";
export const badge = (state) => h("span.badge", { "data-tone": toneOf(state) }, words(state));
export const chips = (texts) =>
  h(
    "span.chips",
    texts.map((text) => h("span.chip", text)),
  );
export const meter = (share, tone) => h("span.meter", { "--share": share, "data-tone": tone });
export const ago = (time) => h("time", { datetime: time, title: time }, age(now() - Date.parse(time)));
export const elapsed = (start, end) => duration((end ? Date.parse(end) : now()) - Date.parse(start));

/** Sets the parts between backticks as code. */
export const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

export function heading(title, subtitle, ...controls) {
  return h("header.heading", h("div", h("h1", title), h("p", subtitle)), h("div.controls", controls));
}

export function card(title, aside, ...content) {
  return h("section.card", title && h("header", h("h2", title), h("div.controls", aside)), content);
}

export function empty(iconName, title, advice, command) {
  return h("div.empty", icon(iconName), h("h2", title), h("p", withCode(advice)), command && h("code", command));
}

/** `pairs` maps labels to values. Those that are unset are left out. */
export function facts(pairs) {
  const known = Object.entries(pairs).filter(([, value]) => value || value === 0);
  return h(
    "dl.facts",
    known.map(([label, value]) => h("div", { key: label }, h("dt", label), h("dd", value))),
  );
}

/** A column has a `title` and a `cell` function, and may have a `kind` for the style and an `order` for ARIA. */
export function table(columns, rows, keyOf) {
  const head = ({ title, kind, order }) => h("th", { class: kind, "aria-sort": order }, title);
  const cells = (row) => columns.map(({ cell, kind }) => h("td", { class: kind }, cell(row) ?? NONE));
  return h(
    "div.scroller",
    h(
      "table",
      h("thead", h("tr", columns.map(head))),
      h(
        "tbody",
        rows.map((row) => h("tr", { key: keyOf(row) }, cells(row))),
      ),
    ),
  );
}

/** Links that set one field of the address's query. `choices` maps labels to its values, with "" as the default. */
export function tabs({ section, query }, field, choices) {
  const tab = ([label, value]) => {
    const href = address(section, null, { ...query, cursor: null, [field]: value });
    return h("a", { href, "aria-current": (query[field] ?? "") === value }, label);
  };
  return h("div.tabs", Object.entries(choices).map(tab));
}

export function pager({ section, query }, cursor) {
  const link = (label, to) => h("a.button", { href: address(section, null, { ...query, cursor: to }) }, label);
  return (query.cursor || cursor) && h("footer", query.cursor && link("Newest", null), cursor && link("Older", cursor));
}

/** A string as it is, and any other value as indented JSON. */
export function valueBlock(value) {
  const text = typeof value === "string" ? value : JSON.stringify(value, null, 2);
  return [
    h("pre.block", { tabindex: 0 }, text.slice(0, LONGEST_SHOWN)),
    text.length > LONGEST_SHOWN &&
      h(
        "footer",
        "Only the start is shown.",
        h("button", { type: "button", onclick: () => save("value.txt", text) }, "Download all"),
      ),
  ];
}

/** Of anything that has `reply` and `reply_encoding`. */
export function replyBlock({ reply, reply_encoding }) {
  return [reply_encoding && h("p.note", "These are bytes, in base64."), valueBlock(reply)];
}
