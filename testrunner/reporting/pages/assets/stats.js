// Draws the page of `stats --html` from the data of reporting/tables.py.

const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function ranking() {
  if (!data.rows.length) return null;
  const most = largest(data.rows.map((row) => row.size));
  const figures = data.headings.slice(0, -1).map((heading, index) => [heading, "number", (row) => row.cells[index]]);
  const name = [data.headings.at(-1), "name", (row) => row.cells.at(-1)];
  const bars = data.charts.length ? [] : [["", "chart", (row) => meter(row.size, most)]];
  return table([name, ...figures, ...bars], data.rows, 50);
}

function chart({ name, commits, seconds, steps }) {
  // Across, the unit is a percent of the width, so that the text keeps its size on any screen.
  const [top, bottom] = [10, 130];
  const most = largest(seconds) * 1.1 || 1;
  const x = (index) => percent(index + 0.5, commits.length);
  const y = (value) => bottom - ((bottom - top) * value) / most;
  const label = (across, down, anchor, text, kind = false) =>
    svg("text", { class: kind, x: across, y: down, "text-anchor": anchor }, text);
  const grid = [0, most / 2, most].map((value) => [
    svg("line", { x1: 0, x2: "100%", y1: y(value), y2: y(value) }),
    label(-8, y(value) + 4, "end", value ? duration(value) : "0"),
  ]);
  const ranges = steps.map((step) => {
    const [from, to] = [commits.indexOf(step.from), commits.indexOf(step.to)];
    return svg("rect", { x: x(from), width: percent(to - from, commits.length), y: top, height: bottom - top });
  });
  const slowFrom = Math.min(...steps.map((step) => commits.indexOf(step.to)));
  const points = seconds.map((value, index) =>
    svg("circle", { class: index >= slowFrom ? "bad" : "plain", cx: x(index), cy: y(value), r: commits.length > 200 ? 1.5 : 3 },
      svg("title", {}, `${commits[index].slice(0, 10)}: ${duration(value)}`)),
  );
  const ends = [
    label(0, bottom + 18, "start", `${commits[0].slice(0, 10)} (oldest)`),
    label("50%", bottom + 18, "middle", plural(commits.length, "commit"), "count"),
    label("100%", bottom + 18, "end", `${commits.at(-1).slice(0, 10)} (newest)`),
  ];
  const finding = (step) =>
    el("p", {}, `From ${duration(step.before)} to ${duration(step.after)} in the shaded range: `, el("code", {}, `git log ${step.range}`));
  return el("div.card.trend", {},
    el("p.name", {}, el("b", {}, name)),
    steps.map(finding),
    svg("svg", { height: 155, role: "img", "aria-label": `Time of ${name} on each commit` }, grid, ranges, points, ends),
  );
}

function charts() {
  if (!data.charts.length) return null;
  const list = el("div");
  return section("charts", "Time on each commit", list, paged(list, data.charts, chart, 10));
}

document.title = data.title;
document.body.append(
  header(data.title, "title", [data.source]),
  el("main", {}, ranking(), data.remarks.map((remark) => el("p.lead", {}, remark)), charts()),
);
