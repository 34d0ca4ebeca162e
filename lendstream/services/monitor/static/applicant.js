// One applicant: the drop-off risk after each action, the credit score with its reasons, and what happened when.

import { area, chart, curve, dot, evenly, line, text, ticks } from "./charts.js";
import { bar, div, empty, html, note, pill } from "./elements.js";
import { SCORES, day, moment, percent, plural, sentence, toneOf } from "./wording.js";

const byTime = (one, other) => one.time.localeCompare(other.time);

export function applicant(id, rows, chosenApplication, choose, width) {
  const applications = [...new Set(Object.values(rows).flat().sort(byTime).map((one) => one.application_id))];
  const name = html("h3", { class: "name" }, id);
  if (!applications.length) return [name, empty("The monitor holds nothing on this applicant.")];
  const chosen = applications.includes(chosenApplication) ? chosenApplication : applications.at(-1);
  const of = (table) => rows[table].filter((one) => one.application_id === chosen);
  const tabs = applications.map((one) => html("button", { "aria-pressed": one === chosen, onclick: () => choose(one) }, one));
  const steps = of("dropoff_scores");
  const isRoomy = width > 640;
  return [
    div("line", name, div("tabs", tabs)),
    div(
      "pair",
      div("grow", risk(steps, of("interventions"), isRoomy ? (width - 24) / 2 : width), timeline(steps, of)),
      div("grow", creditScore(of("credit_scores"), of("applications"), of("outcomes"))),
    ),
  ];
}

function risk(steps, interventions, width) {
  const title = "Drop-off risk after each action";
  if (!steps.length) return [html("h4", {}, title), empty("This application came with no journey.")];
  const last = Math.max(5, 5 * Math.ceil(steps.length / 5));
  const across = { ticks: evenly(0, last, last / 5), label: (step) => (step ? String(step) : "") };
  const highest = steps.reduce((one, other) => (other.p_dropoff > one.p_dropoff ? other : one));
  const range = ticks(0, Math.min(1, Math.max(0.2, highest.p_dropoff * 1.15)), 4);
  const up = { ticks: range, label: (share) => percent(share) };
  return [
    html("h4", {}, title),
    chart({ title, width, height: 150, across, up }, (x, y) => {
      const places = steps.map((step, at) => [x(at + 1), y(step.p_dropoff)]);
      const fired = steps.flatMap((step, at) => (interventions.some((one) => one.time === step.time) ? [x(at + 1)] : []));
      const [peakX, peakY] = places[steps.indexOf(highest)];
      return [
        area("main", places, y(0)),
        fired.map((left) => line("guide warn", left, y(0), left, y(range.at(-1)))),
        curve("main", places),
        steps.map((step, at) => dot("main", ...places[at], `${step.step}. ${step.action}: ${percent(step.p_dropoff)}`, 2.5)),
        highest.action &&
          text(peakX, Math.max(6, peakY - 11), highest.action.slice(0, 32), peakX > width / 2 ? "end" : "start", "strong"),
      ];
    }),
  ];
}

function timeline(steps, of) {
  const entry = (time, tone, what, detail) => ({ time, tone, what, detail });
  const [first, last] = [steps[0], steps.at(-1)];
  const scores = of("credit_scores");
  const revisionAt = (time) => {
    const score = scores.length > 1 && scores.findLast((one) => one.time === time);
    return score && `revision ${score.revision}${score.decision ? `: ${score.decision}` : ""}`;
  };
  const entries = [
    ...(first ? [entry(first.time, "main", "Journey started", first.action)] : []),
    ...(steps.length > 1 ? [entry(last.time, "main", `Action ${last.step}`, `${last.action}, risk ${percent(last.p_dropoff)}`)] : []),
    ...of("applications").map((one, at) => entry(one.time, "main", at ? "Sent again" : "Submitted", revisionAt(one.time))),
    ...of("interventions").map((one) => entry(one.time, "warn", `${one.rule}: ${one.status}`, one.reason)),
    ...of("outcomes").map((one) =>
      entry(one.time, toneOf(one.outcome), sentence(one.outcome), one.period && `instalment ${one.period}`),
    ),
  ].sort(byTime);
  const item = ({ time, tone, what, detail }) =>
    html(
      "li",
      {},
      html("time", { title: time }, moment(time)),
      html("i", { class: tone }),
      html("span", {}, html("b", {}, what), " ", detail),
    );
  return html("ol", { class: "timeline" }, entries.map(item));
}

function finalDecision({ outcome, decided_by, reason }, decision) {
  const isOverride = decision === (outcome === "approved" ? "decline" : "approve");
  const words = [isOverride ? "Overridden" : "Final decision", decided_by && ` by ${decided_by}`, reason && `: ${reason}`];
  return html("p", { class: "final" }, pill(toneOf(outcome), outcome), " ", words.filter(Boolean).join(""));
}

function creditScore(scores, submissions, outcomes) {
  const score = scores.reduce((best, one) => (one.revision > best.revision ? one : best), scores[0]);
  const title = html("h4", {}, score?.revision > 1 ? `Credit score, revision ${score.revision}` : "Credit score");
  if (!score && submissions.length) return [title, empty("Submitted, and not scored yet. If the workers refuse it, it becomes a dead letter.")];
  if (!score) return [title, empty("Not scored: no application has been submitted.")];
  const resent = submissions.some((one) => one.time > score.time);
  const final = outcomes.findLast((one) => ["approved", "rejected"].includes(one.outcome));
  const chances = Object.keys(SCORES).filter((name) => typeof score[name] === "number");
  const strongest = Math.max(...score.reasons.map((reason) => reason.effect));
  return [
    title,
    html("dl", { class: "chances" }, chances.map((name) => div("", html("dt", {}, SCORES[name]), html("dd", {}, percent(score[name], 1))))),
    score.decision && html("p", {}, pill(toneOf(score.decision), score.decision), " ", score.rule),
    final && finalDecision(final, score.decision),
    score.input_issues.length > 0 && html("h4", {}, plural(score.input_issues.length, "input issue")),
    score.input_issues.map((issue) => div("issue", html("b", {}, issue.field), " ", issue.problem)),
    score.reasons.length > 0 && html("h4", {}, `${plural(score.reasons.length, "reason")} for a higher risk of default`),
    score.reasons.map((reason) =>
      div(
        "reason",
        reason.text,
        div("track", bar("warn", reason.effect / strongest)),
      ),
    ),
    note(`Scored on ${day(score.time)} by bundle ${score.bundle}.`),
    resent && note("It was sent again since. If its fields changed, a new revision is still to be scored."),
  ];
}
