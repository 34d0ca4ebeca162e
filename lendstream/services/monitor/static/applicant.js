// The search, and one application: what was decided and why, its fields and revisions, and what happened when.

import { chart } from "./charts.js";
import { address, applicationLink, bar, card, column, div, empty, html, link, note, numbers, pill, small, table, tabs } from "./elements.js";
import { SCORES, count, day, delivery, moment, percent, plural, sentence, toneOf } from "./wording.js";

const byTime = (one, other) => one.time.localeCompare(other.time);
const applicationsOf = (rows) => [...new Set(Object.values(rows).flat().sort(byTime).map((one) => one.application_id))];
const heading = (text) => html("h3", {}, text);

export const searchView = {
  title: "Search",
  request: ({ text = "" }) => ["search", { text }],
  redirect: (_, found) => found.length === 1 && address("applicant", { id: found[0].applicant_id, application: found[0].application_id }),
  show(_, { text = "" }, found) {
    const columns = [
      column("Applicant", (one) => applicationLink(one, one.applicant_id), "name"),
      column("Application", (one) => one.application_id ?? "All of theirs"),
    ];
    const nothing = empty("The monitor holds no applicant or application with this id. It knows nothing of a warm-up, of erased people, or of an application that became a dead letter.");
    return card("search", `Search for ${text.trim()}`, found.length ? table(columns, found, Object.values) : nothing);
  },
};

export const applicantView = {
  title: "Applicant",
  request: ({ id = "" }) => ["applicant", { id }],
  // The address names the application, so that a newer one does not replace the one being read.
  redirect({ id, application }, rows) {
    const latest = applicationsOf(rows).at(-1);
    return !application && latest && address("applicant", { id, application: latest });
  },
  show({ assessment }, { id, application }, rows) {
    const applications = applicationsOf(rows);
    const chosen = application ?? applications.at(-1);
    const links = applications.map((one) => link(one, address("applicant", { id, application: one }), one === chosen));
    const top = html("div", { id: "applicant", class: "head" }, html("h2", {}, small("Applicant "), id), tabs("Applications", links));
    if (!applications.length) return [top, empty("The monitor holds nothing on this applicant.")];
    if (!applications.includes(chosen)) return [top, empty(`The monitor holds no application ${chosen} of this applicant.`)];
    const own = Object.fromEntries(Object.entries(rows).map(([name, all]) => [name, all.filter((one) => one.application_id === chosen)]));
    const revisions = revisionsOf(own);
    const half = { half: true };
    return [
      top,
      card("decision", revisions.length > 1 ? `Decision, revision ${revisions.at(-1).revision}` : "Decision", decision(own, revisions.at(-1), assessment), half),
      card("fields", "Fields", fields(revisions.at(-1), own.applications.at(-1)), half),
      revisions.length > 1 && card("revisions", "Revisions", revisionTable(revisions)),
      card("timeline", "Timeline", timeline(own), half),
      card("risk", "Drop-off risk after each action", risk(own.dropoff_scores, own.interventions), half),
    ];
  },
};

/** The scores in order, each with the `fields` of its version. Those are null unless exactly one version has its time. */
function revisionsOf({ credit_scores, applications }) {
  return credit_scores
    .toSorted((one, other) => one.revision - other.revision)
    .map((score) => {
      const versions = applications.filter((one) => one.time === score.time);
      const areAlike = new Set(versions.map((one) => JSON.stringify(one.fields))).size === 1;
      return { ...score, fields: areAlike ? versions[0].fields : null };
    });
}

function finalDecision({ outcome, decided_by, reason }, decision) {
  const isOverride = decision === (outcome === "approved" ? "decline" : "approve");
  const words = [isOverride ? "Overridden" : "Final decision", decided_by && ` by ${decided_by}`, reason && `: ${reason}`];
  return html("p", { class: "final" }, pill(toneOf(outcome), outcome), " ", words.filter(Boolean).join(""));
}

function decision({ applications, outcomes }, score, { bundle, default_means }) {
  const outcome = outcomes.findLast((one) => ["approved", "rejected"].includes(one.outcome));
  const final = outcome && finalDecision(outcome, score?.decision);
  if (!score && applications.length) return [final, empty("Submitted, and not scored yet. If the workers refuse it, it becomes a dead letter.")];
  if (!score) return [final, empty("Not scored: the monitor has seen no submission.")];
  const chance = (label, value) => div("", html("dt", {}, label), html("dd", {}, value));
  const strongest = Math.max(...score.reasons.map((reason) => reason.effect));
  const terms = Object.entries(score.terms ?? {}).map(([name, value]) => `${name} ${value}`);
  return [
    score.decision && html("p", { class: "verdict" }, pill(toneOf(score.decision), score.decision), " ", score.rule),
    final || note("No final decision has been sent."),
    terms.length > 0 && html("p", {}, `Terms: ${terms.join(", ")}`),
    html(
      "dl",
      { class: "chances" },
      Object.keys(SCORES).map((name) => typeof score[name] === "number" && chance(SCORES[name], percent(score[name], 1))),
      score.points !== null && chance("Points", count(score.points)),
    ),
    score.input_issues.length > 0 && heading(plural(score.input_issues.length, "input issue")),
    score.input_issues.map((issue) => div("issue", html("b", {}, issue.field), " ", issue.problem)),
    score.reasons.length > 0 && heading(`${plural(score.reasons.length, "reason")} against it, strongest first`),
    score.reasons.map(({ text, code, effect }) => div("reason", text, code && small(code), effect > 0 && div("track", bar("warn", effect / strongest)))),
    note(`Scored on ${day(score.time)} by bundle ${score.bundle}.`, score.bundle === bundle && default_means && ` Default means that the loan is ${default_means}.`),
    applications.some((one) => one.time > score.time) && note("It was sent again since. If its fields changed, a new revision is still to be scored."),
  ];
}

const shown = (value) => (value === undefined || value === null ? "not sent" : String(value));

function fields(score, lastVersion) {
  const sent = (score ?? lastVersion)?.fields;
  if (!score && !lastVersion) return empty("None, until it is submitted.");
  if (!sent) return empty("The monitor does not have this version's fields. `lendstream explain` shows them.");
  const problemOf = (name) => score?.input_issues.find((issue) => issue.field.toLowerCase() === name.toLowerCase())?.problem;
  const entry = (name) => div("", html("dt", {}, name), html("dd", {}, shown(sent[name]), problemOf(name) && html("small", { class: "bad" }, problemOf(name))));
  return [
    html("dl", { class: "fields" }, Object.keys(sent).sort().map(entry)),
    note("As they were sent. The monitor keeps only those that the bundle or the policy reads."),
  ];
}

function revisionTable(revisions) {
  const changes = (score) => {
    const before = revisions[revisions.indexOf(score) - 1];
    if (!before) return "First version";
    if (!before.fields || !score.fields) return "Not known";
    const names = Object.keys({ ...before.fields, ...score.fields }).filter((name) => shown(before.fields[name]) !== shown(score.fields[name]));
    return names.map((name) => `${name}: ${shown(before.fields[name])} → ${shown(score.fields[name])}`).join("; ") || "Only fields that are not kept here";
  };
  const columns = [
    column("Revision", (one) => [String(one.revision), small(moment(one.time))]),
    column("Changed", changes, "long"),
    column("Decision", (one) => [one.decision && pill(toneOf(one.decision), one.decision), small(one.rule)], "long"),
    numbers("Default risk", (one) => (one.p_default === null ? "–" : percent(one.p_default, 1))),
  ];
  return table(columns, revisions, (one) => one.id);
}

function risk(steps, interventions) {
  if (!steps.length) return empty("This application came with no journey.");
  const points = steps.map((step, at) => ({ x: at + 1, y: step.p_dropoff, tip: `${step.action}: ${percent(step.p_dropoff)}` }));
  const fired = points.filter((_, at) => interventions.some((one) => one.time === steps[at].time));
  return [
    chart({
      title: "Drop-off risk after each action",
      height: 190,
      across: { label: (step) => (Number.isInteger(step) ? step : ""), min: 1, max: Math.max(5, steps.length) },
      up: { label: (share) => percent(share), min: 0, suggestedMax: 0.2 },
      series: [{ tone: "warn", points: fired, showLine: false, pointRadius: 5 }, { tone: "main", points }],
    }),
    fired.length > 0 && note("A larger dot marks an action at which a rule fired."),
  ];
}

function timeline({ dropoff_scores: steps, journeys: [journey], credit_scores: scores, applications, interventions, outcomes }) {
  const entry = (time, tone, what, detail) => ({ time, tone, what, detail });
  const [first, last] = [steps[0], steps.at(-1)];
  const revisionAt = (time) => {
    const score = scores.length > 1 && scores.findLast((one) => one.time === time);
    return score && `revision ${score.revision}${score.decision ? `: ${score.decision}` : ""}`;
  };
  const entries = [
    first && entry(first.time, "main", "Journey started", first.action),
    steps.length > 1 && entry(last.time, "main", `Action ${last.step}`, `${last.action}, risk ${percent(last.p_dropoff)}`),
    journey && !applications.length && journey.time > (last?.time ?? "") && entry(journey.time, "main", "Last action", journey.action),
    ...applications.map((one, at) => entry(one.time, "main", at ? "Sent again" : "Submitted", revisionAt(one.time))),
    ...interventions.map((one) => entry(one.delivery_time ?? one.time, toneOf(one.delivery ?? one.status), delivery(one), `${one.rule}: ${one.reason}`)),
    ...outcomes.map((one) => entry(one.time, toneOf(one.outcome), sentence(one.outcome), one.period && `instalment ${one.period}`)),
  ];
  const item = ({ time, tone, what, detail }) =>
    html("li", {}, html("time", { title: time }, moment(time)), html("i", { class: tone }), html("span", {}, html("b", {}, what), " ", detail));
  return html("ol", { class: "timeline" }, entries.filter(Boolean).sort(byTime).map(item));
}
