// One job: its machines, its steps, its time and its failures.

import { h } from "./dom.js";
import { counted, duration, legend, moment, percent, place, table } from "./words.js";

const NUMBERED_MACHINES = 128;
const LARGE_MACHINES = 2048;
const TRACEBACKS_OPEN = 3;
const spoken = (state) => state.replace("_", " ");
const ageOf = (time) => Object.values(time).reduce((sum, part) => sum + part, 0) || 1;

// The grid is one stop of the Tab key, and the arrows move within it.
export function moveInGrid(event) {
  const cell = event.target.closest("#grid a");
  if (!cell || event.altKey || event.ctrlKey || event.metaKey) return;
  const cells = [...cell.parentNode.children];
  const [at, columns] = [cells.indexOf(cell), getComputedStyle(cell.parentNode).gridTemplateColumns.split(" ").length];
  const to = { ArrowLeft: at - 1, ArrowRight: at + 1, ArrowUp: at - columns, ArrowDown: at + columns, Home: 0, End: cells.length - 1 }[event.key];
  if (to === undefined) return;
  event.preventDefault();
  cells[to]?.focus();
}

function machines({ summary, states, flagged, unhealthy, unhealthy_count, machine }, wanted, cursor) {
  const [hasConcern, counts, asked] = [new Set(flagged), new Map(), wanted.get("machine")];
  const base = place({ job: summary.name, run: summary.run });
  const tabStop = [cursor, Number(asked), 0].find((id) => id in states);
  const cells = states.map((state, id) => {
    const tone = hasConcern.has(id) && state !== "lost" ? "flagged" : state;
    counts.set(tone, (counts.get(tone) ?? 0) + 1);
    const title = `Machine ${id}: ${spoken(state)}${tone === "flagged" ? ", to look at" : ""}`;
    const attributes = { href: `${base}&machine=${id}`, class: tone, title, tabindex: id === tabStop ? 0 : -1, "aria-current": String(id) === asked };
    return h("a", attributes, states.length <= NUMBERED_MACHINES && id);
  });
  const row = ({ id, node, state, why }) => {
    const tone = hasConcern.has(id) && state !== "lost" ? "flagged" : state;
    return { key: id, tone, cells: [h("a", { href: `${base}&machine=${id}` }, `Machine ${id}`), node, legend(tone, spoken(state)), why] };
  };
  // A small grid is clicked on, and must not move when this grows. A large one would hide it.
  const more = unhealthy_count > unhealthy.length && h("p", { class: "note" }, `and ${unhealthy_count - unhealthy.length} more`);
  const listed = [table(["Machine", "Node", "State", "Look at"], unhealthy.map(row)), more];
  const field = h("input", { name: "machine", type: "number", min: 0, max: states.length - 1, required: "" });
  const lines = machine?.split(/^/m) ?? `The job has no machine "${asked}". Its machines are numbered from 0 to ${states.length - 1}.`;
  return h(
    "section",
    { id: "machines" },
    h("h2", null, "Machines ", h("span", { class: "legend" }, [...counts].map(([tone, count]) => legend(tone, `${count} ${tone === "flagged" ? "to look at" : spoken(tone)}`)))),
    states.length > NUMBERED_MACHINES && listed,
    states.length > NUMBERED_MACHINES && h("form", { "data-sets": "machine" }, h("label", null, "Machine ", field), " ", h("button", null, "Show")),
    h("div", { id: "grid", class: states.length > LARGE_MACHINES ? "huge" : states.length > NUMBERED_MACHINES ? "large" : null }, cells),
    asked && h("pre", { id: "machine", tabindex: 0 }, lines),
    states.length <= NUMBERED_MACHINES && listed,
  );
}

// It has the timeline's scale, so that a change of pace stands above its cause.
function steps({ steps, step_times: points, time, attempts }) {
  const pauses = points.filter((point) => point.pause_seconds > 0).map((point) => [point.age_seconds, point.age_seconds + point.pause_seconds]);
  const [age, longest] = [ageOf(time), Math.max(0, ...points.map((point) => point.step_seconds))];
  const x = (seconds) => `${Math.min(100, (100 * seconds) / age)}%`;
  const y = (seconds) => 138 - (100 * seconds) / (longest || 1);
  const bands = pauses.map(([from, to]) => {
    const title = h("title", null, `no step for ${duration(to - from)}`);
    return h("rect", { class: "pause", x: x(from), width: x(to - from), y: 18, height: 120 }, title);
  });
  const rules = [0, longest].map((seconds) => [
    h("line", { x1: 0, x2: "100%", y1: y(seconds), y2: y(seconds) }),
    h("text", { x: 2, y: y(seconds) - 4 }, seconds < 1 ? `${+(1000 * seconds).toPrecision(3)}ms` : `${+seconds.toPrecision(3)}s`),
  ]);
  const marks = attempts.map(({ attempt, started_seconds: at }, index) => {
    const hasRoom = ((attempts[index + 1]?.started_seconds ?? age) - at) / age > 90 / Math.min(innerWidth, 1120);
    return [h("line", { class: "attempt", x1: x(at), x2: x(at), y1: 0, y2: y(0) }), hasRoom && h("text", { x: x(at), dx: 4, y: 12 }, `attempt ${attempt}`)];
  });
  const stretches = points.map((to, index) => {
    const before = points[index - 1];
    const from = before?.attempt === to.attempt && before.pause_seconds === 0 ? before : to;
    const ends = { x1: x(from.age_seconds), y1: y(from.step_seconds), x2: x(to.age_seconds), y2: y(to.step_seconds) };
    return h("line", { class: "pace", ...ends }, h("title", null, `step ${to.step}: ${duration(to.step_seconds)}`));
  });
  const plot = h("svg", { role: "img", "aria-label": "The time of a step, over the job's life", height: 140, width: "100%" }, bands, rules, marks, stretches);
  const idle = pauses.reduce((sum, [from, to]) => sum + to - from, 0);
  const heading = h("h2", null, "Step time ", h("span", { class: "legend" }, h("span", null, steps), idle > 0 && legend("pause", `${counted(pauses.length, "pause")}, ${duration(idle)} in all`)));
  return h("section", { id: "steps" }, heading, points.length > 0 && plot);
}

function goodput({ summary, time, timeline }) {
  const age = ageOf(time);
  const bars = timeline.map(([activity, from, to, attempt]) => {
    const style = `left: ${(100 * from) / age}%; width: ${(100 * (to - from)) / age}%`;
    const hasRoom = activity === "running" && (to - from) / age > 90 / Math.min(innerWidth, 1120);
    return h("div", { class: activity, style, title: `${activity} for ${duration(to - from)}` }, hasRoom && `attempt ${attempt}`);
  });
  const redone = timeline.reduce((sum, [activity, from, to]) => sum + (activity === "redoing" ? to - from : 0), 0);
  const times = Object.entries(time).map(([field, seconds]) => [field.replace("_seconds", ""), seconds]);
  const keys = [times.map(([activity, seconds]) => legend(activity, `${activity} ${duration(seconds)}`)), redone > 0 && legend("redoing", `of that redoing steps ${duration(redone)}`)];
  return h(
    "section",
    { id: "goodput" },
    h("h2", null, `Goodput ${percent(summary.goodput)} `, h("span", { class: "legend" }, keys)),
    h("div", { id: "timeline", role: "img", "aria-label": "The job's time, from its beginning to now" }, bars),
  );
}

function failures({ failures, unlisted_failures }) {
  const item = ({ attempt, lasted, headline, hint, detail }, index) =>
    h(
      "li",
      { key: attempt ?? "outside" },
      h("b", null, attempt === null ? "Outside any attempt" : `Attempt ${attempt}`),
      `${lasted === null ? "" : ` ran for ${duration(lasted)}`}: ${headline}`,
      hint && h("p", { class: "note" }, `Try: ${hint}`),
      detail && h("details", { open: index < TRACEBACKS_OPEN }, h("summary", null, "Details"), h("pre", { tabindex: 0 }, detail)),
    );
  const more = unlisted_failures > 0 && h("p", { class: "note" }, `and ${unlisted_failures} earlier ones`);
  return failures.length > 0 && h("section", { id: "failures" }, h("h2", null, "Failures"), h("ol", null, failures.map(item)), more);
}

export function job({ job, is_shared }, wanted, { cursor, isStale }) {
  const { name, tone, sentence, trouble, restarts, restarts_left, ended_at, is_over } = job.summary;
  const facts = [`Job ${name}`, job.size, `restarts: ${restarts} used${restarts_left === null ? "" : `, ${restarts_left} left`}`, ended_at && moment(ended_at)];
  const list = (id, heading, items) => items.length > 0 && h("section", { id }, h("h2", null, heading), h("ul", null, items.map((text) => h("li", null, text))));
  return [
    h("p", { id: "facts" }, facts.filter(Boolean).join(" · "), is_shared && [" · ", h("a", { href: place({ view: "history", job: name }) }, "all its runs")]),
    h("h1", { id: "sentence", class: tone, tabindex: -1 }, isStale && h("span", null, "Last known: "), sentence),
    !is_over && h("p", { id: "trouble" }, trouble && h("strong", null, trouble)),
    !job.states && wanted.get("machine") && h("p", { id: "machine", tabindex: -1 }, "This run has gone, and the history keeps no machine's processes."),
    job.checkpoint && h("p", { id: "checkpoint" }, `Last checkpoint: ${job.checkpoint}`),
    list("findings", "Findings", job.notes),
    job.stall && h("section", { id: "stall" }, h("h2", null, "Where the ranks are"), h("pre", { tabindex: 0 }, job.stall)),
    is_over && failures(job),
    job.states && machines(job, wanted, cursor),
    job.steps && steps(job),
    goodput(job),
    !is_over && failures(job),
    list("incidents", "Trouble with nodes", job.incidents),
  ];
}
