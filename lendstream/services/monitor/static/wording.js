// Numbers, times and names as the page shows them. Times are in UTC.

const format = (options) => {
  const formatter = new Intl.DateTimeFormat("en-GB", { timeZone: "UTC", ...options });
  return (time) => formatter.format(new Date(time));
};

export const day = format({ day: "numeric", month: "short", year: "numeric" });
export const month = format({ month: "short", year: "numeric" });
export const moment = format({ day: "numeric", month: "short", year: "numeric", hour: "2-digit", minute: "2-digit" });
export const clock = format({ hour: "2-digit", minute: "2-digit", second: "2-digit" });

export const count = (number) => Math.round(number).toLocaleString("en-US");
export const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 120_000) return `${(ms / 1000).toFixed(1)} s`;
  if (ms < 7_200_000) return `${Math.round(ms / 60_000)} min`;
  return ms < 172_800_000 ? `${count(ms / 3_600_000)} h` : `${count(ms / 86_400_000)} days`;
}

/** What became of an intervention. Only a receipt shows that it reached the lender's webhook. */
export function delivery({ status, channel, delivery: receipt, delivery_reason }) {
  if (status === "holdout") return `Not sent by ${channel}: in the holdout`;
  if (status !== "send") return `Not sent by ${channel}: ${status}`;
  if (!receipt) return `To send by ${channel}, with no receipt`;
  if (receipt === "delivered") return `Delivered by ${channel}`;
  return `Not delivered by ${channel}: ${receipt}${delivery_reason ? `, ${delivery_reason}` : ""}`;
}

export const SCORES = { p_default: "Default", p_approve: "Approval", p_draw: "Draw", p_dropoff: "Drop-off" };

// In the order in which the page lists them, after those of default.
const TARGETS = {
  credit: "Approval",
  draw_30: "Draw in 30 days",
  draw_90: "Draw in 90 days",
  dropoff: "Drop-off",
};

/** A target of default is named by what its labels mean, which depends on the lender's settings and outcomes. */
export const targetName = ({ target, meaning }) => TARGETS[target] ?? sentence(meaning);

/** Accuracy figures, with the longest target of default first. */
export function inTargetOrder(judged) {
  const place = ({ target }) => (target in TARGETS ? Object.keys(TARGETS).indexOf(target) : -Number(target.slice(3)));
  return [...judged].sort((one, other) => place(one) - place(other));
}

const TONES = new Map(
  Object.entries({
    good: ["delivered", "approve", "approved", "drawn", "repaid", "steady"],
    warn: ["refer", "abandoned", "skipped", "resubmitted"],
    bad: ["decline", "rejected", "overdue", "drifted", "failed"],
    info: ["holdout", "send"],
  }).flatMap(([tone, words]) => words.map((word) => [word, tone])),
);

export const toneOf = (word) => TONES.get(word) ?? "plain";
