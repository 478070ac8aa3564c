/** JSON in which an integer beyond 2^53 is a `bigint`, in both directions. */

import { randomUUID } from "node:crypto";

/** Starts the strings that stand in for bigints, which the built-in functions cannot carry. */
const MARK = randomUUID();
const MARKED = new RegExp(`"${MARK}(-?\\d+)"`, "g");

export function stringify(value: unknown): string {
  try {
    return JSON.stringify(value) ?? "null";
  } catch {
    // A replacer is several times slower, so only a value that needs one pays for it.
    return JSON.stringify(value, (_, each) => (typeof each === "bigint" ? MARK + each : each)).replace(MARKED, "$1");
  }
}

export function parse(text: string): unknown {
  const value: unknown = JSON.parse(text);
  return holdsHugeNumber(value) ? parseExactly(text) : value;
}

function holdsHugeNumber(root: unknown): boolean {
  const pending: object[] = [[root]];
  for (let next = pending.pop(); next; next = pending.pop()) {
    for (const value of Array.isArray(next) ? next : Object.values(next)) {
      if (typeof value === "object" && value) pending.push(value);
      else if (typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER) return true;
    }
  }
  return false;
}

function parseExactly(text: string): unknown {
  let inString = false;
  const marked = text.replace(/\\.|"|-?\d[\d.eE+-]*/g, (token) => {
    if (token === '"') inString = !inString;
    const isHuge = !inString && /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token));
    return isHuge ? `"${MARK}${token}"` : token;
  });
  return JSON.parse(marked, (_, each) =>
    typeof each === "string" && each.startsWith(MARK) ? BigInt(each.slice(MARK.length)) : each,
  );
}
