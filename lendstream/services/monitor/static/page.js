// Polls the monitor, and redraws the parts of the page whose data has changed.

import { applicant } from "./applicant.js";
import { approvals, funnel, funnelTabs, interventions, lag } from "./business.js";
import { empty, fill, html } from "./elements.js";
import { accuracy, drift, inputIssues, scores } from "./models.js";
import { figures, findings } from "./summary.js";
import { clock, day, duration } from "./wording.js";

const POLL_MS = 2000;
const PATIENCE_MS = 10_000;
// The monitor is always a little behind a busy stream.
const CATCHING_UP_MESSAGES = 200_000;
const WORKERS_BEHIND_S = 10;

const chosen = { days: null, drift: null, accuracy: null, applicant: null, application: null };
const drawn = new Map();
let overview = null;
let person = null;
let isReachable = true;

const find = (selector) => document.querySelector(selector);
const chooser = (what) => (value) => {
  chosen[what] = value;
  render();
};

/** Leaves a part alone while its inputs and width are the same, which keeps the reader's selection and focus. */
function draw(selector, inputs, make) {
  const part = find(selector);
  const key = JSON.stringify([inputs, part.clientWidth]);
  if (drawn.get(selector) === key) return;
  drawn.set(selector, key);
  const scrolled = part.querySelector(".scroll")?.scrollTop;
  fill(part, make(part.clientWidth));
  part.querySelector(".scroll")?.scrollTo(0, scrolled ?? 0);
}

function state() {
  if (!isReachable) return ["bad", "Monitor not answering"];
  if (!overview.stream) return ["info", "Replay"];
  if (overview.stream.trouble) return ["bad", "Kafka not answering"];
  const behind = Math.max(0, ...overview.stream.lags.map((one) => one.seconds));
  if (behind > WORKERS_BEHIND_S) return ["warn", `Workers ${duration(1000 * behind)} behind`];
  return overview.stream.unread > CATCHING_UP_MESSAGES ? ["warn", "Catching up"] : ["good", "Live"];
}

function render() {
  if (!overview && isReachable) return;
  const [tone, words] = state();
  Object.assign(find("#state"), { className: `pill ${tone}`, textContent: words });
  if (!overview) return;
  const { assessment: now, stream } = overview;
  const time = now.clock_ms === null ? "No events yet" : `Events until ${day(now.clock_ms)}, ${clock(now.clock_ms)} UTC`;
  find("#lag").hidden = !stream;
  draw("#context", [time, now.bundle], () => `${time} · Bundle ${now.bundle}`);
  draw("#findings", [now, stream?.trouble], () => findings(overview));
  draw("#figures", overview, () => figures(overview));
  draw("#funnel .tabs", chosen.days, () => funnelTabs(now.funnels, chosen.days, chooser("days")));
  draw("#funnel .body", [now.funnels, chosen.days], () =>
    funnel(now.funnels.find((one) => one.days === chosen.days), now.sample_share),
  );
  draw("#approvals .body", now.approvals, (width) => approvals(now.approvals, width));
  draw("#suggestions", now.applicants, () => now.applicants.map((value) => html("option", { value })));
  draw("#applicant .body", [person, chosen.applicant, chosen.application, isReachable], (width) => {
    if (person) return applicant(person.id, person.rows, chosen.application, chooser("application"), width);
    if (!chosen.applicant) return empty("Nobody has been scored yet.");
    return empty(isReachable ? `Looking up ${chosen.applicant}.` : `Cannot look up ${chosen.applicant}: the monitor is not answering.`);
  });
  find("#issues").hidden = !now.input_issues.length;
  draw("#issues .body", now.input_issues, () => inputIssues(now.input_issues, showApplicant));
  draw("#interventions .body", now.interventions, () => interventions(now.interventions, showApplicant));
  draw("#scores .body", now.histograms, (width) => scores(now.histograms, width));
  draw("#drift .body", [now.drift, chosen.drift], () => drift(now.drift, now.psi_limit, chosen.drift, chooser("drift")));
  draw("#accuracy .body", [now.accuracy, chosen.accuracy], (width) =>
    accuracy(now.accuracy, chosen.accuracy, chooser("accuracy"), width),
  );
  if (stream) draw("#lag .body", stream, (width) => lag(stream, width));
}

async function get(path) {
  // The document's own address may carry a password, which fetch refuses.
  const response = await fetch(new URL(path, location.origin + location.pathname), { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error(`${path} answered ${response.status}`);
  return response.json();
}

async function refresh() {
  try {
    overview = await get("api/overview");
    const id = (chosen.applicant ??= overview.assessment.applicants[0]);
    const rows = id && (await get(`api/applicant?${new URLSearchParams({ id })}`));
    if (id && id === chosen.applicant) person = { id, rows };
    isReachable = true;
  } catch {
    isReachable = false;
  }
  render();
}

function showApplicant(id) {
  // Whatever becomes of the request, the last person's decision must not pass for this one's.
  if (id !== chosen.applicant) person = null;
  Object.assign(chosen, { applicant: id, application: null });
  render();
  refresh();
}

async function poll() {
  try {
    await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

find("#applicant form").addEventListener("submit", (event) => {
  event.preventDefault();
  showApplicant(event.target.elements.applicant.value);
  event.target.reset();
});
addEventListener("resize", () => overview && render());
poll();
