// Describes elements, and changes the page only where it differs, so that focus, selection and scroll positions last.

const SVG = "http://www.w3.org/2000/svg";
const PROPERTIES = new Set(["value", "checked"]);
// Control characters but tab and newline, and those that reorder the text around them.
const UNPRINTABLE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

const described = new WeakMap();

/** Spells such characters out, as in \x1b. */
export function printable(text) {
  return text.replace(UNPRINTABLE, (found) => {
    const digits = found.charCodeAt(0).toString(16).padStart(2, "0");
    return `\\${digits.length > 2 ? "u" : "x"}${digits}`;
  });
}

/**
 * `selector` is a tag with classes, as in "p.note". Props are attributes, except `key`, handlers such as `onclick`,
 * and CSS variables. A child is a description, a text, or an element that its owner keeps up to date.
 */
export function h(selector, ...children) {
  const props = children[0]?.constructor === Object ? children.shift() : {};
  return new Description(selector, props, children);
}

class Description {
  constructor(selector, props, children) {
    this.selector = selector;
    this.props = props;
    this.children = children;
  }
}

export function render(parent, children) {
  const spare = new Map([...parent.childNodes].map((node) => [described.get(node)?.key ?? node, node]));
  const nodes = keyed(children).map(([key, child]) => {
    const node = spare.get(key) ?? create(parent, child);
    spare.delete(key);
    update(node, key, child);
    return node;
  });
  for (const node of spare.values()) node.remove();
  arrange(parent, nodes);
}

/** A child without a key is known by its place, which a left-out sibling does not shift. */
function keyed(child, place = "") {
  if (Array.isArray(child)) return child.flatMap((item, index) => keyed(item, `${place}/${index}`));
  if (child == null || child === false || child === "") return [];
  if (child instanceof Node) return [[child, child]];
  return [[child instanceof Description ? `${child.selector} ${child.props.key ?? place}` : place, child]];
}

function create(parent, child) {
  if (child instanceof Node) return child;
  if (!(child instanceof Description)) return document.createTextNode("");
  const [tag, ...classes] = child.selector.split(".");
  const element = document.createElementNS(tag === "svg" ? SVG : parent.namespaceURI, tag);
  if (classes.length) element.classList.add(...classes);
  return element;
}

function update(node, key, child) {
  if (child instanceof Description) {
    const before = described.get(node)?.props ?? {};
    // Children first: a <select> takes only a value that one of its options has.
    render(node, child.children);
    for (const name in { ...before, ...child.props }) setProp(node, name, child.props[name], before[name]);
  } else if (child !== node) {
    const text = printable(String(child).replaceAll("\r\n", "\n"));
    if (node.data !== text) node.data = text;
  }
  if (child !== node) described.set(node, { key, props: child.props });
}

function setProp(element, name, value, before) {
  if (PROPERTIES.has(name)) {
    if (element[name] !== value) element[name] = value;
  } else if (value === before || name === "key") return;
  else if (name.startsWith("on")) element[name] = value;
  else if (name.startsWith("--")) element.style.setProperty(name, value);
  else if (value == null || value === false) element.removeAttribute(name);
  else element.setAttribute(name, value);
}

/** Moving an element takes its focus, so the others move around the one that has it. */
function arrange(parent, nodes) {
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}
