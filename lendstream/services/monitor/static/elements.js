// Builds elements. A string always becomes a text node, so no event's text is ever read as markup.

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  return fill(element, ...children);
}

/** Replaces an element's children. Lists are flattened, and false or null is left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const html = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const div = (classes, ...children) => html("div", { class: classes }, ...children);
export const note = (...children) => html("p", { class: "note" }, ...children);
export const empty = (...children) => html("p", { class: "empty" }, ...children);
export const pill = (tone, text) => html("span", { class: `pill ${tone}` }, text);
export const bar = (tone, share) => html("i", { class: tone, style: { width: `${100 * Math.min(1, share)}%` } });
export const link = (text, onclick) => html("button", { class: "link", type: "button", title: text, onclick }, text);

export const legend = (entries) =>
  div("legend", entries.map(([tone, text]) => html("span", {}, html("i", { class: tone }), text)));

export const row = (isChosen, ...cells) =>
  html("tr", isChosen ? { class: "chosen" } : {}, cells.map((cell) => html("td", {}, cell)));

export const table = (headers, rows) =>
  html(
    "table",
    {},
    html("thead", {}, html("tr", {}, headers.map((header) => html("th", {}, header)))),
    html("tbody", {}, rows),
  );
