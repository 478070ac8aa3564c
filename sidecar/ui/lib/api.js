// The sidecar's public HTTP API, and the session with which this tab uses it.

const TOKEN = "reach-session";
const PATIENCE_MS = 30_000;
const LARGEST_IGNORED_SKEW_MS = 3000;

let skew = 0;

/** Has the fields of the API's error body. `no_answer` is the page's own code for a sidecar that is away. */
export class ApiError extends Error {
  constructor(body) {
    super(body.message);
    Object.assign(this, body);
  }
}

export const session = () => sessionStorage.getItem(TOKEN);
export const hasSession = () => session() !== null;

/** The tab forgets it at once, also when the sidecar cannot be told. */
export function endSession() {
  if (hasSession()) send("/v1/sessions", { method: "DELETE", token: session() }).catch(() => {});
  sessionStorage.removeItem(TOKEN);
}

export async function startSession(code) {
  const { token } = await post("/v1/sessions", { body: JSON.stringify({ code }), token: null });
  sessionStorage.setItem(TOKEN, token);
}

/** The time by the sidecar's clock, which a viewer on another machine may not share. */
export const now = () => Date.now() + skew;

/** A template tag that encodes what it inserts. */
export const path = (texts, ...values) => String.raw(texts, ...values.map(encodeURIComponent));

/** Leaves out what is unset. */
export function queryString(fields) {
  const text = new URLSearchParams(Object.entries(fields).filter(([, value]) => value)).toString();
  return text && `?${text}`;
}

const noAnswer = () => new ApiError({ code: "no_answer", message: "The sidecar does not answer." });

function lost(cause) {
  throw cause.name === "AbortError" ? cause : noAnswer();
}

/** Resolves to a successful response, of which only the head has been read. */
export async function send(route, { query = {}, token = session(), ...options } = {}) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(route + queryString(query), { cache: "no-store", headers, ...options }).catch(lost);
  const difference = Date.parse(response.headers.get("Date")) - Date.now();
  skew = Math.abs(difference) > LARGEST_IGNORED_SKEW_MS ? difference : 0;
  if (response.ok) return response;
  // Without this header, the error is a proxy's.
  throw response.headers.has("Reach-Error") ? new ApiError(await read(response, parseExactly)) : noAnswer();
}

const read = async (response, parse) => parse(await response.text().catch(lost));

/** Numbers that JavaScript would round or respell stay as written, for `JSON.stringify`. */
function parseExactly(text) {
  return JSON.parse(text, (_, value, { source } = {}) =>
    source && typeof value === "number" && String(value) !== source ? JSON.rawJSON(source) : value,
  );
}

async function exchange(route, { exact, signal = AbortSignal.timeout(PATIENCE_MS), ...options }) {
  return read(await send(route, { signal, ...options }), exact ? parseExactly : JSON.parse);
}

export const get = (route, query, options) => exchange(route, { query, ...options });
export const post = (route, options) => exchange(route, { method: "POST", ...options });

/** Joins pages, which can be short, until there are `limit` items or it has taken several requests. */
export async function list(kind, { limit, cursor, ...query }) {
  const items = [];
  for (let requests = 0; requests < 4 && items.length < limit && cursor !== null; requests++) {
    const page = await get(`/v1/${kind}`, { ...query, cursor, limit: limit - items.length });
    items.push(...page[kind]);
    cursor = page.next_cursor;
  }
  return { items, cursor };
}
