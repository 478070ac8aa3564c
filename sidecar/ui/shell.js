// What surrounds every view: navigation, notices, the connection's state and the viewer.

import { h } from "./lib/dom.js";
import { icon } from "./lib/icons.js";
import { address } from "./lib/links.js";
import { THEMES, chooseTheme, theme } from "./lib/theme.js";
import { withCode } from "./lib/widgets.js";
import { SECTIONS } from "./sections.js";

function connection({ status, isLost, isPaused }) {
  if (isLost)
    return ["bad", "No sidecar", "The sidecar does not answer. This page keeps trying, and shows what it last knew."];
  if (status?.broker_connected === false)
    return ["warning", "No broker", "The sidecar has lost NATS, so this may be out of date."];
  return isPaused ? ["quiet", "Paused while you read"] : ["good", "Live"];
}

export function shell(state, content, { draw, dismiss, isReadOnly, signOut }) {
  const { place, status, notice, isSignedIn } = state;
  const [tone, label, warning] = connection(state);
  const current = SECTIONS.get(place.section);
  const link = ([name, section]) =>
    section.icon &&
    !(section.makesCalls && isReadOnly()) &&
    h(
      "a",
      { href: address(name), "aria-current": section.title === current?.title && "page" },
      icon(section.icon),
      section.title,
    );
  const themeButton = (name) => {
    const onclick = () => (chooseTheme(name), draw());
    return h(
      "button",
      { onclick, title: `Theme: ${name}`, "aria-label": `Theme: ${name}`, "aria-pressed": String(theme() === name) },
      icon(name),
    );
  };
  return [
    h("button.skip", { onclick: () => document.querySelector("main").focus() }, "Skip to content"),
    h(
      "aside.sidebar",
      h(
        "div.brand",
        h("img", { src: "/ui/logo.svg", alt: "" }),
        h("div", h("b", "Agent-Reach"), h("small", status && `${status.mesh} · v${status.version}`)),
      ),
      h("nav", { "aria-label": "Views" }, [...SECTIONS].map(link)),
      h(
        "div.viewer",
        h("span.connection", { "data-tone": tone }, label),
        h(
          "span.caller",
          isSignedIn ? [h("b", status?.caller), h("button.plain", { onclick: signOut }, "Sign out")] : "Not signed in",
        ),
        h("div.tabs", THEMES.map(themeButton)),
      ),
    ),
    h("main", { tabindex: -1 }, h("div.view", { key: `${place.section}/${place.id}` }, content)),
    h(
      "div.notices",
      { role: "status" },
      warning && h("p", { "data-tone": tone }, warning),
      notice &&
        h(
          "p",
          { "data-tone": "warning" },
          h("span", withCode(notice)),
          h("button.plain", { onclick: dismiss }, "Dismiss"),
        ),
    ),
  ];
}
