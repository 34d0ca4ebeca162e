// Draws each canvas from its own data-chart attribute, which charts.py wrote.

const COLOURS = ["#1f5fbf", "#d9730d", "#12876f", "#b83280", "#6b4fbb", "#8a6d1d", "#2aa0c8", "#596474"];
// Lines differ in more than colour, for black-and-white print.
const DASHES = [[], [7, 3], [2, 3], [9, 3, 2, 3]];
const MOST_MARKERS = 30;

Chart.defaults.font.size = 12;
Chart.defaults.font.family = "system-ui, sans-serif";
Chart.defaults.color = "#596474";
Object.assign(Chart.defaults, { animation: false, maintainAspectRatio: false, devicePixelRatio: 2, locale: "en" });

function axis({ label, percent, names = [], includes = [] }) {
  const scale = { type: "linear", title: { display: Boolean(label), text: label }, ticks: { maxRotation: 0 } };
  if (percent) scale.ticks.format = { style: "percent", maximumFractionDigits: 2, minimumFractionDigits: 0 };
  if (includes.length) Object.assign(scale, { suggestedMin: Math.min(...includes), suggestedMax: Math.max(...includes) });
  if (names.length) Object.assign(scale.ticks, { stepSize: 1, autoSkipPadding: 12, callback: (at) => names[at] });
  return scale;
}

function lines({ series, x, y, diagonal }) {
  const datasets = series.map(({ name, points }, at) => ({
    label: name,
    data: points,
    borderColor: COLOURS[at % COLOURS.length],
    backgroundColor: COLOURS[at % COLOURS.length],
    borderDash: DASHES[at % DASHES.length],
    borderWidth: 2,
    pointRadius: points.length <= MOST_MARKERS ? 2.5 : 0,
  }));
  if (diagonal) {
    const highest = Math.max(0, ...series.flatMap(({ points }) => points.flatMap((point) => [point.x, point.y])));
    const data = [0, highest].map((end) => ({ x: end, y: end }));
    datasets.push({ data, borderColor: "#9aa4b2", borderDash: [4, 4], borderWidth: 1, pointRadius: 0 });
  }
  const labels = { usePointStyle: true, pointStyle: "line", pointStyleWidth: 28 };
  labels.filter = (item) => item.datasetIndex < series.length;
  const legend = { display: series.length > 1, position: "bottom", labels };
  return { type: "line", data: { datasets }, options: { scales: { x: axis(x), y: axis(y) }, plugins: { legend } } };
}

function bars({ names, values, texts, x }) {
  const backgroundColor = values.map((value) => COLOURS[value < 0 ? 1 : 0]);
  const rows = (labels, position) => ({ type: "category", labels, position, offset: true, grid: { display: false } });
  const scales = { x: axis(x), y: rows(names, "left"), texts: { ...rows(texts, "right"), axis: "y" } };
  for (const scale of [scales.y, scales.texts]) scale.ticks = { autoSkip: false };
  // Chart.js would give each of the two a quarter of the width at most, and cut the names short.
  scales.y.afterFit = (scale) => {
    scale.ctx.font = `${Chart.defaults.font.size}px ${Chart.defaults.font.family}`;
    scale.width = 14 + Math.max(...names.flat().map((line) => scale.ctx.measureText(line).width));
  };
  return {
    type: "bar",
    data: { labels: names, datasets: [{ data: values, backgroundColor, maxBarThickness: 16 }] },
    options: { indexAxis: "y", scales, plugins: { legend: { display: false } } },
  };
}

for (const canvas of document.querySelectorAll("canvas[data-chart]")) {
  const chart = JSON.parse(canvas.dataset.chart);
  new Chart(canvas, chart.kind === "line" ? lines(chart) : bars(chart));
}

addEventListener("beforeprint", () => document.querySelectorAll("details").forEach((each) => (each.open = true)));
