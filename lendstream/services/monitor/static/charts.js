// SVG charts, drawn at their size in pixels so that their text stays sharp.

import { svg } from "./elements.js";

const MARGIN = { left: 46, right: 14, top: 10, bottom: 24 };

/** A few round values that cover low to high. */
export function ticks(low, high, most = 5) {
  const rough = (high - low || 1) / most;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 2.5, 5, 10].find((factor) => unit * factor >= rough - 1e-12);
  const first = Math.floor(low / step + 1e-9);
  const last = Math.max(first + 1, Math.ceil(high / step - 1e-9));
  return Array.from({ length: last - first + 1 }, (_, at) => (first + at) * step);
}

export const evenly = (low, high, parts) => Array.from({ length: parts + 1 }, (_, at) => low + ((high - low) * at) / parts);

/** Each axis has `ticks`, whose ends are its range, and a `label` function. `draw(x, y)` gives the marks. */
export function chart({ title, width, height, across, up }, draw) {
  const scale = ({ ticks }, from, to) => (value) =>
    from + ((value - ticks[0]) / (ticks.at(-1) - ticks[0] || 1)) * (to - from);
  const [left, right] = [up.label ? MARGIN.left : 2, width - MARGIN.right];
  const [x, y] = [scale(across, left, right), scale(up, height - MARGIN.bottom, MARGIN.top)];
  const anchor = (at) => (at === 0 ? "start" : at === across.ticks.length - 1 ? "end" : "middle");
  return svg(
    "svg",
    { width, height, role: "img", "aria-label": title },
    up.label &&
      up.ticks.map((value) => [
        line("grid", left, y(value), right, y(value)),
        text(left - 8, y(value), up.label(value), "end"),
      ]),
    across.ticks.map((value, at) => text(x(value), height - 9, across.label(value), anchor(at))),
    draw(x, y),
  );
}

export const line = (classes, x1, y1, x2, y2) => svg("line", { class: classes, x1, y1, x2, y2 });

export const text = (x, y, words, anchor, classes = "") =>
  svg("text", { class: classes, x, y, "text-anchor": anchor }, words);

export const curve = (classes, points) => svg("polyline", { class: classes, points: points.join(" ") });

export const area = (classes, points, floor) =>
  svg("polygon", { class: classes, points: [[points[0][0], floor], ...points, [points.at(-1)[0], floor]].join(" ") });

export const dot = (classes, cx, cy, tip, r = 3.5) => svg("circle", { class: classes, cx, cy, r }, svg("title", {}, tip));

export const column = (classes, left, right, top, floor, tip) =>
  svg(
    "rect",
    { class: classes, x: left, y: top, width: Math.max(1, right - left), height: floor - top, rx: 1.5 },
    svg("title", {}, tip),
  );
