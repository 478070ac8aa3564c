// Starts the dashboard: signs in, follows the address, and refreshes while the tab is in view.

import { endSession, get, hasSession, startSession } from "./lib/api.js";
import { render } from "./lib/dom.js";
import { currentPlace } from "./lib/links.js";
import { applyTheme } from "./lib/theme.js";
import { Page } from "./page.js";
import { SECTIONS } from "./sections.js";
import { shell } from "./shell.js";

const REFRESH_MS = 2000;
const STATUS_PATIENCE_MS = 5000;
const AIMING_MS = 1000;
const FLASH_MS = 150;

const state = { status: null, notice: null, isLost: false, isPaused: false };
let page, shownPage, timer;
let lastAimed = -Infinity;

const app = {
  draw,
  refresh,
  notify(notice) {
    state.notice = notice;
    draw();
  },
  /** A viewer's token reads what an operator's does, and changes nothing. */
  isReadOnly: () => state.status?.caller === "viewer",
  dismiss: () => app.notify(null),
  signOut() {
    endSession();
    open();
  },
};

function draw() {
  render(
    document.getElementById("app"),
    shell({ ...state, place: shownPage.place, isSignedIn: hasSession() }, shownPage.render(), app),
  );
}

/** Rows must not go away under a selection, the keyboard's focus, or a pointer that is about to click one. */
function isReading() {
  const { isCollapsed, anchorNode } = getSelection();
  // Whoever has copied an empty view's command wants to see it fill.
  const hasSelection = !isCollapsed && !document.querySelector(".empty")?.contains(anchorNode);
  return hasSelection || document.querySelector("tbody a:focus-visible") || performance.now() - lastAimed < AIMING_MS;
}

async function checkStatus() {
  try {
    state.status = await get("/v1/status", {}, { signal: AbortSignal.timeout(STATUS_PATIENCE_MS) });
    state.isLost = false;
  } catch (error) {
    state.isLost = error.code === "no_answer";
    if (error.code === "bad_token" && hasSession()) {
      state.notice = "Your session has ended. Run `reach ui` for a new link.";
      app.signOut();
    }
  }
}

async function refresh({ isRoutine } = {}) {
  clearTimeout(timer);
  if (document.hidden) return;
  state.isPaused = isRoutine && isReading();
  if (isRoutine) {
    await checkStatus();
    if (!state.isPaused && !state.isLost) await page.load();
  } else {
    await Promise.all([checkStatus(), page.load()]);
  }
  clearTimeout(timer);
  timer = setTimeout(refresh, REFRESH_MS, { isRoutine: true });
  if (page.isReady) show();
}

function show() {
  const isNew = page.place.section !== shownPage?.place.section || page.place.id !== shownPage.place.id;
  const hasMoved = isNew || page.place.query.cursor !== shownPage.place.query.cursor;
  shownPage = page;
  draw();
  if (hasMoved) scrollTo(0, 0);
  if (isNew && document.activeElement === document.body) document.querySelector("main").focus({ preventScroll: true });
}

async function open() {
  const code = new URLSearchParams(location.hash.slice(1)).get("code");
  if (code) {
    history.replaceState(null, "", location.pathname);
    state.notice = await startSession(code).then(
      () => null,
      (error) => error.message,
    );
  }
  page?.stopStreams();
  page = new Page(currentPlace(), app);
  document.title = `${SECTIONS.get(page.place.section)?.title ?? "Not found"} · Agent-Reach`;
  // The last view stays for a moment, so that a quick answer does not flash "Loading".
  if (shownPage) setTimeout(() => page === shownPage || show(), FLASH_MS);
  else show();
  refresh();
}

addEventListener("hashchange", open);
addEventListener("resize", () => shownPage && draw());
addEventListener("pointermove", ({ target }) => {
  if (target.closest?.("tbody")) lastAimed = performance.now();
});
addEventListener("keydown", (event) => {
  const search =
    event.key === "/" && !event.target.matches("input, textarea, select") && document.querySelector("[type=search]");
  if (!search) return;
  event.preventDefault();
  search.focus();
});
document.addEventListener("visibilitychange", () =>
  document.hidden ? page?.stopStreams() : page && refresh({ isRoutine: page.isReady }),
);

applyTheme();
open();
