// Draws the graph of who calls whom.

import { now } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, plural } from "../lib/format.js";
import { address } from "../lib/links.js";
import { toneOf } from "../lib/widgets.js";
import { NODE, layout } from "./layout.js";
import { JOBS } from "./traffic.js";

const LONGEST_LABEL = 17;
const ARROW = 7;
const BACK_EDGE_DROP = 13;
const FRESH_MS = 4000;
const FAILING_SHARE = 0.25;

/** `states` maps agents to their states. `lit` is the node whose edges stand out, and `onLight` hears of a new one. */
export function picture(graph, { room, states, lit, onLight }) {
  const { slots, routes, width, height } = layout(graph, room);
  const most = Math.max(...graph.edges.map(({ calls }) => calls));
  const isLit = ({ from, to }) => from === lit || to === lit;
  const near = new Set(graph.edges.filter(isLit).flatMap(({ from, to }) => [from, to]));
  const drawEdge = (each) => {
    const shape = each.from === each.to ? loop(slots.get(each.from)) : curve(routes.get(each.id));
    return edge(each, shape, { most, isDimmed: near.size > 0 && !isLit(each) });
  };
  const drawNode = (each) =>
    node(each, slots.get(each.id), {
      state: states.get(each.id),
      isDimmed: near.size > 0 && !near.has(each.id),
      onLight,
    });
  return h(
    "div.scroller.canvas",
    h(
      "svg.graph",
      { viewBox: `0 0 ${width} ${height}`, "--width": `${width}px`, role: "group", "aria-label": "Who calls whom" },
      h("g", graph.edges.map(drawEdge)),
      h("g", graph.nodes.map(drawNode)),
    ),
  );
}

function curve({ stops, isBack }) {
  const [way, passed] = isBack ? [-1, stops.toReversed()] : [1, stops];
  const level = (stop) => stop.y + (isBack && stop.height === NODE.height ? BACK_EDGE_DROP : 0);
  const reach = (way * NODE.width) / 2;
  let [x, y] = [passed[0].x + reach, level(passed[0])];
  let line = `M${x} ${y}`;
  for (const stop of passed.slice(1)) {
    const isLast = stop === passed.at(-1);
    const entry = stop.x - reach - (isLast ? way * ARROW : 0);
    const middle = (x + entry) / 2;
    line += `C${middle} ${y} ${middle} ${level(stop)} ${entry} ${level(stop)}`;
    [x, y] = [isLast ? entry : stop.x + reach, level(stop)];
    line += `H${x}`;
  }
  return { line, head: `M${x} ${y - 4.5}v9l${way * ARROW} -4.5z` };
}

function loop({ x, y }) {
  const [right, top] = [x + NODE.width / 2, y - NODE.height / 2];
  return {
    line: `M${right} ${top + 12}c22 0 14 -34 -14 -22v3`,
    head: `M${right - 18.5} ${top - ARROW}h9l-4.5 ${ARROW}z`,
  };
}

const failed = ({ failures }) => failures > 0 && ` · ${count(failures)} failed`;

function edge(each, { line, head }, { most, isDimmed }) {
  const tone = each.failures / each.calls >= FAILING_SHARE ? "bad" : each.failures > 0 && "warning";
  const thickness = (1.25 + 4.25 * Math.sqrt(each.calls / Math.max(most, 20))).toFixed(1);
  return h(
    "g.edge",
    { key: each.id, "data-tone": tone, "data-dimmed": isDimmed, "--thickness": thickness },
    h("title", `${each.id}: ${plural(each.calls, "call")}`, failed(each)),
    h("path.line", { d: line }),
    h("path.head", { d: head }),
    // A new call makes a new element, whose animation runs once.
    now() - each.latest.ended < FRESH_MS && h("path.pulse", { key: each.latest.call_id, d: line, pathLength: 1 }),
  );
}

function node(each, { x, y }, { state, isDimmed, onLight }) {
  const { id, calls, onlySends } = each;
  const isJobs = id === JOBS;
  const label = isJobs ? "Workers" : id;
  const href = state ? address("agents", id) : address(isJobs ? "jobs" : "calls");
  const [light, dim] = [() => onLight(id), () => onLight(null)];
  const props = {
    key: id,
    href,
    "data-dimmed": isDimmed,
    onpointerenter: light,
    onfocus: light,
    onpointerleave: dim,
    onblur: dim,
  };
  return h(
    "a.node",
    props,
    h("title", label, state && `: ${state}`),
    h(
      "g",
      { transform: `translate(${x - NODE.width / 2} ${y - NODE.height / 2})`, "data-tone": state && toneOf(state) },
      h("rect", { ...NODE, rx: state ? 9 : NODE.height / 2 }),
      h("circle", { cx: 16, cy: NODE.height / 2, r: 3.5 }),
      h(
        "text.name",
        { x: 28, y: 19 },
        label.length > LONGEST_LABEL ? `${label.slice(0, 9)}…${label.slice(-7)}` : label,
      ),
      h(
        "text.figures",
        { x: 28, y: 34 },
        onlySends ? `${count(calls)} sent` : plural(calls, isJobs ? "job" : "call"),
        h("tspan", !onlySends && failed(each)),
      ),
    ),
  );
}
