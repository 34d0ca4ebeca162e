// The top of the page: what needs attention, and the headline figures.

import { div, html } from "./elements.js";
import { count, day, duration, inTargetOrder, percent, plural, targetName } from "./wording.js";

const NAMES_LISTED = 4;
// Sound traffic has a few odd values too.
const NOTABLE_ISSUES = { share: 0.05, applications: 5 };

const listed = (names) =>
  names.slice(0, NAMES_LISTED).join(", ") + (names.length > NAMES_LISTED ? ` and ${count(names.length - NAMES_LISTED)} more` : "");

const driftedOf = (assessment) => assessment.drift.filter((one) => one.status === "drifted");

export function findings({ assessment, stream }) {
  const finding = (tone, lead, rest) => div(`finding ${tone}`, html("strong", {}, lead), " ", rest);
  const { regimes, drifted, unexpected, expected_rate } = assessment.approvals;
  const [before, since] = regimes.slice(-2);
  const names = driftedOf(assessment).map((one) => one.name);
  const faulty = assessment.input_issues
    .filter((one) => one.share >= NOTABLE_ISSUES.share && one.applications >= NOTABLE_ISSUES.applications)
    .map((one) => `${one.field} (${percent(one.share)})`);
  return [
    stream?.trouble && finding("bad", "Kafka is not answering.", stream.trouble),
    !assessment.has_reference &&
      finding(
        "warn",
        `Bundle ${assessment.bundle} is scoring, and the monitor does not have it.`,
        "Restart the monitor with it to measure the drift of its scores and features.",
      ),
    faulty.length > 0 && finding("bad", "Many applications have input issues:", `${listed(faulty)}.`),
    names.length > 0 && finding("bad", "Drifted from training:", `${listed(names)}.`),
    drifted &&
      finding(
        "warn",
        `The approval rate ${since.rate < before.rate ? "fell" : "rose"} from ${percent(before.rate)} to ` +
          `${percent(since.rate)} around ${day(since.from_ms)}.`,
        expected_rate !== null &&
          `The model expects ${percent(expected_rate)}${unexpected ? ". If the policy changed, retrain." : ", which is close."}`,
      ),
  ];
}

export function figures({ assessment, stream }) {
  const figure = (label, value, detail) =>
    div("figure", html("dt", {}, label), html("dd", {}, value ?? "–", html("small", {}, detail)));
  const { with_journey, without_journey } = assessment.funnels.at(-1);
  const [, submitted, , drawn] = with_journey.map((number, at) => number + without_journey[at]);
  const regime = assessment.approvals.regimes.at(-1);
  const { counts, settled, overrides, override_rate } = assessment.decisions;
  const decided = counts.approve + counts.refer + counts.decline;
  const [judged] = inTargetOrder(assessment.accuracy);
  const measured = assessment.drift.filter((one) => one.status !== "waiting").length;
  const { latency, kept_days } = assessment;
  const period = kept_days ? `, in the last ${kept_days} days` : "";
  const lag = stream?.lags.length ? stream.lag_points.at(-1) : null;
  return [
    figure("Applications", count(submitted), `${plural(drawn, "loan")} drawn${period}`),
    decided > 0 && [
      figure(
        "Approved by the policy",
        percent(counts.approve / decided),
        `${percent(counts.refer / decided)} referred, ${percent(counts.decline / decided)} declined, of ${count(decided)}`,
      ),
      figure("Overrides", settled ? percent(override_rate) : null, `${count(overrides)} of ${plural(settled, "final decision")}`),
    ],
    figure(
      "Final approval rate",
      regime && percent(regime.rate),
      regime ? `of ${plural(regime.decisions, "outcome")} since ${day(regime.from_ms)}` : "no outcomes yet",
    ),
    figure("Live AUC", judged?.auc.toFixed(2), judged ? targetName(judged).toLowerCase() : "no cohort is mature yet"),
    figure(
      "Drifted",
      measured ? count(driftedOf(assessment).length) : null,
      measured ? `of ${count(measured)} scores and inputs` : "too few applications yet",
    ),
    stream && [
      figure(
        "Workers' lag",
        lag && duration(1000 * lag.seconds),
        lag ? `${plural(lag.messages, "message")} waiting` : "unknown",
      ),
      figure(
        "Application to score",
        latency && duration(latency.median_ms),
        latency ? `median; p99 ${duration(latency.p99_ms)}` : "no scores yet",
      ),
    ],
  ];
}
