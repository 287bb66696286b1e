// All sessions: their titles and news, the open requests of every one, and a search.

import { addressOf, app, redraw, turnTo } from "./app.js";
import { $, control, exact, h, isOnShow, reconcile, setText } from "./dom.js";
import { SteadyList } from "./steady.js";
import { beginReading, isUnread, markRead } from "./unread.js";
import { capital, stateOf, timeOrDay } from "./words.js";

/** @import { Session } from "./session.js" */
/** @import { Request, Summary } from "./types" */

const PAGE = 50;
const MAX_LISTED = 1000;
const TYPING_MS = 150;

/** @type {SteadyList<Summary>} */
const list = new SteadyList($("session-list"), (each) => each.session);
/** @type {{sessions: Summary[], more: boolean}} */
let found = { sessions: [], more: false };
let foundFor = "";
/** @type {{requests: Request[], more: boolean}} */
let open = { requests: [], more: false };
/** @type {Summary | undefined} The row of the session on show, which a search may hide. */
let own;
let limit = PAGE;
let searches = 0;
let typing = 0;

export const firstSession = () => found.sessions[0]?.session;

export async function refreshSessions() {
  const number = ++searches;
  const query = { text: control("search").value, state: control("filter").value, limit: `${limit}` };
  const answer = await app.api.call("GET", `v1/search?${new URLSearchParams(query)}`);
  if (number !== searches) return;
  found = answer;
  foundFor = JSON.stringify(query);
  beginReading(Math.max(0, ...found.sessions.map((each) => each.active_at ?? 0)));
  redraw();
}

/** @param {() => Session | undefined} current */
export async function refreshRequests(current) {
  open = await app.api.call("GET", "v1/requests");
  // A hidden tab draws nothing, and its title is all that shows.
  const session = current();
  if (session) showTitle(session);
  redraw();
}

const openCount = () => `${open.requests.length}${open.more ? "+" : ""}`;

/** @param {string} key */
const rowOf = (key) => [...found.sessions, own].find((each) => each?.session === key);

/** @param {Session} session */
function showTitle({ key }) {
  own = rowOf(key);
  setText($("topic"), own?.title ?? "");
  const asking = open.requests.length ? `(${openCount()}) ` : "";
  document.title = `${asking}${own?.title ?? key} · Midturn`;
}

/** @param {string} session A space at an edge is made visible. */
const keyView = (session) => h("bdi.key", {}, exact(session).replace(/^ | $/g, "␣"));

function link(session, current, ...children) {
  const properties = { href: addressOf(session), ariaCurrent: current, onclick: () => turnTo("chat") };
  return h("li", {}, h("a", properties, children));
}

function rowView({ key, title, when, state, current, unread }) {
  return link(key, current,
    h("span.line", {},
      unread && h("i.unread", { role: "img", ariaLabel: "Unread" }),
      title ? h("bdi.name", { title }, title) : keyView(key)),
    h("span.line.quiet", {},
      title && h("span.tight", { title: key }, keyView(key)),
      h("span", {}, state === "idle" ? when : capital(state))));
}

/** @param {Session} session */
function noteReading({ key, link, story }) {
  if (link !== "live" || document.hidden || !isOnShow("chat")) return;
  markRead(key, Math.max(story.latestAt, own?.active_at ?? 0));
}

/** @param {Session} session */
export function showSidebar(session) {
  showTitle(session);
  noteReading(session);
  const { requests } = open;
  $("inbox").hidden = !requests.length;
  $("needs").hidden = requests.every((each) => each.session === session.key && isOnShow("chat"));
  setText($("needs"), `${openCount()} to decide`);
  reconcile($("inbox-list"), requests, (each) => each.request_id, (each) =>
    link(each.session, false,
      h("bdi.name", {}, rowOf(each.session)?.title), h("span.tight", {}, keyView(each.session)),
      h("bdi.summary", {}, exact(each.summary))),
  (each) => rowOf(each.session)?.title);

  const rows = list.rows(foundFor, found.sessions).map(({ item: each }) => {
    const current = each.session === session.key;
    let state = stateOf(each.state, each.approvals);
    if (current) state = stateOf(session.status.state, session.status.approvals.length);
    const { session: key, title, active_at: at } = each;
    return { key, title, when: at && timeOrDay(at), state, current, unread: isUnread(key, at ?? 0) };
  });
  reconcile($("session-list"), rows, (row) => row.key, rowView, JSON.stringify);
  $("views").classList.toggle("has-unread", rows.some((row) => row.unread && !row.current));
  const narrowed = control("search").value || control("filter").value !== "any";
  setText($("none-found"), narrowed ? "No session found" : "Your first message starts one.");
  $("none-found").hidden = rows.length > 0;
  $("more").hidden = !found.more || limit >= MAX_LISTED;
}

/** @param {string} session */
function go(session) {
  location.hash = addressOf(session);
  turnTo("chat");
}

function search() {
  limit = PAGE;
  clearTimeout(typing);
  return refreshSessions().catch(() => {});
}

$("search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(search, TYPING_MS);
};
$("filter").onchange = search;
$("search").onkeydown = async ({ key }) => {
  if (key !== "Enter") return;
  await search();
  const typed = control("search").value.trim();
  const match = found.sessions.find((each) => each.session === typed) ?? found.sessions[0];
  if (match) go(match.session);
};
$("more").onclick = () => {
  limit += PAGE;
  refreshSessions().catch(() => {});
};
$("needs").onclick = () => {
  if (open.requests.length === 1) return go(open.requests[0].session);
  turnTo("sessions");
  $("inbox-list").querySelector("a")?.focus();
};
