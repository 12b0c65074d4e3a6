// What all the views say in the same way.

import { h } from "./dom.js";

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.floor(share * 100 + 1e-6)}%`;
export const moment = (text) => new Date(text).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
export const legend = (tone, text) => h("span", { class: `key ${tone}`, key: tone }, text);

// A link within the page. Parameters with no value are left out.
export const place = (parameters) => `#${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value || value === 0))}`;

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)}ms`;
  const whole = Math.floor(seconds);
  if (whole < 60) return `${whole}s`;
  if (whole < 3600) return `${Math.floor(whole / 60)}m ${whole % 60}s`;
  return `${Math.floor(whole / 3600)}h ${Math.floor((whole % 3600) / 60)}m`;
}

// On a narrow screen each row is a card, and a cell shows its own heading.
export function table(headings, rows) {
  const cell = (content, column) => h("td", { "data-heading": headings[column] }, content);
  const row = ({ key, tone, cells }) => h("tr", { key, class: tone }, cells.map(cell));
  const head = h("thead", null, h("tr", null, headings.map((heading) => h("th", { scope: "col" }, heading))));
  return rows.length > 0 && h("table", null, head, h("tbody", null, rows.map(row)));
}
