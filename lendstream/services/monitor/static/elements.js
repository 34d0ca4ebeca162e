// Describes elements for Preact, which changes only what differs, so focus, scrolling and selected text survive an
// update. A string always becomes a text node, so no event's text is ever read as markup.

import { Component, h } from "./vendor/preact-11.3.0.js";

export { Component, render } from "./vendor/preact-11.3.0.js";

export const html = h;
export const div = (classes, ...children) => html("div", { class: classes }, ...children);
export const note = (...children) => html("p", { class: "note" }, ...children);
export const empty = (...children) => html("p", { class: "empty" }, ...children);
export const small = (text) => html("small", {}, text);
export const pill = (tone, text) => html("span", { class: `pill ${tone}` }, text);
export const bar = (tone, share) => html("i", { class: tone, style: { width: `${100 * Math.min(1, share)}%` } });

/** The address of a view. It follows the `#`, which the browser sends to no server or proxy. */
export function address(view, choices = {}) {
  const query = String(new URLSearchParams(Object.entries(choices).filter(([, value]) => value != null)));
  return `#/${view}${query && `?${query}`}`;
}

export const link = (text, href, isCurrent = false) => html("a", { href, "aria-current": isCurrent ? "true" : null }, text);

export const applicationLink = ({ applicant_id, application_id }, text = application_id) =>
  link(text, address("applicant", { id: applicant_id, application: application_id }));

export const tabs = (label, links) => html("nav", { class: "tabs", "aria-label": label }, links);

export const card = (id, title, body, { half = false, beside = null } = {}) =>
  html("section", { id, key: id, class: half ? "half" : "" }, div("head", html("h2", {}, title), beside), div("body", body));

export const legend = (entries) =>
  div("legend", entries.map(([tone, text]) => html("span", {}, html("i", { class: tone }), text)));

/** A column of `table`. `cell` gives its content for one row. */
export const column = (header, cell, kind = "") => ({ header, cell, kind });
export const numbers = (header, cell) => column(header, cell, "number");

/** `keyOf` tells the rows apart. On a phone each row becomes a block of labelled values. */
export const table = (columns, rows, keyOf, isChosen = () => false) => html(Table, { columns, rows, keyOf, isChosen });

/** Holds its rows in place under the pointer or the keyboard's focus. New ones go last, and those that left are greyed. */
class Table extends Component {
  shown = new Map();
  element = { current: null };

  render({ columns, rows, keyOf, isChosen }) {
    // On a touch screen, whatever was last touched stays hovered.
    const isHeld = this.element.current?.matches(matchMedia("(hover: hover)").matches ? ":hover, :has(:focus-visible)" : ":has(:focus-visible)");
    const latest = new Map(rows.map((row) => [JSON.stringify(keyOf(row)), row]));
    this.shown = isHeld ? new Map([...this.shown, ...latest]) : latest;
    const line = ([key, row]) =>
      html(
        "tr",
        { key, class: !latest.has(key) ? "gone" : isChosen(row) ? "chosen" : "" },
        columns.map(({ header, cell, kind }) => html("td", { class: kind, "data-label": header }, html("div", {}, cell(row)))),
      );
    return html(
      "table",
      { ref: this.element },
      html("thead", {}, html("tr", {}, columns.map(({ header, kind }) => html("th", { class: kind }, header)))),
      html("tbody", {}, [...this.shown].map(line)),
    );
  }
}
