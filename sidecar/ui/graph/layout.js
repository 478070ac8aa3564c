// Places a graph in columns, callers to the left. Only its shape counts, so changing traffic moves nothing.

export const NODE = { width: 156, height: 44 };

const MOST_IN_COLUMN = 9;
const MARGIN = 20;
const LANE_HEIGHT = 6;
const GAPS = { column: 64, widestColumn: 260, least: 14, most: 56 };
const SWEEPS = 4;

/** Gives each node's centre, and the points that each edge passes from left to right. */
export function layout({ nodes, edges }, room) {
  const order = callersFirst(nodes, edges);
  const position = new Map(order.map((id, index) => [id, index]));
  const links = edges
    .filter(({ from, to }) => from !== to)
    .map(({ id, from, to }) => {
      const isBack = position.get(from) > position.get(to);
      return { id, isBack, left: isBack ? to : from, right: isBack ? from : to };
    });
  const columns = [];
  const slots = new Map();
  const addSlot = (id, column, height) => {
    slots.set(id, { column, height, before: [], after: [] });
    (columns[column] ??= []).push(slots.get(id));
  };
  for (const id of order) {
    let column = Math.max(
      0,
      ...links.filter(({ right }) => right === id).map(({ left }) => slots.get(left).column + 1),
    );
    while (columns[column]?.length >= MOST_IN_COLUMN) column++;
    addSlot(id, column, NODE.height);
  }
  const routes = links.map(({ id, isBack, left, right }) => {
    const stops = [slots.get(left)];
    // A node's long edges share a lane through each column that they cross.
    for (let column = stops[0].column + 1; column < slots.get(right).column; column++) {
      const lane = `${left} ${column} ${isBack}`;
      if (!slots.has(lane)) addSlot(lane, column, LANE_HEIGHT);
      stops.push(slots.get(lane));
    }
    stops.push(slots.get(right));
    stops.slice(1).forEach((stop, index) => {
      stop.before.push(stops[index]);
      stops[index].after.push(stop);
    });
    return [id, { isBack, stops }];
  });
  const height = untangle(columns);
  const spare = (room - 2 * MARGIN - columns.length * NODE.width) / Math.max(columns.length - 1, 1);
  const gap = Math.min(Math.max(spare, GAPS.column), GAPS.widestColumn);
  for (const slot of slots.values()) slot.x = MARGIN + NODE.width / 2 + slot.column * (NODE.width + gap);
  return { slots, routes: new Map(routes), height, width: 2 * MARGIN + columns.length * (NODE.width + gap) - gap };
}

/** A depth-first order, in which only the edges that close a cycle point back. */
function callersFirst(nodes, edges) {
  const [seen, finished] = [new Set(), []];
  const visit = (id) => {
    if (seen.has(id)) return;
    seen.add(id);
    edges
      .filter(({ from }) => from === id)
      .reverse()
      .forEach(({ to }) => visit(to));
    finished.push(id);
  };
  [...nodes.filter(({ onlySends }) => onlySends), ...nodes].forEach(({ id }) => visit(id));
  return finished.reverse();
}

/** Sorts each column by where its neighbours are, which undoes most crossings. Sets `y`, and returns the height. */
function untangle(columns) {
  const filled = (column) => column.reduce((sum, slot) => sum + slot.height, 0);
  const height = Math.max(260, ...columns.map((column) => filled(column) + (column.length - 1) * GAPS.least));
  const spread = (column) => {
    const gap = Math.min((height - filled(column)) / Math.max(column.length - 1, 1), GAPS.most);
    let top = MARGIN + (height - filled(column) - gap * (column.length - 1)) / 2;
    for (const slot of column) {
      slot.y = top + slot.height / 2;
      top += slot.height + gap;
    }
  };
  const pull = (column, side) => {
    for (const slot of column.filter((each) => each[side].length)) {
      slot.y = slot[side].reduce((sum, { y }) => sum + y, 0) / slot[side].length;
    }
    spread(column.sort((a, b) => a.y - b.y));
  };
  columns.forEach(spread);
  for (let sweep = 0; sweep < SWEEPS; sweep++) {
    columns.toReversed().forEach((column) => pull(column, "after"));
    columns.forEach((column) => pull(column, "before"));
  }
  return height + 2 * MARGIN;
}
