// How the models are doing: their scores, input issues, drift and accuracy.

import { chart, column, curve, dot, evenly, line, ticks } from "./charts.js";
import { bar, div, empty, html, legend, link, note, pill, row, table } from "./elements.js";
import { SCORES, TARGETS, count, day, percent, sentence, toneOf } from "./wording.js";

const GAP = 24;
const halfOf = (width) => (width > 480 ? (width - GAP) / 2 : width);

export function scores(histograms, width) {
  if (!histograms.length) return empty("No scores yet.");
  const perRow = Math.min(histograms.length, width > 900 ? 4 : width > 480 ? 2 : 1);
  const each = Math.floor((width - GAP * (perRow - 1)) / perRow);
  return div(
    "pair",
    histograms.map(({ name, top, counts, mean }) => {
      const across = { ticks: evenly(0, top, 5), label: (share) => percent(share) };
      const edges = evenly(0, top, counts.length);
      const title = `${SCORES[name]} probability`;
      return div(
        "",
        html("h3", {}, title, html("small", {}, `mean ${percent(mean, 1)}`)),
        chart({ title, width: each, height: 112, across, up: { ticks: [0, Math.max(...counts)] } }, (x, y) => [
          counts.map((number, at) => {
            const tip = `${count(number)} scores from ${percent(edges[at], 1)}`;
            return column("main", x(edges[at]) + 0.75, x(edges[at + 1]) - 0.75, y(number), y(0), tip);
          }),
          line("grid", x(0), y(0), x(top), y(0)),
        ]),
      );
    }),
  );
}

export function inputIssues(fields, showApplicant) {
  const rows = fields.map((one) =>
    row(
      false,
      one.field,
      percent(one.share, 1),
      count(one.applications),
      one.commonest_problem,
      link(one.applicant_id, () => showApplicant(one.applicant_id)),
    ),
  );
  return [
    div("scroll issues", table(["Field", "Share", "Count", "Commonest problem", "Latest applicant"], rows)),
    note("Among the latest 5,000 scores, by each application's standing revision. An issue on a field that the model or a rule reads refers the application."),
  ];
}

export function drift(subjects, limit, chosenKey, choose) {
  const measured = subjects.filter((one) => one.status !== "waiting");
  if (!measured.length) return empty("Drift is measured once there are 100 applications.");
  const keyOf = (one) => `${one.kind}:${one.name}`;
  const chosen = measured.find((one) => keyOf(one) === chosenKey) ?? measured[0];
  const rows = measured.map((one) =>
    row(
      one === chosen,
      [link(one.name, () => choose(keyOf(one))), html("small", {}, one.kind)],
      one.psi.toFixed(3),
      one.noise_floor.toFixed(3),
      pill(toneOf(one.status), one.status),
    ),
  );
  const most = Math.max(...chosen.live_shares, ...chosen.trained_shares);
  const bins = chosen.bins.map((name, at) => {
    const [live, trained] = [chosen.live_shares[at], chosen.trained_shares[at]];
    const tip = `${name}: ${percent(live, 1)} now, ${percent(trained, 1)} in training`;
    const bars = div("bars", bar("main", live / most), bar("faint", trained / most));
    return live + trained > 0 && html("div", { class: "bin", title: tip }, html("span", {}, name), bars);
  });
  const since = chosen.changed_ms === null ? "" : `, since a change around ${day(chosen.changed_ms)}`;
  return [
    div("scroll list", table(["Score or input", "PSI", "Noise floor", ""], rows)),
    div(
      "pair detail",
      div("grow", bins),
      div(
        "grow",
        html("h3", {}, chosen.name),
        chosen.description && html("p", {}, `${sentence(chosen.description)}.`),
        note(`The latest ${count(chosen.rows)} values${since}. Drifted means a PSI over ${limit} above its noise floor.`),
        legend([["main", "Now"], ["faint", "In training"]]),
      ),
    ),
  ];
}

export function accuracy(judged, chosenKey, choose, width) {
  if (!judged.length) return empty("Scores are judged once their cohort is old enough for its outcomes to be known.");
  const keyOf = (one) => `${one.target}:${one.bundle}`;
  const ordered = Object.keys(TARGETS).flatMap((target) => judged.filter((one) => one.target === target));
  const chosen = ordered.find((one) => keyOf(one) === chosenKey) ?? ordered[0];
  const isMixed = judged.some((one) => one.bundle !== chosen.bundle);
  const rows = ordered.map((one) =>
    row(
      one === chosen,
      [link(TARGETS[one.target], () => choose(keyOf(one))), isMixed && html("small", {}, one.bundle.slice(0, 6))],
      [one.auc.toFixed(2), html("small", {}, `± ${one.auc_margin.toFixed(2)}`)],
      percent(one.predicted_rate, 1),
      percent(one.observed_rate, 1),
      count(one.rows),
    ),
  );
  const range = ticks(0, Math.max(...chosen.calibration.flat()));
  const axis = { ticks: range, label: (share) => percent(share, range[1] < 0.05 ? 1 : 0) };
  const calibration = chart({ title: "Calibration", width: halfOf(width), height: 180, across: axis, up: axis }, (x, y) => {
    const places = chosen.calibration.map(([predicted, observed]) => [x(predicted), y(observed)]);
    const tips = chosen.calibration.map(([score, rate]) => `Predicted ${percent(score, 1)}, observed ${percent(rate, 1)}`);
    return [
      line("guide faint", x(0), y(0), x(range.at(-1)), y(range.at(-1))),
      curve("main", places),
      places.map((place, at) => dot("main", ...place, tips[at])),
    ];
  });
  return [
    div("scroll list", table(["Target", "AUC", "Predicted", "Observed", "Scores"], rows)),
    div(
      "pair detail",
      calibration,
      div(
        "grow",
        html("h3", {}, TARGETS[chosen.target]),
        html("p", {}, `Observed rate (up) against predicted (across): ${(100 * chosen.calibration_error).toFixed(1)} points apart on average.`),
        note(`Scores as issued by bundle ${chosen.bundle}, from ${day(chosen.from_ms)} to ${day(chosen.until_ms)}.`),
      ),
    ),
  ];
}
