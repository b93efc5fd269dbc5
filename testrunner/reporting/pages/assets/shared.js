// What both pages use. Strings become text nodes, never markup.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else if (value !== false) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

// el("p.note", {title: "..."}, "text", node, [more]); children that are false or empty are left out.
function el(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  return fill(node, attributes, children);
}

const number = (count) => count.toLocaleString("en");
const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (part, whole) => `${whole ? (100 * part) / whole : 0}%`;
const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);

function duration(seconds) {
  if (seconds < 59.95) return `${seconds.toFixed(seconds < 9.995 ? 2 : 1)}s`;
  const whole = Math.round(seconds);
  const [big, small, units] = whole < 3600 ? [whole / 60, whole % 60, "ms"] : [whole / 3600, (whole / 60) % 60, "hm"];
  return `${Math.floor(big)}${units[0]}${String(Math.floor(small)).padStart(2, "0")}${units[1]}`;
}

function section(id, title, ...children) {
  return el("section", { id, "aria-labelledby": `${id}-title` }, el("h2", { id: `${id}-title` }, title), children);
}

// Draws only the first `step` items into `holder`, so that a list of any length opens at once.
// Returns the button that draws more.
function paged(holder, items, draw, step) {
  let shown = 0;
  const more = el("button.more", { type: "button", onclick: () => extend(Math.max(step, Math.min(shown, 2000))) });
  function extend(count) {
    fill(holder, {}, items.slice(shown, shown + count).map(draw));
    shown += count;
    more.hidden = shown >= items.length;
    more.textContent = `Show more (${number(items.length - shown)} left)`;
  }
  extend(step);
  return more;
}

// Columns are [heading, class, function from an item to its cell].
function table(columns, items, step) {
  const body = el("tbody");
  const label = (heading, kind) => ({ "data-label": kind === "number" && heading }); // for narrow screens
  const row = (item) =>
    el("tr", {}, columns.map(([heading, kind, cell]) => el(`td.${kind}`, label(heading, kind), cell(item))));
  const head = el("tr", {}, columns.map(([heading, kind]) => el(`th.${kind}`, { scope: "col" }, heading)));
  return el("div.card", {}, el("table", {}, el("thead", {}, head), body), paged(body, items, row, step));
}

function meter(part, whole, kind = "plain") {
  return el("div.meter", {}, el(`div.${kind}`, { style: { width: percent(part, whole) } }));
}

function header(title, kind, facts, ...rest) {
  const line = el("p.facts", {}, facts.filter(Boolean).map((fact) => el("span", {}, fact)));
  return el("header", {}, el(`h1.${kind}`, {}, title), line, rest);
}
