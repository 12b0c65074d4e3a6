// Text from jobs is only ever put in text nodes and attributes, so none of it can become markup.

const POLL_MS = 1000;
const POLL_MS_PER_MACHINE = 0.5;
const $ = (selector) => document.querySelector(selector);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const key = (className, text) => element("span", { className: `key ${className}` }, text);
const row = (...cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
const place = (parameters) => `#${new URLSearchParams(parameters)}`;
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const ageOf = (time) => Object.values(time).reduce((sum, part) => sum + part, 0);
const percent = (share) => `${Math.floor(share * 100 + 1e-6)}%`;

function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)}ms`;
  const whole = Math.floor(seconds);
  if (whole < 60) return `${whole}s`;
  if (whole < 3600) return `${Math.floor(whole / 60)}m ${whole % 60}s`;
  return `${Math.floor(whole / 3600)}h ${Math.floor((whole % 3600) / 60)}m`;
}

// What has not changed is left alone, so that a reader keeps their selection and their scrolling.
function fill(parent, children) {
  const nodes = children.map((child) => (typeof child === "string" ? new Text(child) : child));
  if (nodes.length !== parent.childNodes.length) return parent.replaceChildren(...nodes);
  nodes.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old.isEqualNode(node)) old.replaceWith(node);
  });
}

function showJobs({ jobs, hides_jobs }, absent) {
  const urgency = (job) => ["hung", "failed", "stopping", "waiting"].reverse().indexOf(job.phase);
  const whose = hides_jobs ? " that your token opens" : "";
  fill($("#jobs h1"), [absent ? `There is no job named ${absent} now${whose}` : counted(jobs.length, "job")]);
  const rows = jobs.sort((a, b) => urgency(b) - urgency(a)).map((job) => {
    const link = element("a", { href: place({ job: job.name }) }, job.name);
    return row(link, key(job.phase, job.phase), job.size, job.restarts, percent(job.goodput), job.sentence);
  });
  fill($("#jobs tbody"), rows);
}

function showMachines({ summary, states, flagged, unhealthy, unhealthy_count, machine }, chosen) {
  const [hasConcern, counts] = [new Set(flagged), new Map()];
  const link = (id, text, properties) => element("a", { href: place({ job: summary.name, machine: id }), ...properties }, text);
  const cells = states.map((state, id) => {
    const tone = hasConcern.has(id) && state !== "lost" ? "flagged" : state;
    counts.set(tone, (counts.get(tone) ?? 0) + 1);
    return link(id, id, { className: `${tone}${String(id) === chosen ? " chosen" : ""}`, title: `Machine ${id}: ${state}` });
  });
  $("#grid").className = states.length > 2048 ? "huge" : states.length > 128 ? "large" : "";
  fill($("#grid"), cells);
  fill($("#counts"), [...counts].map(([tone, count]) => key(tone, `${count} ${tone === "flagged" ? "to look at" : tone}`)));
  const rows = unhealthy.map(({ id, state, why }) => row(link(id, `Machine ${id}`), key(state, state), why));
  if (unhealthy_count > rows.length) rows.push(row(`and ${unhealthy_count - rows.length} more`));
  fill($("#unhealthy tbody"), rows);
  $("#machine").hidden = !machine;
  fill($("#machine"), [machine ?? ""]);
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
  made.append(...children);
  return made;
}

// It has the timeline's scale, so that a change of pace stands above its cause.
function showSteps({ steps, checkpoint, step_times: points, time, attempts }) {
  $("#steps").hidden = steps === null;
  fill($("#steps .legend"), [steps ?? ""]);
  // A job that shows no steps may have checkpoints all the same.
  $("#checkpoint").hidden = !checkpoint;
  fill($("#checkpoint"), [checkpoint ? `Last checkpoint: ${checkpoint}` : ""]);
  const [age, longest] = [ageOf(time), Math.max(0, ...points.map((point) => point.step_seconds))];
  const x = (seconds) => `${Math.min(100, (100 * seconds) / age)}%`;
  const y = (seconds) => 138 - (100 * seconds) / (longest || 1);
  const rules = [0, longest].flatMap((seconds) => [
    shape("line", { x1: 0, x2: "100%", y1: y(seconds), y2: y(seconds) }),
    shape("text", { x: 2, y: y(seconds) - 4 }, seconds < 60 ? `${+(1000 * seconds).toPrecision(3)}ms` : duration(seconds)),
  ]);
  const marks = attempts.flatMap(({ attempt, started_seconds: at }, index) => {
    const hasRoom = (attempts[index + 1]?.started_seconds ?? age) - at > age / 12;
    return [shape("line", { class: "attempt", x1: x(at), x2: x(at), y1: 0, y2: y(0) }), shape("text", { x: x(at), dx: 4, y: 12 }, hasRoom ? `attempt ${attempt}` : "")];
  });
  const stretches = points.map((to, index) => {
    const from = points[index - 1]?.attempt === to.attempt ? points[index - 1] : to;
    const ends = { x1: x(from.age_seconds), y1: y(from.step_seconds), x2: x(to.age_seconds), y2: y(to.step_seconds) };
    return shape("line", { class: "pace", ...ends }, shape("title", {}, `step ${to.step}: ${duration(to.step_seconds)}`));
  });
  fill($("#steps svg"), [...rules, ...marks, ...stretches]);
}

function showTimeline({ summary, time, attempts }) {
  const age = ageOf(time);
  const stretches = [["waiting", 0, time.waiting_seconds], ["earlier", time.waiting_seconds, attempts[0]?.started_seconds ?? 0]];
  attempts.forEach((span, index) => {
    const end = span.ended_seconds ?? age;
    const progress = span.first_progress_seconds ?? end;
    const next = attempts[index + 1]?.started_seconds ?? (summary.phase === "succeeded" ? end : age);
    stretches.push(["starting", span.started_seconds, progress], ["running", progress, end, span.attempt]);
    if (span.ended_seconds !== null) stretches.push(["recovering", end, next]);
  });
  const bars = stretches.filter(([, from, to]) => to > from).map(([activity, from, to, attempt]) => {
    const label = attempt !== undefined && to - from > age / 12 ? `attempt ${attempt}` : "";
    const bar = element("div", { className: activity, title: `${activity} for ${duration(to - from)}` }, label);
    Object.assign(bar.style, { left: `${(100 * from) / age}%`, width: `${(100 * (to - from)) / age}%` });
    return bar;
  });
  fill($("#timeline"), bars);
  fill($("#goodput"), [percent(summary.goodput)]);
  const activities = Object.entries(time).map(([field, seconds]) => [field.replace("_seconds", ""), seconds]);
  fill($("#times"), activities.map(([activity, seconds]) => key(activity, `${activity} ${duration(seconds)}`)));
}

function showFailures({ attempts, failures }) {
  const items = failures.map(({ attempt, headline, hint, detail }) => {
    const span = attempts.find((span) => span.attempt === attempt && span.ended_seconds !== null);
    const lasted = span ? ` ran for ${duration(span.ended_seconds - span.started_seconds)}` : "";
    const item = element("li", {}, element("b", {}, attempt === null ? "Outside any attempt" : `Attempt ${attempt}`), `${lasted}: ${headline}`);
    if (hint) item.append(element("div", { className: "note" }, `Try: ${hint}`));
    if (detail) item.append(element("pre", {}, detail));
    return item;
  });
  fill($("#attempts"), items.reverse());
}

function showJob(job, chosen) {
  const { name, phase, sentence, restarts, restarts_left } = job.summary;
  fill($("#facts"), [`Job ${name} · ${job.size} · restarts: ${restarts} used, ${restarts_left} left`]);
  fill($("#sentence"), [sentence]);
  $("#sentence").className = phase;
  $("#stall").hidden = !job.stall?.detail;
  fill($("#stall pre"), [job.stall?.detail ?? ""]);
  showMachines(job, chosen);
  showSteps(job);
  showTimeline(job);
  showFailures(job);
}

function showLock({ job, jobs, has_token, hides_jobs }) {
  $("#tokenless").hidden = has_token || !job?.locked;
  // A reader whose token opens one job may have another token for the next.
  $("#unlock").hidden = !hides_jobs && !(has_token && job?.locked);
  fill($("#unlock label span"), [hides_jobs ? "Only the jobs that your token opens are shown." : "Causes, stacks and output need the job's token."]);
  $("#refused").hidden = !sessionStorage.token || (hides_jobs && jobs.length > 0);
  fill($("#refused"), [hides_jobs ? "That token opens no job here." : "That token does not open this job."]);
}

// A header carries bytes, so a token that is not ASCII goes as its UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));
let [timer, latest, lastAnswer] = [undefined, 0, new Date()];

async function refresh() {
  clearTimeout(timer);
  const [mine, wanted] = [++latest, new URLSearchParams(location.hash.slice(1))];
  const headers = sessionStorage.token ? { Authorization: `Bearer ${asBytes(sessionStorage.token)}` } : {};
  const data = await fetch(`page.json?${wanted}`, { headers, signal: AbortSignal.timeout(10_000) })
    .then((reply) => reply.json())
    .catch(() => null);
  if (mine !== latest) return;
  timer = setTimeout(refresh, POLL_MS + POLL_MS_PER_MACHINE * (data?.job?.summary.size ?? 0));
  $("#offline").hidden = data !== null;
  if (data === null) {
    return fill($("#offline"), [`The coordinator does not answer. This is how it stood at ${lastAnswer.toLocaleTimeString()}.`]);
  }
  lastAnswer = new Date();
  [$("#job").hidden, $("#jobs").hidden] = [!data.job, !!data.job];
  document.title = data.job ? `${data.job.summary.name}: ${data.job.summary.phase}` : "Paceline";
  showLock(data);
  if (data.job) showJob(data.job, wanted.get("machine"));
  else showJobs(data, wanted.get("job"));
}

$("#unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.token = $("#unlock input").value.trim();
  $("#unlock").reset();
  refresh();
});
addEventListener("hashchange", refresh);
refresh();
