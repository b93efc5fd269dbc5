// Draws report.html from the data of run_page.py.

const jobs = data.shards.flatMap((shard) => shard.jobs.map((job) => Object.assign(job, { shard })));
const cases = jobs.flatMap((job) =>
  job.cases.map(([name, status, seconds, reason]) => ({ name, status, seconds, reason, job })),
);
const counts = new Map(data.statuses.map((status) => [status, 0]));
for (const { status } of cases) counts.set(status, counts.get(status) + 1);
const present = data.statuses.filter((status) => counts.get(status));
const sharded = data.shards.some((shard) => shard.count > 1);
const omitted = data.omissions.map(([name, reason]) => ({ name, status: "left out", seconds: 0, reason }));
const statuses = [...data.statuses, "left out"];

function tone(status) {
  if (data.failing.includes(status)) return "bad";
  return { passed: "good", skipped: "quiet", xfailed: "quiet", "left out": "quiet" }[status] ?? "warn";
}

const badge = (status) => el(`span.badge.${tone(status)}`, {}, status);
const shardName = (shard) => `shard ${shard.index} of ${shard.count}`;
const link = (text, onclick) => el("button.link", { type: "button", onclick }, text);

// The address holds what the reader has chosen, as in #q=login&status=failed&order=slowest&at=cases.
// The controls only change this state, and `show` draws it.

let state = new URLSearchParams(location.hash.slice(1));
const chosen = (name) => state.get(name) ?? "";

// `at` and `failure` both say where to scroll, so a change keeps neither unless it gives one.
function changed(changes) {
  const all = Object.entries({ ...Object.fromEntries(state), at: "", failure: "", ...changes });
  return new URLSearchParams(all.filter(([, value]) => value));
}

function go(changes, { replace = false } = {}) {
  state = changed(changes);
  show();
  if (location.hash !== `#${state}`) history[replace ? "replaceState" : "pushState"](null, "", `#${state}`);
  history.scrollRestoration = "manual"; // the browser's position is wrong once a failure above it has opened
}

function anchor(text, changes) {
  function onclick(event) {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes);
    scrollToChosen();
  }
  return el("a", { href: `#${changed(changes)}`, onclick }, text);
}

// Failures

// A module's error can occur in several shards, so a repeated name gets a number.
const failureByKey = new Map();
for (const failure of data.failures) {
  let key = failure.name;
  for (let count = 2; failureByKey.has(key); count++) key = `${failure.name} (${count})`;
  failureByKey.set(key, Object.assign(failure, { key }));
  (jobs[failure.job].failures ??= new Map()).set(failure.name, failure);
}
const failureList = el("div");

function tabPanel({ detail, output }) {
  const marks = { "E ": "span.error", "> ": "span.culprit" };
  const line = (text) => (marks[text.slice(0, 2)] ? el(marks[text.slice(0, 2)], {}, text) : text);
  return [
    detail && el("pre", { tabindex: 0 }, detail.split(/(?<=\n)/).map(line)),
    output && [el("h4", {}, "Output"), el("pre", { tabindex: 0 }, output)],
    !detail && !output && el("p.quiet", {}, "No traceback and no output."),
  ];
}

function tabs(list) {
  if (list.length < 2) return list.map(tabPanel);
  const panel = el("div", { role: "tabpanel" });
  const buttons = list.map((tab, index) =>
    el("button", { type: "button", role: "tab", onclick: () => choose(index) }, tab.title),
  );
  function choose(chosen) {
    buttons.forEach((button, index) =>
      fill(button, { "aria-selected": String(index === chosen), tabindex: index === chosen ? 0 : -1 }, []),
    );
    panel.replaceChildren();
    fill(panel, { "aria-label": list[chosen].title }, tabPanel(list[chosen]));
  }
  choose(0);
  return [el("div.tabs", { role: "tablist", onkeydown: (event) => step(event, buttons)?.click() }, buttons), panel];
}

// Arrow keys move the focus within a group that is one stop for the Tab key.
function step(event, group) {
  const move = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
  if (!move) return null;
  const next = group.at((group.indexOf(event.target) + move) % group.length);
  event.preventDefault();
  event.target.tabIndex = -1;
  next.tabIndex = 0;
  next.focus();
  return next;
}

function failureBody(failure) {
  const command = el("code", {}, failure.rerun);
  const copy = () => {
    getSelection().selectAllChildren(command);
    navigator.clipboard?.writeText(failure.rerun).catch(() => {}); // if refused, the command is selected
  };
  const log = ([label, path]) =>
    el("a", { href: `./${path.split("/").map(encodeURIComponent).join("/")}`, title: path }, label);
  const { folder } = jobs[failure.job].shard;
  const label = el("span.quiet", {}, folder === "." ? "Rerun" : `Rerun in ${folder}/`);
  const own = el("a", { href: `#${new URLSearchParams({ failure: failure.key })}` }, "Link to this failure");
  return el("div.body", {},
    failure.remarks.map((remark) => el("p.notice.warn", {}, remark)),
    tabs(failure.tabs),
    el("p.rerun", {}, label, command, el("button", { type: "button", onclick: copy }, "Copy")),
    failure.logs.length > 0 && el("p.rerun", {}, el("span.quiet", {}, "Full log"), failure.logs.map(log)),
    el("p.lead", {}, own),
  );
}

function failureCard(failure, open) {
  const where = sharded ? `${shardName(jobs[failure.job].shard)} · ` : "";
  const card = el(`details.card.failure.${tone(failure.status)}`, {},
    el("summary", {},
      badge(failure.status),
      el("span.name", {}, failure.name),
      el("span.quiet.when", {}, where + duration(failure.seconds)),
      el("span.reason", {}, failure.reason),
    ),
  );
  const draw = () => card.children.length === 1 && card.append(failureBody(failure));
  card.addEventListener("toggle", draw);
  if (open) draw();
  card.open = open;
  return (failure.card = card);
}

// A failure that the list has not drawn yet goes to its top.
function reveal(failure) {
  if (!failure.card) failureList.prepend(failureCard(failure, true));
  failure.card.open = true;
  failure.card.dispatchEvent(new Event("toggle")); // so that it has its full height before the page scrolls
  failure.card.firstChild.focus({ preventScroll: true });
  failure.card.scrollIntoView();
}

function failures() {
  if (!data.failures.length) return null;
  const more = paged(failureList, data.failures, (each) => each.card ?? failureCard(each, each === data.failures[0]), 20);
  const expand = link("Expand all", () => {
    const open = expand.textContent === "Expand all";
    for (const card of failureList.children) card.open = open;
    expand.textContent = open ? "Collapse all" : "Expand all";
  });
  return section("failures", "Failures", data.failures.length > 1 && el("p.lead", {}, expand), failureList, more);
}

// Time

function bar(job, attempt, row, end) {
  const text = [`${job.name}: ${job.status}, ${duration(attempt.seconds)}`, ...attempt.facts].join("; ");
  const place = {
    left: percent(attempt.start, end),
    width: percent(attempt.seconds, end),
    top: `calc(${row} * var(--lane))`,
    height: `calc(${attempt.cores} * var(--lane) - 3px)`,
  };
  const label = attempt.seconds > end / 25 && job.label;
  const attributes = { type: "button", tabindex: -1, title: text, "aria-label": text, style: place };
  const kind = attempt.gaveWay ? "warn.gave-way" : tone(job.status);
  return el(`button.bar.${kind}`, { ...attributes, onclick: () => showCases({ job }) }, label);
}

function track(name, attempts, end) {
  const lanes = largest(attempts.map(([, attempt]) => attempt.lane + attempt.cores));
  attempts.sort(([, a], [, b]) => a.lane - b.lane || a.start - b.start);
  const bars = attempts.map(([job, attempt]) => bar(job, attempt, attempt.lane, end));
  bars[0].tabIndex = 0;
  const wait = attempts.reduce((least, [, attempt]) => Math.min(least, attempt.start), end);
  const idle = { title: `Before the first job: ${duration(wait)}`, style: { width: percent(wait, end) } };
  const startUp = el("div.start-up.quiet", idle, wait > end / 15 && "start-up");
  const area = { style: { height: `calc(${lanes} * var(--lane))` }, onkeydown: (event) => step(event, bars) };
  return el(`div.track${lanes > 8 ? ".dense" : ""}`, {}, el("div.quiet", {}, name), el("div.lanes", area, startUp, bars));
}

function timeline() {
  const all = jobs.flatMap((job) => job.attempts.map((attempt) => [job, attempt]));
  if (!all.length) return null;
  const end = largest(all.map(([, attempt]) => attempt.start + attempt.seconds));
  const machines = new Map();
  for (const [job, attempt] of all) {
    const names = [sharded && shardName(job.shard), attempt.worker].filter(Boolean);
    const name = names.join(", ") || plural(job.shard.cores, "core");
    if (!machines.has(name)) machines.set(name, []);
    machines.get(name).push([job, attempt]);
  }
  const ticks = [0, 1, 2, 3, 4].map((tick) => el("span", {}, tick ? duration((end * tick) / 4) : "0"));
  const caption = el("p.caption.quiet", {}, "Each row is a core and each bar a process. Choose a bar to list its cases.");
  const keys = [["good", "passed"], ["warn", "flaky or unfinished"], ["bad", "failed"]];
  if (all.some(([, attempt]) => attempt.gaveWay)) keys.push(["warn.gave-way", "gave way, run again alone"]);
  const legend = el("div.quiet", {}, keys.map(([kind, text]) => el(`span.key.${kind}`, {}, text)));
  const explain = ({ target }) => target.title && caption.replaceChildren(target.title);
  return el("div.card.timeline", { onfocusin: explain, onmouseover: explain },
    [...machines].map(([name, attempts]) => track(name, attempts, end)),
    el("div.track", {}, el("div"), el("div.axis.quiet", {}, ticks)),
    el("div.foot", {}, caption, legend),
  );
}

// The columns of things with a planned and an actual time, drawn as two bars to one scale.
function comparison(items) {
  const most = largest(items.flatMap((item) => [item.seconds, item.planned]));
  const legend = [el("span.key.quiet", {}, "planned"), el("span.key.plain", {}, "actual")];
  return [
    ["Planned", "number", (item) => duration(item.planned)],
    ["Actual", "number", (item) => duration(item.seconds)],
    [legend, "chart", (item) => [meter(item.planned, most, "quiet"), meter(item.seconds, most)]],
  ];
}

const ran = jobs.filter((job) => job.attempts.length);
const jobTable = el("div");
const jobOrders = new Map([
  ["Cases", (job) => job.cases.length],
  ["Memory", (job) => job.memory?.bytes ?? 0],
  ["GPU memory", (job) => job.gpuMemory?.bytes ?? 0],
  ["Planned", (job) => job.planned],
  ["Actual", (job) => job.seconds],
]);

function listJobs() {
  const by = jobOrders.has(chosen("sort")) ? chosen("sort") : "Actual";
  const peak = (heading, key) => ran.some((job) => job[key]) && [heading, "number", (job) => job[key]?.text ?? "-"];
  const columns = [
    ["Job", "name", (job) => [link(job.name, () => showCases({ job })), job.remark && el("div.reason", {}, job.remark)]],
    ["Cases", "number", (job) => number(job.cases.length)],
    peak("Memory", "memory"),
    peak("GPU memory", "gpuMemory"),
    ...comparison(ran),
  ];
  const measure = jobOrders.get(by);
  const sorted = ran.toSorted((a, b) => measure(b) - measure(a));
  jobTable.replaceChildren(table(columns.filter(Boolean), sorted, 5));
  for (const head of jobTable.querySelectorAll("th")) {
    const name = head.textContent;
    if (!jobOrders.has(name)) continue;
    head.setAttribute("aria-sort", name === by ? "descending" : "none");
    head.replaceChildren(link(name, () => {
      go({ sort: name, at: "time" });
      jobTable.querySelector("[aria-sort=descending] button").focus();
    }));
  }
}

function time() {
  if (!ran.length) return null;
  const shardColumns = [
    ["Shard", "text", shardName],
    ["Cores", "number", (shard) => number(shard.cores)],
    ["Jobs", "number", (shard) => number(shard.jobs.length)],
    ...comparison(data.shards),
  ];
  return section("time", "Where the time went",
    data.hint && el("p.notice.plain", {}, `Hint: ${data.hint}`),
    timeline(),
    sharded && [el("h3", {}, "Shards"), table(shardColumns, data.shards, 32)],
    el("h3", {}, "Jobs"),
    jobTable,
  );
}

// Cases

const listable = [...cases, ...omitted];
const search = el("input", {
  type: "search",
  autocomplete: "off", // or the browser would restore a value of its own
  placeholder: "Search names and reasons (press /)",
  "aria-label": "Search cases",
  // A search is one step for Back, however many letters it has.
  oninput: () => go({ q: search.value, at: "cases" }, { replace: Boolean(chosen("q") && search.value) }),
});
const orders = new Map([
  ["", ["Worst first", (a, b) => statuses.indexOf(a.status) - statuses.indexOf(b.status)]],
  ["slowest", ["Slowest first", (a, b) => b.seconds - a.seconds]],
  ["file", ["In file order", () => 0]],
]);
const order = el("select",
  { "aria-label": "Order", autocomplete: "off", onchange: () => go({ order: order.value, at: "cases" }) },
  [...orders].map(([value, [name]]) => el("option", { value }, name)),
);
const chosenStatuses = () => chosen("status").split(",").filter((status) => chips.has(status));
const chips = new Map([...present, ...(omitted.length ? ["left out"] : [])].map((status) => {
  const onclick = () => {
    const wanted = new Set(chosenStatuses());
    if (!wanted.delete(status)) wanted.add(status);
    go({ status: [...wanted].join(), at: "cases" });
  };
  return [status, el(`button.chip.${tone(status)}`, { type: "button", onclick }, status)];
}));
const matches = el("p.lead", { role: "status" });
const caseTable = el("div");

function caseName({ name, job }) {
  const failure = job?.failures?.get(name);
  return failure ? anchor(name, { failure: failure.key }) : name;
}

function listCases() {
  if (search.value !== chosen("q")) search.value = chosen("q");
  order.value = orders.has(chosen("order")) ? chosen("order") : "";
  const [words, wanted, job] = [chosen("q").toLowerCase().split(/\s+/).filter(Boolean), chosenStatuses(), chosen("job")];
  // The cases of a module that was left out are unknown, so the id of any case finds its module.
  const moduleWords = words.map((word) => word.split("::")[0] || word);
  const found = listable.filter((each) =>
    (!job || each.job?.name === job) &&
    (!wanted.length || wanted.includes(each.status)) &&
    (each.job ? words : moduleWords).every((word) => (each.text ??= `${each.name} ${each.reason}`.toLowerCase()).includes(word)),
  );
  for (const [status, chip] of chips) chip.setAttribute("aria-pressed", wanted.includes(status));
  const leftOut = found.filter((each) => !each.job).length;
  matches.replaceChildren(`${number(found.length - leftOut)} of ${plural(cases.length, "case")}`);
  if (job) matches.append(`, in ${job}`);
  if (leftOut) matches.append(`, and ${number(leftOut)} left out`);
  if (found.length < listable.length) matches.append(" ", link("Show all", () => showCases({})));
  const columns = [
    ["Status", "status", (each) => badge(each.status)],
    ["Case", "name", (each) => [caseName(each), each.reason && el("div.reason", {}, each.reason)]],
    sharded && ["Shard", "number", (each) => each.job && number(each.job.shard.index)],
    ["Time", "number", (each) => each.job && duration(each.seconds)],
  ];
  caseTable.replaceChildren(table(columns.filter(Boolean), found.sort(orders.get(order.value)[1]), 15));
}

function showCases({ job, status }) {
  go({ job: job?.name, status, q: "", at: "cases" });
  search.focus({ preventScroll: true });
  scrollToChosen();
}

function caseSection() {
  if (!listable.length) return null;
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === search) return;
    event.preventDefault();
    search.focus();
  });
  return section("cases", "Cases", el("div.controls", {}, search, order, [...chips.values()]), matches, caseTable);
}

// What did not run

function skipped() {
  const groups = new Map();
  function add(status, reason, name) {
    const key = `${status} ${reason}`;
    if (!groups.has(key)) groups.set(key, { status, reason, names: [] });
    groups.get(key).names.push(name);
  }
  for (const each of listable) {
    if (["not run", "skipped", "left out"].includes(each.status)) add(each.status, each.reason, each.name);
  }
  if (!groups.size) return null;
  function names(group) {
    const list = el("ul");
    const more = paged(list, group.names, (name) => el("li.name", {}, name), 10);
    return el("details", {}, el("summary", {}, group.reason || "No reason was given"), list, more);
  }
  const columns = [
    ["Status", "status", ({ status }) => badge(status)],
    ["Why", "text", names],
    ["Count", "number", (group) => number(group.names.length)],
  ];
  const sorted = [...groups.values()].sort((a, b) => b.names.length - a.names.length);
  return section("skipped", "What was skipped, and why", table(columns, sorted, 20));
}

// Warnings

function warnings() {
  if (!data.warnings.length) return null;
  const columns = [
    ["Warning", "text", ([text, place]) => [text, el("div.reason", {}, place)]],
    ["Count", "number", ([, , count]) => number(count)],
  ];
  return section("warnings", "Warnings", table(columns, data.warnings, 20));
}

// The page

function overview(sections) {
  const commit = data.commit.slice(0, 10) + (data.clean ? "" : " with uncommitted changes");
  const facts = [
    `${plural(cases.length, "case")} in ${plural(jobs.length, "job")}`,
    data.missing.length > 0 && `${data.shards.length} of ${data.shards[0].count} shards`,
    data.shards.length > 1 ? `longest shard: ${duration(data.seconds)}` : duration(data.seconds),
    sharded && !data.missing.length && (data.shards.length > 1 ? plural(data.shards.length, "shard") : shardName(data.shards[0])),
    new Date(data.started * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }),
    data.commit && [data.branch, commit].filter(Boolean).join(" at "),
    data.historyKey,
  ];
  const total = (status) =>
    el(`button.chip.${tone(status)}`, { type: "button", onclick: () => showCases({ status }) },
      el("b", {}, number(counts.get(status))), ` ${status}`);
  const share = (status) => el(`div.${tone(status)}`, { style: { flexGrow: counts.get(status) } });
  // A run can fail without a failed case. A missing shard is taken to be as large as the others.
  const unknown = Math.max((cases.length * data.missing.length) / data.shards.length, cases.length / 10, 1);
  const gap = data.problems.length > 0 && el("div.bad.gap", { title: data.problems[0], style: { flexGrow: unknown } });
  const absent = data.missing.length > 0 && el("span.badge.bad", {}, `${plural(data.missing.length, "shard")} missing`);
  const jump = (each) => anchor(each.firstChild.textContent, { at: each.id });
  return header(data.verdict, data.verdict === "Passed" ? "good" : "bad", facts,
    el("div.shares", {}, gap, present.map(share)),
    el("div.controls", {}, absent, present.map(total), el("nav", {}, sections.map(jump))),
    data.problems.map((problem) => el("p.notice.bad", {}, problem)),
    data.notes.map((note) => el("p.notice.quiet", {}, note)),
  );
}

// A table is drawn again only when its own part of the state changes, so that it keeps its further rows.
const drawn = new Map();
function show() {
  for (const [draw, names] of [[listJobs, ["sort"]], [listCases, ["q", "status", "job", "order"]]]) {
    const wanted = JSON.stringify(names.map(chosen));
    if (drawn.get(draw) !== wanted) draw();
    drawn.set(draw, wanted);
  }
}

function scrollToChosen() {
  const failure = failureByKey.get(chosen("failure"));
  if (failure) reveal(failure);
  else sections.find((each) => each.id === chosen("at"))?.scrollIntoView();
}

function followAddress() {
  state = new URLSearchParams(location.hash.slice(1));
  show();
  scrollToChosen();
}

const sections = [failures(), time(), caseSection(), warnings(), skipped()].filter(Boolean);
const totals = present.map((status) => `${number(counts.get(status))} ${status}`);
document.title = `${data.verdict}: ${totals.join(", ") || "no cases"}`;
document.body.append(overview(sections), el("main", {}, sections));
addEventListener("popstate", followAddress);
followAddress();
