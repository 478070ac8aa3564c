// One agent: its figures, capabilities, instances and latest calls.

import { get, hasSession, list, path } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, duration } from "../lib/format.js";
import { address } from "../lib/links.js";
import { badge, card, chips, facts, heading, table, valueBlock } from "../lib/widgets.js";
import { ranks, rating, success } from "./agents.js";
import { callTable } from "./calls.js";

// Each takes a request at every refresh.
const MOST_RANKED = 12;

const INSTANCE_COLUMNS = [
  { title: "Instance", cell: ({ instance_id }) => h("span.id", instance_id) },
  { title: "State", cell: ({ state }) => badge(state) },
  { title: "Sidecar", cell: ({ local }) => (local ? "This one" : "Another") },
  { title: "Endpoint", cell: ({ endpoint }) => endpoint },
  { title: "Lease left", kind: "number", cell: ({ expires_in }) => duration(expires_in * 1000) },
];

export function agentView({ place: { id }, app }) {
  async function standing({ name }) {
    const { agents } = await get("/v1/discover", { capability: name, limit: 1000 });
    const providers = agents.filter(({ match }) => match === "exact");
    const rank = ranks(providers).get(id);
    return [
      name,
      {
        rank: rank && `${rank} of ${count(providers.length)}`,
        stats: providers.find(({ agent_id }) => agent_id === id)?.stats,
      },
    ];
  }

  async function load() {
    const [agent, calls] = await Promise.all([
      get(path`/v1/agents/${id}`),
      hasSession() && list("calls", { agent: id, since: "1h", limit: 10 }),
    ]);
    const offered = agent.manifest.capabilities ?? [];
    const standings = new Map(await Promise.all(offered.slice(0, MOST_RANKED).map(standing)));
    return {
      ...agent,
      calls: calls.items ?? [],
      offered: offered.map((each) => ({ ...each, ...standings.get(each.name) })),
    };
  }

  const capabilityColumns = [
    { title: "Capability", kind: "prose", cell: ({ name, description }) => [h("b", name), h("small", description)] },
    { title: "Rank", kind: "number", cell: ({ rank }) => rank },
    { title: "Latency", kind: "number optional", cell: ({ stats }) => duration(stats?.latency_ms) },
    { title: "Success", kind: "number optional", cell: ({ stats }) => stats && success(stats) },
    { title: "Calls", kind: "number optional", cell: ({ stats }) => stats && count(stats.calls) },
    {
      title: "",
      kind: "actions",
      cell: ({ name }) =>
        !app.isReadOnly() && h("a.button", { href: address("try", null, { capability: name, agent: id }) }, "Try"),
    },
  ];

  const render = ({ state, manifest, instances, stats, calls, offered }) => [
    heading([id, badge(state)], manifest.agent.description, chips(manifest.agent.tags ?? [])),
    card(
      null,
      null,
      facts({
        Latency: duration(stats.latency_ms),
        Success: success(stats),
        "Expected cost": duration(stats.expected_ms),
        Calls: count(stats.calls),
        "In flight": count(stats.in_flight),
        Rating: rating(stats),
      }),
    ),
    offered.length > 0 &&
      card(
        "Capabilities",
        null,
        table(capabilityColumns, offered, ({ name }) => name),
      ),
    instances.length > 0 &&
      card(
        "Instances",
        null,
        table(INSTANCE_COLUMNS, instances, ({ instance_id }) => instance_id),
      ),
    calls.length > 0 &&
      card("Latest calls", h("a", { href: address("calls", null, { agent: id }) }, "All calls"), callTable(calls)),
    card(null, null, h("details", h("summary", "Manifest"), valueBlock(manifest))),
  ];

  return { load, render };
}
