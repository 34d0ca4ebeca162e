// The funnel, the approval rate, the interventions and the workers' lag.

import { area, chart, curve, dot, evenly, line, text, ticks } from "./charts.js";
import { bar, div, empty, html, legend, link, note, pill, row, table } from "./elements.js";
import { clock, count, day, duration, moment, month, percent, plural, toneOf } from "./wording.js";

const STAGES = ["Journey started", "Submitted", "Approved", "Drawn"];
const DAY_MS = 86_400_000;

export const funnelTabs = (funnels, chosenDays, choose) =>
  funnels.map(({ days }) =>
    html("button", { "aria-pressed": days === chosenDays, onclick: () => choose(days) }, days ? `${days} days` : "All"),
  );

export function funnel({ with_journey, without_journey }, sampleShare) {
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

export function approvals({ regimes, points }, width) {
  if (points.length < 2) return empty("The chart starts after 100 decisions.");
  const [from, until] = [points[0].from_ms, points.at(-1).until_ms];
  const rates = points.map((point) => point.rate);
  const label = until - from > 200 * DAY_MS ? month : until - from > 5 * DAY_MS ? day : moment;
  const across = { ticks: evenly(from, until, width > 480 ? 4 : 2), label };
  const range = ticks(Math.max(0, Math.min(...rates) - 0.03), Math.min(1, Math.max(...rates) + 0.03));
  const up = { ticks: range, label: (share) => percent(share, range[1] - range[0] < 0.03 ? 1 : 0) };
  return [
    chart({ title: "Approval rate over time", width, height: 190, across, up }, (x, y) => {
      const places = points.map((point) => [x((point.from_ms + point.until_ms) / 2), y(point.rate)]);
      const tip = (point) => `${percent(point.rate)} of ${count(point.decisions)} decisions from ${day(point.from_ms)}`;
      return [
        curve("light", places),
        places.map((place, at) => dot("light", ...place, tip(points[at]), 3)),
        regimes.map((regime, at) => {
          const [left, right, level] = [x(regime.from_ms), x(regime.until_ms), y(regime.rate)];
          return [
            at > 0 && line("guide warn", left, y(range[0]), left, y(range.at(-1))),
            line("main level", left, level, right, level),
            right - left > 40 && text(right - 6, level - 12, percent(regime.rate), "end", "strong"),
          ];
        }),
      ];
    }),
    legend([["light", "Groups of decisions"], ["main", "Level"], ...(regimes.length > 1 ? [["warn", "Change detected"]] : [])]),
  ];
}

export function interventions(latest, showApplicant) {
  if (!latest.length) return empty("No rule has fired yet.");
  return latest.map((one) =>
    div(
      "intervention",
      div("line", link(one.applicant_id, () => showApplicant(one.applicant_id)), pill(toneOf(one.status), one.status)),
      html("p", {}, html("b", {}, one.rule), " ", one.reason),
      html("small", {}, `${moment(one.time)} · ${one.channel}`),
    ),
  );
}

export function lag({ lags, lag_points: points, unread }, width) {
  if (!lags.length) return empty("Unknown until Kafka answers.");
  const across = { ticks: evenly(points[0].time_ms, points.at(-1).time_ms, 2), label: clock };
  const brief = new Intl.NumberFormat("en-US", { notation: "compact", maximumFractionDigits: 1 }).format;
  const up = { ticks: ticks(0, Math.max(20, ...points.map((point) => point.messages)), 4), label: brief };
  const partitions = [...Map.groupBy(lags, (one) => one.partition)].map(([number, lanes]) => {
    const messages = lanes.reduce((sum, lane) => sum + lane.messages, 0);
    return row(false, count(number), count(messages), duration(1000 * Math.max(...lanes.map((lane) => lane.seconds))));
  });
  return div(
    "pair",
    div(
      "",
      chart({ title: "Messages waiting", width: width > 760 ? width - 364 : width, height: 150, across, up }, (x, y) => {
        const places = points.map((point) => [x(point.time_ms), y(point.messages)]);
        return [area("main", places, y(0)), curve("main", places)];
      }),
      note(`Messages waiting for a worker. The monitor itself has ${plural(unread, "message")} to read.`),
    ),
    div("scroll side", table(["Partition", "Messages", "Oldest"], partitions)),
  );
}
