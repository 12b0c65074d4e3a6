// Follows the coordinator, and shows the view that the link names.

import { h, render } from "./dom.js";
import { job, moveInGrid } from "./job.js";
import { history, jobs, nodes } from "./lists.js";
import { counted, place } from "./words.js";

const HOLD_MS = 1000;
const HOLD_MS_PER_MACHINE = 0.2;
const LONGEST_HOLD_MS = 4000;
const PATIENCE_MS = 6000;
const MOST_TOKENS = 8;
const TOKENLESS = "No token is set, so causes, stacks and output are shown only to the coordinator's own user, on its host. To read them from here, set PACELINE_TOKEN.";
const $ = (selector) => document.querySelector(selector);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const link = () => new URLSearchParams(location.hash.slice(1));
const tokens = () => JSON.parse(sessionStorage.tokens ?? "[]");

// `data` answers `wanted`, which is behind the link until the next answer comes.
const state = { data: null, wanted: link(), answeredAt: null, isOffline: false, isPressed: false, hasArrived: false, cursor: undefined };
const scrolledTo = new Map();
let request = new AbortController();

function get(path, presented, signal) {
  const headers = { "Paceline-Tokens": presented.map((token) => encodeURIComponent(token.toWellFormed())).join(" ") };
  return fetch(path, { headers, signal });
}

function missing({ has_token, is_shared }, wanted) {
  const what = wanted.get("run") ? `no run ${wanted.get("run")} of the job ${wanted.get("job")}` : `no job named ${wanted.get("job")}`;
  const heading = `There is ${what}${has_token && is_shared ? " that your tokens open" : ""}`;
  return h("section", null, h("h1", { tabindex: -1 }, heading), h("p", null, h("a", { href: "#" }, is_shared ? "See all jobs" : "See this leader's job")));
}

function notice({ data, wanted, answeredAt }) {
  const stuck = String(link()) === String(wanted) ? "" : " That link cannot be followed without it.";
  if (data?.job?.summary.is_over && !data.is_shared) return `The job has ended, and its coordinator has gone with it.${stuck}`;
  return `The coordinator does not answer.${data ? ` This is how it stood at ${answeredAt.toLocaleTimeString()}.${stuck}` : ""}`;
}

function show() {
  const { data, wanted, isOffline, isPressed, cursor } = state;
  // What is under a pressed button must still be there when it is let go.
  if (isPressed) return;
  $("#notice").hidden = !isOffline;
  render($("#notice"), isOffline && notice(state));
  if (!data) return;
  const isStale = isOffline && !data.job?.summary.is_over;
  $("#notice").classList.toggle("calm", !isStale && !data.is_shared);
  $("main").classList.toggle("stale", isStale);
  document.title = data.job ? `${data.job.summary.name}: ${isStale ? "unknown" : data.job.summary.phase}` : "Paceline";
  const tab = (view, text) => h("a", { href: place({ view: view === "jobs" ? null : view }), "aria-current": data.view === view && "page" }, text);
  render($("nav"), h("b", null, "Paceline"), data.is_shared && [tab("jobs", "Jobs"), tab("history", "History"), tab("nodes", "Nodes")]);

  const isUnlocking = $("#unlock").contains(document.activeElement);
  $("#unlock").hidden = (isOffline && !data.is_shared) || !data.has_token || !(data.is_shared || data.job?.locked);
  render($("#unlock label"), data.is_shared ? "Only the jobs that your tokens open are shown. Add a token:" : "Causes, stacks and output need the job's token:");
  $("#forget").hidden = tokens().length === 0;
  render($("#forget"), `Forget ${counted(tokens().length, "token")}`);

  const refused = () => h("section", null, h("h1", { tabindex: -1 }, "The coordinator cannot read this link"), h("p", null, h("a", { href: "#" }, "See all jobs")));
  const hadMachine = $("#machine");
  const view = { jobs, history, nodes, refused, job: data.job ? job : missing }[data.view];
  render(
    $("#view"),
    data.warning && h("p", { id: "warning" }, h("strong", null, data.warning)),
    data.stranger && h("p", { id: "tokenless" }, TOKENLESS),
    view(data, wanted, { cursor, isStale }),
  );
  // A link's machine may come later than the link, with its job or with a token.
  if (!state.hasArrived || (!hadMachine && $("#machine"))) arrive();
  else if (isUnlocking && $("#unlock").hidden) $("#view h1")?.focus();
}

function leave() {
  scrolledTo.set(String(state.wanted), scrollY);
  Object.assign(state, { hasArrived: false, rowsLeft: state.data?.jobs?.length ?? 0 });
  render($("#refused"));
}

function arrive() {
  const isFirst = state.left === undefined;
  const isSameView = !isFirst && ["view", "job", "run"].every((name) => state.left.get(name) === state.wanted.get(name));
  [state.hasArrived, state.left] = [true, state.wanted];
  if ($("#machine")) {
    $("#machine").focus({ preventScroll: true });
    $("#machine").scrollIntoView({ block: "nearest" });
  } else if (!isFirst && !isSameView) {
    $("#view h1")?.focus({ preventScroll: true });
    scrollTo(0, scrolledTo.get(String(state.wanted)) ?? 0);
  } else if (!isFirst && document.activeElement === document.body) {
    // The link to more rows has gone with them.
    $(`tbody tr:nth-child(${state.rowsLeft + 1}) a`)?.focus();
  }
}

// The coordinator holds each request for a while, so one is always there to hear of a leader's end. A hidden tab's timers would be too slow.
async function follow() {
  let [hold, failures] = [0, 0];
  for (;;) {
    const [{ signal }, wanted] = [(request = new AbortController()), link()];
    const asked = ["view", "job", "run", "machine", "limit"].filter((name) => wanted.get(name)).map((name) => [name, wanted.get(name).slice(0, 300)]);
    try {
      const path = `page.json?${new URLSearchParams([...asked, ["hold", hold]])}`;
      const reply = await get(path, tokens(), AbortSignal.any([signal, AbortSignal.timeout(hold + PATIENCE_MS)]));
      const data = reply.status >= 400 && reply.status < 500 ? { ...state.data, job: null, view: "refused" } : await reply.json();
      signal.throwIfAborted();
      if (String(wanted) !== String(state.wanted)) leave();
      Object.assign(state, { data, wanted, answeredAt: new Date(), isOffline: false });
      const size = data.view === "jobs" ? data.jobs.reduce((sum, it) => sum + (it.is_over ? 0 : it.size), 0) : data.job?.states?.length;
      [hold, failures] = [Math.round(Math.min(LONGEST_HOLD_MS, HOLD_MS + HOLD_MS_PER_MACHINE * (size ?? Infinity))), 0];
    } catch (error) {
      hold = 0;
      if (signal.aborted) continue;
      // One connection may merely have made room for another.
      state.isOffline = ++failures > 1 || error.name === "TimeoutError";
    }
    show();
    const rest = state.isOffline || state.data?.job?.summary.is_over || state.data?.view === "refused";
    if (rest) await Promise.race([pause(HOLD_MS), new Promise((resolve) => signal.addEventListener("abort", resolve))]);
    if (signal.aborted) hold = 0;
  }
}

// Null if the coordinator does not say.
async function opensAnything(token) {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  try {
    const data = await (await get("page.json", [token], signal)).json();
    return data.is_shared ? data.jobs.length > 0 || (await get("history.json?limit=1", [token], signal)).ok : !data.job?.locked;
  } catch {
    return null;
  }
}

async function unlock(form) {
  const token = $("#token").value.trim().slice(0, 4096);
  form.reset();
  const isRefused = (await opensAnything(token)) === false;
  render($("#refused"), isRefused && (state.data.is_shared ? "That token opens no job here so far." : "That token does not open this job."));
  // Its job may be yet to come, so it is kept, but is the first to make room.
  const others = tokens().filter((it) => it !== token);
  sessionStorage.tokens = JSON.stringify((isRefused ? [token, ...others] : [...others, token]).slice(-MOST_TOKENS));
  request.abort();
}

addEventListener("submit", (event) => {
  event.preventDefault();
  const name = event.target.dataset.sets;
  if (!name) return unlock(event.target);
  const from = name === "machine" ? { job: state.data.job.summary.name, run: state.data.job.summary.run } : { view: "history" };
  go(place({ ...from, [name]: event.target.elements[name].value.trim() }));
});

// A link to where we are changes nothing, and should still lead there.
function go(hash) {
  if (hash === location.hash) arrive();
  else location.hash = hash;
}

addEventListener("click", ({ target }) => target.closest("a")?.hash === location.hash && location.hash && arrive());
$("#forget").addEventListener("click", () => {
  sessionStorage.removeItem("tokens");
  render($("#refused"));
  $("#token").focus();
  request.abort();
});
addEventListener("hashchange", () => {
  request.abort();
  if (state.isOffline) show();
});
// The browser would restore a view's position before that view is drawn.
window.history.scrollRestoration = "manual";
addEventListener("keydown", moveInGrid);
addEventListener("focusin", ({ target }) => {
  if (!target.matches?.("#grid a")) return;
  state.cursor = [...target.parentNode.children].indexOf(target);
  target.parentNode.querySelectorAll('[tabindex="0"]').forEach((cell) => (cell.tabIndex = -1));
  target.tabIndex = 0;
});
addEventListener("pointerdown", ({ button }) => (state.isPressed = button === 0));
for (const name of ["pointerup", "pointercancel", "blur", "contextmenu"]) {
  addEventListener(name, () => {
    if (state.isPressed) setTimeout(show);
    state.isPressed = false;
  });
}
follow();
