// Line icons on a grid of 20 by 20.

import { h } from "./dom.js";

const circle = (x, y, radius) =>
  `M${x - radius} ${y}a${radius} ${radius} 0 1 0 ${2 * radius} 0a${radius} ${radius} 0 1 0 ${-2 * radius} 0`;

const OUTLINES = {
  overview: `${circle(4.5, 10, 2)}${circle(15.5, 5, 2)}${circle(15.5, 15, 2)}M6.5 10c4 0 3-5 7-5M6.5 10c4 0 3 5 7 5`,
  agents: `M10 2.5l6.5 3.75v7.5L10 17.5l-6.5-3.75v-7.5z${circle(10, 10, 2.2)}`,
  calls: "M3 7h13l-3.5-3.5M17 13H4l3.5 3.5",
  tasks: "M3 6l1.5 1.5L7.5 4M3 14l1.5 1.5 3-3.5M11 6h6M11 14h6",
  jobs: "M2.5 4h15v12h-15zM6 8l2.5 2L6 12M11 12.5h3",
  gpus: "M5 5h10v10H5zM8.5 8.5h3v3h-3zM8 2v3M12 2v3M8 15v3M12 15v3M2 8h3M2 12h3M15 8h3M15 12h3",
  try: "M6 3.5l10 6.5-10 6.5z",
  system: "M3 4h14v9H3zM7 16.5h6M10 13v3.5",
  light: `${circle(10, 10, 3)}M10 2v2M10 16v2M2 10h2M16 10h2M4.4 4.4l1.4 1.4M14.2 14.2l1.4 1.4M4.4 15.6l1.4-1.4M14.2 5.8l1.4-1.4`,
  dark: "M16.5 12A7 7 0 0 1 8 3.5a7 7 0 1 0 8.5 8.5z",
  locked: "M4.5 9h11v8h-11zM7 9V6a3 3 0 0 1 6 0v3",
};

export const icon = (name) =>
  h("svg.icon", { viewBox: "0 0 20 20", "aria-hidden": "true" }, h("path", { d: OUTLINES[name] }));
