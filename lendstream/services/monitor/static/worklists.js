// The lists that staff work from: referrals, journeys at risk, and the latest interventions.

import { address, applicationLink, card, column, empty, html, link, note, numbers, pill, small, table, tabs } from "./elements.js";
import { count, delivery, duration, moment, percent, toneOf } from "./wording.js";

const PERIODS = [[1, "1 hour"], [24, "24 hours"], [168, "7 days"]];
const SAMPLED = "The store is full, so people who were last active long ago may be missing.";

const keyOf = (one) => [one.applicant_id, one.application_id];
const APPLICATION = column("Application", (one) => [applicationLink(one), small(one.applicant_id)], "name");

function pages(view, choices, { total, page_rows }) {
  const [page, last] = [Number(choices.page ?? 1), Math.ceil(total / page_rows)];
  const to = (number, text) => link(text, address(view, { ...choices, page: number }));
  return (
    (last > 1 || page > 1) &&
    tabs("Pages", [page > 1 && to(page - 1, "Previous"), small(`Page ${count(page)} of ${count(last)}`), page < last && to(page + 1, "Next")])
  );
}

export const referralsView = {
  title: "Referrals",
  request: ({ page = 1 }) => ["referrals", { page }],
  show({ now_ms, assessment }, choices, found) {
    const columns = [
      APPLICATION,
      column("Cause", (one) => one.rule, "long"),
      numbers("Default risk", (one) => (one.p_default === null ? "–" : percent(one.p_default, 1))),
      numbers("Submitted", (one) => moment(one.since_ms)),
      numbers("Waiting", (one) => duration(Math.max(0, now_ms - one.since_ms))),
    ];
    return card("referrals", `Referrals that await an outcome: ${count(found.total)}`, [
      note("Oldest first. One leaves the list when you send its outcome, or when a new revision is decided. ", assessment.sample_share < 1 && SAMPLED),
      found.total ? table(columns, found.rows, keyOf) : empty("No referral is waiting."),
      pages("referrals", choices, found),
    ]);
  },
};

export const journeysView = {
  title: "Journeys at risk",
  request: ({ hours = 24, page = 1 }) => ["journeys", { hours, page }],
  show({ now_ms }, choices, found) {
    const columns = [
      APPLICATION,
      column("Stuck at", (one) => [html("b", {}, one.action), small(one.is_last ? `${one.is_scored ? "" : "after "}action ${one.step}` : "or later: the monitor has no later activity")], "long"),
      numbers("Drop-off risk", (one) => percent(one.p_dropoff)),
      numbers("Silent for", (one) => `${one.is_last ? "" : "up to "}${duration(Math.max(0, now_ms - one.last_ms))}`),
      column("Last intervention", (one) => (one.status ? delivery(one) : "None")),
    ];
    const periods = PERIODS.map(([hours, text]) => link(text, address("journeys", { hours }), hours === Number(choices.hours ?? 24)));
    const body = [
      note(
        `Not yet submitted, with a risk of ${percent(found.risk)} or more, or silent for ${duration(found.silence_ms)}. Riskiest first. `,
        "The list takes no account of consent or the holdout. The risk is the last that was scored, at action 30 at the latest.",
      ),
      found.total ? table(columns, found.rows, keyOf) : empty("No journey that was active in this period is at risk."),
      pages("journeys", choices, found),
    ];
    return card("journeys", `Journeys at risk: ${count(found.total)}`, body, { beside: tabs("Last active within", periods) });
  },
};

export const interventionsView = {
  title: "Interventions",
  show({ assessment: { interventions } }) {
    const columns = [
      APPLICATION,
      column("Rule", (one) => [html("b", {}, one.rule), small(one.reason)], "long"),
      column("Result", (one) => [pill(toneOf(one.delivery ?? one.status), one.delivery ?? one.status), small(delivery(one))]),
      numbers("Time", (one) => moment(one.time)),
    ];
    const body = interventions.length ? table(columns, interventions, (one) => one.id) : empty("No rule has fired yet.");
    return card("interventions", "Latest interventions", body);
  },
};
