// Charts, drawn by Chart.js.

import { Component, html } from "./elements.js";

const colourOf = (tone) => getComputedStyle(document.documentElement).getPropertyValue(`--${tone}`);

/**
 * Each series has a `tone`, `points` of {x, y, tip}, and any of Chart.js's own options. Each axis has a `label`
 * function, and may have a `min` and a `max`.
 */
export const chart = (options) => html(Canvas, options);

class Canvas extends Component {
  canvas = { current: null };

  componentDidMount() {
    const tooltip = { displayColors: false, filter: ({ raw }) => raw.tip, callbacks: { title: () => "", label: ({ raw }) => raw.tip } };
    this.chart = new Chart(this.canvas.current, {
      type: "line",
      options: {
        animation: false,
        maintainAspectRatio: false,
        interaction: { mode: "nearest", intersect: false },
        plugins: { legend: { display: false }, tooltip },
      },
    });
    this.componentDidUpdate();
  }

  componentDidUpdate() {
    const { series, across, up } = this.props;
    const drawn = JSON.stringify([series, across, up]);
    if (drawn === this.drawn) return;
    this.drawn = drawn;
    const axis = ({ label, ...range }, hasGrid) => ({
      type: "linear",
      offset: false,
      display: Boolean(label),
      grid: { display: hasGrid, color: colourOf("rule") },
      border: { display: !hasGrid },
      ticks: { callback: label, color: colourOf("soft"), font: { size: 11 }, maxTicksLimit: 6, maxRotation: 0, includeBounds: false },
      ...range,
    });
    this.chart.options.scales = { x: axis(across, false), y: axis(up, true) };
    this.chart.data.datasets = series.map(({ tone, points, ...options }) => ({
      data: points,
      borderColor: colourOf(tone),
      backgroundColor: colourOf(tone),
      borderWidth: 2,
      pointRadius: 2,
      ...options,
    }));
    this.chart.update();
  }

  componentWillUnmount() {
    this.chart.destroy();
  }

  render({ title, height }) {
    return html("div", { class: "chart", style: { height: `${height}px` } }, html("canvas", { ref: this.canvas, role: "img", "aria-label": title }));
  }
}
