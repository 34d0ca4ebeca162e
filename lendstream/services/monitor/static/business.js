// The overview, with the funnel, the approval rate and the workers' lag, and where people leave the form.

import { chart } from "./charts.js";
import { address, bar, card, column, div, empty, html, legend, link, note, numbers, table, tabs } from "./elements.js";
import { figures, findings } from "./summary.js";
import { clock, count, day, duration, moment, month, percent, plural } from "./wording.js";

const STAGES = ["Journey started", "Submitted", "Approved", "Drawn"];
const DAY_MS = 86_400_000;

export const overviewView = {
  title: "Overview",
  show(overview, choices) {
    const { funnels, sample_share, approvals, applicants } = overview.assessment;
    const chosen = funnels.find((one) => one.days === Number(choices.days)) ?? funnels.at(-1);
    const periods = funnels.map(({ days }) => link(days ? `${days} days` : "All", address("", { days }), days === chosen.days));
    return [
      html("div", { id: "findings" }, findings(overview)),
      html("dl", { id: "figures" }, figures(overview)),
      card("funnel", "From journey to draw", funnel(chosen, sample_share), { half: true, beside: tabs("Period", periods) }),
      card("approvals", "Final approval rate", approvalRate(approvals), { half: true }),
      overview.stream && card("lag", "Workers' lag", lag(overview.stream), { half: true }),
      card("latest", "Recently scored", recentlyScored(applicants), { half: Boolean(overview.stream) }),
    ];
  },
};

export const formView = {
  title: "Form",
  show({ assessment: { form } }) {
    const most = Math.max(1, ...form.steps.map((step) => step.left));
    const columns = [
      column("Action", (step) => step.action, "name"),
      numbers("Reached", (step) => count(step.reached)),
      numbers("Left here", (step) => count(step.left)),
      numbers("Of those who reached it", (step) => percent(step.left / step.reached, 1)),
      column("", (step) => div("track", bar("warn", step.left / most)), "bars"),
    ];
    const summary = `Of the latest ${plural(form.journeys, "journey")}, ${count(form.left)} were abandoned, or have been silent for ${duration(form.silence_ms)} without a submission. `;
    return card(
      "form",
      "Where people leave the form",
      form.journeys
        ? [
            note(summary, form.left_unseen > 0 && `${count(form.left_unseen)} of them left at an action that is not known, or too rare to list. `, "Actions are in the order in which people come to them."),
            table(columns, form.steps, (step) => step.action),
          ]
        : empty("No journey has ended yet."),
    );
  },
};

function recentlyScored(applicants) {
  if (!applicants.length) return empty("Nobody has been scored yet.");
  return table([column("Applicant", (id) => link(id, address("applicant", { id })), "name")], applicants, String);
}

function funnel({ with_journey, without_journey }, sampleShare) {
  const totals = with_journey.map((number, at) => number + without_journey[at]);
  const most = Math.max(...totals);
  if (!most) return empty("Nobody started a journey or applied in this period.");
  const share = (part, whole, noun) => (whole ? `${percent(part / whole)} of ${noun}` : "");
  const rates = [
    with_journey[0] ? `${percent(with_journey[1] / with_journey[0])} submitted` : "",
    with_journey[0] ? `${count(with_journey[1])} from journeys` : "",
    share(totals[2], totals[1], "submitted"),
    share(totals[3], totals[2], "approved"),
  ];
  return [
    STAGES.map((stage, at) =>
      div(
        "stage",
        html("span", {}, stage),
        div("track", bar("main", with_journey[at] / most), bar("light", without_journey[at] / most)),
        html("b", {}, count(totals[at]), html("small", {}, rates[at])),
      ),
    ),
    legend([["main", "Through a journey"], ["light", "Arrived as a finished application"]]),
    sampleShare < 1 && note(`Estimated from ${percent(sampleShare, 2)} of applicants.`),
  ];
}

function approvalRate({ regimes, points }) {
  if (points.length < 2) return empty("The chart starts after 100 decisions.");
  const [min, max] = [points[0].from_ms, points.at(-1).until_ms];
  const label = max - min > 200 * DAY_MS ? month : max - min > 5 * DAY_MS ? day : moment;
  const point = (x, { rate, decisions, from_ms }) => ({ x, y: rate, tip: `${percent(rate)} of ${count(decisions)} decisions from ${day(from_ms)}` });
  const levels = regimes.map((one) => ({ tone: "main", pointRadius: 0, borderWidth: 3, points: [point(one.from_ms, one), point(one.until_ms, one)] }));
  return [
    chart({
      title: "Approval rate over time",
      height: 190,
      across: { label, min, max },
      up: { label: (share) => percent(share) },
      series: [...levels, { tone: "light", points: points.map((one) => point((one.from_ms + one.until_ms) / 2, one)) }],
    }),
    legend([["light", "Groups of decisions"], ["main", "Level between changes"]]),
  ];
}

function lag({ lags, lag_points, unread }) {
  if (!lags.length) return empty("Unknown until Kafka answers.");
  const points = lag_points.map(({ time_ms, messages }) => ({ x: time_ms, y: messages, tip: plural(messages, "message") }));
  const partitions = [...Map.groupBy(lags, (one) => one.partition)].map(([number, topics]) => ({
    number,
    messages: topics.reduce((sum, one) => sum + one.messages, 0),
    seconds: Math.max(...topics.map((one) => one.seconds)),
  }));
  const columns = [
    column("Partition", (one) => count(one.number)),
    numbers("Messages", (one) => count(one.messages)),
    numbers("Oldest", (one) => duration(1000 * one.seconds)),
  ];
  return [
    chart({
      title: "Messages waiting",
      height: 120,
      across: { label: clock, min: points[0].x, max: points.at(-1).x },
      up: { label: count, min: 0, suggestedMax: 20 },
      series: [{ tone: "main", points, pointRadius: 0 }],
    }),
    note(`Messages waiting for a worker. The monitor itself has ${plural(unread, "message")} to read.`),
    html("details", {}, html("summary", {}, "By partition"), table(columns, partitions, (one) => one.number)),
  ];
}
