// Shows the view that the address names, and keeps it up to date.

import { applicantView, searchView } from "./applicant.js";
import { overviewView, formView } from "./business.js";
import { address, div, empty, html, link, pill, render } from "./elements.js";
import { modelsView } from "./models.js";
import { clock, day, duration } from "./wording.js";
import { interventionsView, journeysView, referralsView } from "./worklists.js";

const POLL_MS = 2000;
const PATIENCE_MS = 10_000;
// The monitor is always a little behind a busy stream.
const CATCHING_UP_MESSAGES = 200_000;
const WORKERS_BEHIND_S = 10;

// A view has a `title`, and `show(overview, choices, data)`, where `choices` come from the address. It may have
// `request(choices)`, which names its data, and `redirect(choices, data)`, which gives a better address.
const IN_MENU = {
  "": overviewView,
  referrals: referralsView,
  journeys: journeysView,
  form: formView,
  interventions: interventionsView,
  models: modelsView,
};
const VIEWS = new Map(Object.entries({ ...IN_MENU, applicant: applicantView, search: searchView }));

let overview = null;
// An answer is shown only under the request that it is for, so one person's decision never passes for another's.
let answer = { request: null, data: null };
let trouble = null;
let refreshes = 0;

function place() {
  const [, name, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const [view, choices] = [VIEWS.get(name) ?? overviewView, Object.fromEntries(new URLSearchParams(query))];
  const [path, parameters] = view.request?.(choices) ?? [];
  return { view, choices, request: path && `api/${path}?${new URLSearchParams(parameters)}` };
}

function state() {
  if (trouble === "down") return ["bad", "Monitor not answering"];
  if (!overview) return ["plain", "Loading"];
  if (!overview.stream) return ["info", "Replay"];
  if (overview.stream.trouble) return ["bad", "Kafka not answering"];
  const behind = Math.max(0, ...overview.stream.lags.map((one) => one.seconds));
  if (behind > WORKERS_BEHIND_S) return ["warn", `Workers ${duration(1000 * behind)} behind`];
  return overview.stream.unread > CATCHING_UP_MESSAGES ? ["warn", "Catching up"] : ["good", "Live"];
}

function context({ clock_ms, bundle }) {
  return `${clock_ms === null ? "No events yet" : `Events until ${day(clock_ms)}, ${clock(clock_ms)} UTC`} · Bundle ${bundle}`;
}

function search(event) {
  event.preventDefault();
  location.hash = address("search", { text: event.target.elements.text.value });
}

function content({ view, choices, request }) {
  if (overview && (!request || request === answer.request)) return view.show(overview, choices, answer.data);
  if (trouble === "refused") return empty("This address is not valid.");
  const subject = choices.text ?? choices.id ?? "this";
  return empty(trouble ? `Cannot look up ${subject}: the monitor is not answering.` : "Loading.");
}

function draw() {
  const here = place();
  const box = { name: "text", type: "search", placeholder: "Applicant or application id", maxLength: 512, required: true };
  document.title = here.view === overviewView ? "Lendstream" : `${here.view.title} · Lendstream`;
  render(
    [
      html(
        "header",
        {},
        div("brand", html("img", { src: "icon.svg", alt: "" }), "Lendstream"),
        html("span", { id: "state", role: "status" }, pill(...state())),
        html("p", { id: "context" }, overview && context(overview.assessment)),
        html(
          "form",
          { role: "search", onSubmit: search },
          html("input", { ...box, "aria-label": box.placeholder, autocomplete: "off" }),
          html("button", {}, "Find"),
        ),
      ),
      html("nav", { id: "views", "aria-label": "Views" }, Object.entries(IN_MENU).map(([name, view]) => link(view.title, address(name), view === here.view))),
      html("main", { tabIndex: -1 }, html("h1", { class: "unseen" }, here.view.title), html("div", { class: "cards", key: here.request ?? here.view.title }, content(here))),
    ],
    document.body,
  );
}

async function get(path) {
  // The document's own address may carry a password, which fetch refuses.
  const response = await fetch(new URL(path, location.origin + location.pathname), { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error(`${path} answered ${response.status}`, { cause: response.status });
  return response.json();
}

async function refresh() {
  const [number, { view, choices, request }] = [++refreshes, place()];
  try {
    const [latest, data] = await Promise.all([get("api/overview"), request && get(request)]);
    if (number !== refreshes) return;
    [overview, answer, trouble] = [latest, { request, data }, null];
    const better = view.redirect?.(choices, data);
    if (better) location.replace(better);
  } catch (error) {
    if (number !== refreshes) return;
    trouble = error.cause === 422 ? "refused" : "down";
  }
  draw();
}

async function poll() {
  try {
    await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

let shownView = place().view;
addEventListener("hashchange", () => {
  draw();
  const { view } = place();
  if (view !== shownView) scrollTo(0, 0);
  // As after loading a page, the next Tab goes to the view's first link.
  if (view !== shownView || document.activeElement === document.body) document.querySelector("main").focus({ preventScroll: true });
  shownView = view;
  refresh();
});
draw();
poll();
