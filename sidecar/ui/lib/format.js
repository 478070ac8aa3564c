// Numbers and times as short texts.

export const NONE = "–";

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const brief = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

export const count = (value) => whole.format(value);
export const rounded = (value) => (value < 100 ? brief.format(Number(value.toFixed(1))) : count(value));
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const words = (code) => code.replaceAll("_", " ");
export const shortId = (id) => id.slice(0, 8);

/** Rounds down, so that only no failure at all is 100%. */
export const percent = (share) => (share == null ? NONE : `${Math.floor(share * 1000 + 1e-6) / 10}%`);

const SPANS = [
  [86_400_000, "d"],
  [3_600_000, "h"],
  [60_000, "min"],
  [1000, "s"],
  [1, "ms"],
];
const SIZES = [
  [2 ** 30, "GiB"],
  [2 ** 20, "MiB"],
  [2 ** 10, "KiB"],
  [1, "B"],
];

function scaled(value, units, write) {
  const [size, unit] = units.find(([least]) => value >= least) ?? units.at(-1);
  return `${write(value / size)} ${unit}`;
}

export const duration = (ms) => (ms == null ? NONE : scaled(Math.max(ms, 0), SPANS, rounded));
export const bytes = (size) => scaled(size, SIZES, rounded);
export const age = (ms) => (ms < 5000 ? "just now" : `${scaled(ms, SPANS, Math.floor)} ago`);
