// The lists of jobs, of past runs and of nodes.

import { h } from "./dom.js";
import { counted, legend, moment, percent, place, table } from "./words.js";

const needsALook = (job) => job.tone === "bad" || job.tone === "wary";

function status({ sentence, trouble, last_cause }) {
  return [trouble && h("strong", null, trouble), h("div", null, sentence), last_cause && h("p", { class: "note" }, `Last cause: ${last_cause}`)];
}

function jobTable(jobs, keyOf) {
  const row = (job) => {
    const link = h("a", { href: place({ job: job.name, run: job.run }) }, job.name);
    const ended = job.is_over && job.ended_at && h("div", { class: "note" }, moment(job.ended_at));
    return { key: keyOf(job), tone: job.tone, cells: [link, [legend(job.tone, job.phase), ended], job.size, job.restarts, percent(job.goodput), status(job)] };
  };
  return table(["Job", "Phase", "Machines", "Restarts", "Goodput", "Status"], jobs.map(row));
}

export function jobs({ jobs, has_more }) {
  const troubled = jobs.filter(needsALook).length;
  const more = h("p", null, h("a", { href: place({ view: "history" }) }, "More jobs have ended"));
  const heading = counted(jobs.length, "job") + (troubled ? `, ${troubled} with trouble` : "");
  return h("section", { id: "jobs" }, h("h1", { tabindex: -1 }, heading), jobTable(jobs, (job) => job.name), has_more && more);
}

export function history({ jobs, has_more }, wanted) {
  const job = wanted.get("job");
  const more = h("a", { href: place({ view: "history", job, limit: Math.min(1000, 4 * jobs.length) }) }, "Show earlier runs");
  const search = h(
    "form",
    { "data-sets": "job", key: job ?? "" },
    h("label", null, "A job's whole name, NAMESPACE/ or a run's id ", h("input", { name: "job", type: "search", value: job })),
    " ",
    h("button", null, "Find"),
  );
  return h(
    "section",
    { id: "history" },
    h("h1", { tabindex: -1 }, counted(jobs.length, job ? "run" : "finished run"), job && ` of ${job}`),
    search,
    jobTable(jobs, (run) => `${run.name} ${run.run} ${run.ended_at}`),
    has_more && jobs.length < 1000 && h("p", null, more),
  );
}

export function nodes({ nodes, stranger }) {
  const row = (node) => {
    const last = [moment(node.last_at), ", ", h("a", { href: place({ view: "history", job: node.last_job }) }, node.last_job), `: ${node.last_text}`];
    const others = node.jobs_failing_everywhere.join(", ");
    const why = [
      h(node.suspect ? "strong" : "div", null, node.suspect ? `Suspect: ${node.reason}` : node.reason),
      h("p", { class: "note" }, last),
      others && h("p", { class: "note" }, `Not counted, as they fail wherever they run: ${others}`),
    ];
    const cells = [node.node, node.runs, node.jobs, node.faults, node.stragglers, node.bad_gpus, why];
    return { key: node.node, tone: node.suspect ? "bad" : "plain", cells };
  };
  const heading = stranger ? "Nodes" : `${counted(nodes.length, "node")} with trouble in the last week`;
  const headings = ["Node", "Runs", "Jobs hit", "Faults", "Stragglers", "Bad GPUs", "Why"];
  return h("section", { id: "nodes" }, h("h1", { tabindex: -1 }, heading), table(headings, nodes.map(row)));
}
