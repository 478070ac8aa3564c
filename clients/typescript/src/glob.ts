/**
 * A pattern of `.gitignore` as a regular expression, read as `reach job submit` reads it. That is Git's syntax with
 * `{a,b}` added. Patterns and paths are `Raw`, so `?` stands for one byte.
 */

import type { Raw } from "./raw.js";

const TOKENS = [
  /(?<folders>(?<![^/])\*\*\/)/,
  /(?<rest>(?<![^/])\*\*$)/,
  /(?<star>\*+)/,
  /\[(?<negation>[!^]|(?![!^]))(?<members>(?:\[:[a-z]+:\]|.)(?:\[:[a-z]+:\]|[^\]])*)\]/,
  /\\(?<escaped>.)/,
  /./,
];
const TOKEN = new RegExp(TOKENS.map(({ source }) => source).join("|"), "gs");
const MEMBER = /\[:([a-z]+):\]|(.)(?:-(.))?/gs;
const NAMED_CLASSES = new Map([
  ["alnum", "0-9A-Za-z"],
  ["alpha", "A-Za-z"],
  ["blank", "\t "],
  ["cntrl", "\x00-\x1f\x7f"],
  ["digit", "0-9"],
  ["graph", "!-~"],
  ["lower", "a-z"],
  ["print", " -~"],
  ["punct", "!-/:-@[-`{-~"],
  ["space", "\t-\r "],
  ["upper", "A-Z"],
  ["xdigit", "0-9A-Fa-f"],
]);

/** Nothing for a pattern that is not well formed, which matches nothing. */
export function compileGlob(glob: Raw): RegExp | undefined {
  // For each brace that is open: what stands before it, and its finished choices.
  const open: { before: string; choices: string[] }[] = [];
  let source = "";
  for (const token of glob.matchAll(TOKEN)) {
    const [text] = token;
    const brace = open.at(-1);
    if (text === "\\" || (text === "}" && !brace)) return undefined;
    if (text === "{") {
      open.push({ before: source, choices: [] });
      source = "";
    } else if (text === "," && brace) {
      brace.choices.push(source);
      source = "";
    } else if (text === "}" && brace) {
      open.pop();
      source = `${brace.before}(?:${[...brace.choices, source].filter(Boolean).join("|")})`;
    } else {
      source += translate(token);
    }
  }
  try {
    return open.length === 0 ? new RegExp(`^${source}$`, "s") : undefined;
  } catch {
    // A range that runs backwards.
    return undefined;
  }
}

function translate(token: RegExpMatchArray): string {
  const [text = ""] = token;
  const { folders, rest, star, negation, members, escaped } = token.groups ?? {};
  if (folders) return "(?:.*/)?";
  if (rest) return ".*";
  if (star) return "[^/]*";
  if (members) return `(?!/)[${negation ? "^" : ""}${members.replace(MEMBER, translateMember)}]`;
  return text === "?" ? "[^/]" : literal(escaped ?? text);
}

function translateMember(_: string, name: string | undefined, first: string, last: string | undefined): string {
  if (name) return NAMED_CLASSES.get(name) ?? literal("[");
  return `${literal(first)}-${literal(last ?? first)}`;
}

function literal(byte: Raw): string {
  return `\\x${byte.charCodeAt(0).toString(16).padStart(2, "0")}`;
}
