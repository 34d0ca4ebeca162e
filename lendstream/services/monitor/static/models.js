// How the models are doing: their scores, input issues, drift and accuracy.

import { chart } from "./charts.js";
import { address, bar, card, column, div, empty, html, legend, link, note, numbers, pill, small, table } from "./elements.js";
import { findings } from "./summary.js";
import { SCORES, count, day, inTargetOrder, percent, sentence, targetName, toneOf } from "./wording.js";

export const modelsView = {
  title: "Models",
  show(overview, choices) {
    const { input_issues, histograms } = overview.assessment;
    return [
      html("div", { id: "findings" }, findings(overview)),
      input_issues.length > 0 && card("issues", "Input issues", inputIssues(input_issues)),
      card("scores", "Latest scores", scores(histograms)),
      card("drift", "Drift from training", drift(overview.assessment, choices), { half: true }),
      card("accuracy", "Accuracy on mature cohorts", accuracy(overview.assessment, choices), { half: true }),
    ];
  },
};

function scores(histograms) {
  if (!histograms.length) return empty("No scores yet.");
  const histogram = ({ name, top, counts, mean }) => {
    const [title, width] = [`${SCORES[name]} probability`, top / counts.length];
    const points = counts.map((y, at) => ({ x: (at + 0.5) * width, y, tip: `${count(y)} scores from ${percent(at * width, 1)}` }));
    const series = [{ tone: "main", points, type: "bar", borderWidth: 0, categoryPercentage: 1 }];
    return div(
      "grow",
      html("h3", {}, title, small(`mean ${percent(mean, 1)}`)),
      chart({ title, height: 112, across: { label: (share) => percent(share), min: 0, max: top }, up: {}, series }),
    );
  };
  return div("pair", histograms.map(histogram));
}

function inputIssues(fields) {
  const columns = [
    column("Field", (one) => one.field, "name"),
    numbers("Share", (one) => percent(one.share, 1)),
    numbers("Count", (one) => count(one.applications)),
    column("Commonest problem", (one) => one.commonest_problem, "long"),
    column("Latest applicant", (one) => link(one.applicant_id, address("applicant", { id: one.applicant_id }))),
  ];
  return [
    div("scroll", table(columns, fields, (one) => one.field)),
    note("Among the latest 5,000 scores, by each application's standing revision. An issue on a field that the model or a rule reads refers the application."),
  ];
}

function drift({ drift: subjects, psi_limit }, choices) {
  const measured = subjects.filter((one) => one.status !== "waiting");
  if (!measured.length) return empty("Drift is measured once there are 100 applications.");
  const keyOf = (one) => `${one.kind}:${one.name}`;
  const chosen = measured.find((one) => keyOf(one) === choices.drift) ?? measured[0];
  const columns = [
    column("Score or input", (one) => [link(one.name, address("models", { ...choices, drift: keyOf(one) })), " ", html("span", { class: "note" }, one.kind)], "name"),
    numbers("PSI", (one) => one.psi.toFixed(3)),
    numbers("Noise floor", (one) => one.noise_floor.toFixed(3)),
    numbers("Status", (one) => pill(toneOf(one.status), one.status)),
  ];
  const most = Math.max(...chosen.live_shares, ...chosen.trained_shares);
  const bins = chosen.bins.map((name, at) => {
    const [live, trained] = [chosen.live_shares[at], chosen.trained_shares[at]];
    const tip = `${name}: ${percent(live, 1)} now, ${percent(trained, 1)} in training`;
    const bars = div("bars", bar("main", live / most), bar("faint", trained / most));
    return live + trained > 0 && html("div", { class: "bin", title: tip }, html("span", {}, name), bars);
  });
  const since = chosen.changed_ms === null ? "" : `, since a change around ${day(chosen.changed_ms)}`;
  return [
    div("scroll", table(columns, measured, keyOf, (one) => one === chosen)),
    div(
      "pair detail",
      div("grow", bins),
      div(
        "grow",
        html("h3", {}, chosen.name),
        chosen.description && html("p", {}, `${sentence(chosen.description)}.`),
        note(`The latest ${count(chosen.rows)} values${since}. Drifted means a PSI over ${psi_limit} above its noise floor.`),
        legend([["main", "Now"], ["faint", "In training"]]),
      ),
    ),
  ];
}

function accuracy({ accuracy: judged }, choices) {
  if (!judged.length) return empty("Scores are judged once their cohort is old enough for its outcomes to be known.");
  const keyOf = (one) => `${one.target}:${one.bundle}`;
  const ordered = inTargetOrder(judged);
  const chosen = ordered.find((one) => keyOf(one) === choices.accuracy) ?? ordered[0];
  const isMixed = judged.some((one) => one.bundle !== chosen.bundle);
  const columns = [
    column("Target", (one) => [link(targetName(one), address("models", { ...choices, accuracy: keyOf(one) })), isMixed && small(one.bundle.slice(0, 6))], "name"),
    numbers("AUC", (one) => `${one.auc.toFixed(2)} ± ${one.auc_margin.toFixed(2)}`),
    numbers("Predicted", (one) => percent(one.predicted_rate, 1)),
    numbers("Observed", (one) => percent(one.observed_rate, 1)),
    numbers("Scores", (one) => count(one.rows)),
  ];
  const top = Math.max(...chosen.calibration.flat());
  const axis = { label: (share) => percent(share, top < 0.1 ? 1 : 0), min: 0 };
  const series = [
    { tone: "main", points: chosen.calibration.map(([x, y]) => ({ x, y, tip: `Predicted ${percent(x, 1)}, observed ${percent(y, 1)}` })) },
    { tone: "faint", points: [{ x: 0, y: 0 }, { x: top, y: top }], pointRadius: 0, borderDash: [4, 4] },
  ];
  return [
    div("scroll", table(columns, ordered, keyOf, (one) => one === chosen)),
    div(
      "pair detail",
      div("grow", chart({ title: "Calibration", height: 180, across: axis, up: axis, series })),
      div(
        "grow",
        html("h3", {}, targetName(chosen)),
        html("p", {}, `Observed rate (up) against predicted (across): ${(100 * chosen.calibration_error).toFixed(1)} points apart on average.`),
        note(`Scores as issued by bundle ${chosen.bundle}, from ${day(chosen.from_ms)} to ${day(chosen.until_ms)}.`),
      ),
    ),
  ];
}
