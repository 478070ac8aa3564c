// All agents, with their rank and figures.

import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { NONE, count, duration, percent, plural, rounded } from "../lib/format.js";
import { agentLink } from "../lib/links.js";
import { badge, card, chips, empty, heading, meter, table, tabs } from "../lib/widgets.js";

const FIRST_ROWS = 100;
const CAPABILITIES_SHOWN = 2;

export function noAgents() {
  const command = "reach run examples/statistician/manifest.yaml -- python3 examples/statistician/agent.py";
  return empty("agents", "No agents yet", "Start one with its manifest and command. In a checkout, try this.", command);
}

export function success({ success_rate: rate }) {
  return rate == null
    ? NONE
    : h("span.rate", meter(rate, rate >= 0.95 ? "good" : rate >= 0.75 ? "warning" : "bad"), percent(rate));
}

export const rating = (stats) => (stats.rating == null ? null : `★ ${rounded(stats.rating)}`);

/** Maps ids to places by expected cost, which is what routing favours. Those without figures have none. */
export function ranks(providers) {
  const known = providers
    .filter(({ stats }) => stats.expected_ms != null)
    .sort((a, b) => a.stats.expected_ms - b.stats.expected_ms);
  return new Map(known.map(({ agent_id }, index) => [agent_id, index + 1]));
}

function capabilities({ names }) {
  const more = names.length - CAPABILITIES_SHOWN;
  return chips([...names.slice(0, CAPABILITIES_SHOWN), ...(more > 0 ? [`+${more}`] : [])]);
}

const COLUMNS = [
  { title: "Rank", kind: "number narrow", cell: ({ rank }) => rank, by: ({ rank }) => rank },
  { title: "Agent", kind: "name", cell: ({ agent_id }) => agentLink(agent_id), by: ({ agent_id }) => agent_id },
  { title: "State", cell: ({ state }) => badge(state), by: ({ state }) => state },
  { title: "Capabilities", kind: "optional", cell: capabilities },
  {
    title: "Latency",
    kind: "number",
    cell: ({ stats }) => duration(stats.latency_ms),
    by: ({ stats }) => stats.latency_ms,
  },
  { title: "Success", kind: "number", cell: ({ stats }) => success(stats), by: ({ stats }) => stats.success_rate },
  {
    title: "Calls",
    kind: "number optional",
    cell: ({ stats }) => count(stats.calls),
    by: ({ stats }) => stats.calls,
    starts: -1,
  },
  {
    title: "In flight",
    kind: "number optional",
    cell: ({ stats }) => stats.in_flight || null,
    by: ({ stats }) => stats.in_flight,
    starts: -1,
  },
  {
    title: "Rating",
    kind: "number optional",
    cell: ({ stats }) => rating(stats),
    by: ({ stats }) => stats.rating,
    starts: -1,
  },
];

// Outlasts the view, so that the way back from an agent leads to the same list. By name, rows stay where they are.
const choice = { filter: "", column: COLUMNS[1], direction: 1, showsAll: false };

function compare(first, second) {
  const [a, b] = [first, second].map(choice.column.by);
  if (a == null || b == null) return (a == null) - (b == null);
  return choice.direction * ((a > b) - (a < b));
}

export function agentsView({ place, app }) {
  function choose(changes) {
    Object.assign(choice, changes);
    app.draw();
  }

  async function load() {
    const { agents } = await get("/v1/agents", { all: place.query.all });
    const places = ranks(agents.filter(({ state }) => state === "live"));
    return agents.map((agent) => {
      const { agent: about, capabilities: offered = [] } = agent.manifest;
      const names = offered.map(({ name }) => name);
      const text = [agent.agent_id, agent.state, about.description, names, about.tags].flat().join(" ").toLowerCase();
      return { ...agent, names, text, rank: places.get(agent.agent_id) };
    });
  }

  function sortable(column) {
    if (!column.by) return column;
    const isChosen = column === choice.column;
    const onclick = () => choose({ column, direction: isChosen ? -choice.direction : (column.starts ?? 1) });
    const order = isChosen && (choice.direction > 0 ? "ascending" : "descending");
    return { ...column, order, title: h("button.plain", { onclick }, column.title) };
  }

  function list(agents) {
    const wanted = choice.filter.toLowerCase().split(/\s+/);
    const matches = agents.filter(({ text }) => wanted.every((word) => text.includes(word))).sort(compare);
    if (!matches.length)
      return empty(
        "agents",
        "No agent matches",
        "The filter looks at ids, states, descriptions, tags and capabilities.",
      );
    const shown = choice.showsAll ? matches : matches.slice(0, FIRST_ROWS);
    return [
      table(COLUMNS.map(sortable), shown, ({ agent_id }) => agent_id),
      shown.length < matches.length &&
        h("footer", h("button", { onclick: () => choose({ showsAll: true }) }, `Show all ${count(matches.length)}`)),
    ];
  }

  const render = (agents) => [
    heading(
      "Agents",
      `${plural(agents.length, "agent")}. Rank 1 has the lowest expected cost for a call.`,
      h("input", {
        type: "search",
        placeholder: "Filter ( / )",
        "aria-label": "Filter agents",
        value: choice.filter,
        oninput: ({ target }) => choose({ filter: target.value }),
      }),
      tabs(place, "all", { Current: "", "With expired": "true" }),
    ),
    card(null, null, agents.length ? list(agents) : noAgents()),
  ];

  return { load, render };
}
