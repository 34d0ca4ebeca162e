// Numbers, times and names as the page shows them. Times are in UTC.

const format = (options) => {
  const formatter = new Intl.DateTimeFormat("en-GB", { timeZone: "UTC", ...options });
  return (time) => formatter.format(new Date(time));
};

export const day = format({ day: "numeric", month: "short", year: "numeric" });
export const month = format({ month: "short", year: "numeric" });
export const moment = format({ day: "numeric", month: "short", hour: "2-digit", minute: "2-digit" });
export const clock = format({ hour: "2-digit", minute: "2-digit", second: "2-digit" });

export const count = (number) => Math.round(number).toLocaleString("en-US");
export const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 120_000) return `${(ms / 1000).toFixed(1)} s`;
  return ms < 7_200_000 ? `${Math.round(ms / 60_000)} min` : `${count(ms / 3_600_000)} h`;
}

export const SCORES = { p_default: "Default", p_approve: "Approval", p_draw: "Draw", p_dropoff: "Drop-off" };

// In the order in which the page lists them.
export const TARGETS = {
  mob6: "Default in 6 months",
  mob3: "Default in 3 months",
  mob1: "Default in 1 month",
  credit: "Approval",
  draw_30: "Draw in 30 days",
  draw_90: "Draw in 90 days",
  dropoff: "Drop-off",
};

const TONES = new Map(
  Object.entries({
    good: ["send", "approve", "approved", "drawn", "repaid", "steady"],
    warn: ["refer", "abandoned"],
    bad: ["decline", "rejected", "overdue", "drifted"],
    info: ["holdout"],
  }).flatMap(([tone, words]) => words.map((word) => [word, tone])),
);

export const toneOf = (word) => TONES.get(word) ?? "plain";
