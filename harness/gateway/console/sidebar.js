// All sessions: the open requests of every one, a search, and a way to start a new one.

import { addressOf, app, identity, redraw, turnTo } from "./app.js";
import { ask, choiceField, textField } from "./dialog.js";
import { $, control, exact, h, isOnShow, reconcile, setText } from "./dom.js";
import { remember } from "./memory.js";
import { SteadyList } from "./steady.js";
import { capital, stateOf, who } from "./words.js";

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

/** @param {Session} session */
function showTitle({ key }) {
  document.title = `${open.requests.length ? `(${openCount()}) ` : ""}${key} · Midturn`;
}

function link(session, current, ...children) {
  const properties = { href: addressOf(session), ariaCurrent: current, onclick: () => turnTo("chat") };
  // Keys wrap, since they often differ only at the end. A space at an edge is made visible.
  const key = exact(session).replace(/^ | $/g, "␣");
  return h("li", {}, h("a", properties, h("bdi.key", {}, key), children));
}

/** @param {Session} session */
export function showSidebar(session) {
  showTitle(session);
  const { requests } = open;
  $("inbox").hidden = !requests.length;
  $("needs").hidden = requests.every((each) => each.session === session.key && isOnShow("chat"));
  setText($("needs"), `${openCount()} to decide`);
  reconcile($("inbox-list"), requests, (each) => each.request_id, (each) =>
    link(each.session, false, h("bdi.summary", {}, exact(each.summary))));

  const rows = list.rows(foundFor, found.sessions).map(({ item: each }) => {
    const current = each.session === session.key;
    let state = stateOf(each.state, each.approvals);
    if (current) state = stateOf(session.status.state, session.status.approvals.length);
    return { key: each.session, current, state };
  });
  reconcile($("session-list"), rows, (row) => row.key, ({ key, current, state }) =>
    link(key, current, state !== "idle" && h("span.quiet", {}, capital(state))),
  (row) => row.state + row.current);
  const narrowed = control("search").value || control("filter").value !== "any";
  setText($("none-found"), narrowed ? "No session found" : "Your first message starts one.");
  $("none-found").hidden = rows.length > 0;
  $("more").hidden = !found.more || limit >= MAX_LISTED;
  setText($("you"), `You: ${who(identity()) || "unnamed"}`);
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
$("new").onclick = () => {
  const [label, input] = textField("Session key", app.access.token.prefix);
  Object.assign(input, { required: true, pattern: "(?!\\s*\\.{0,2}\\s*$).*" });
  ask("New session", [label], "Start", () => {
    go(input.value.trim());
    return true;
  });
};
$("you").onclick = () => {
  const { roles, token } = app.access;
  const [name, sender] = textField("Your name", identity().sender);
  const names = token.roles.length ? roles : ["", ...roles];
  const [choice, role] = choiceField("Role", names, identity().role);
  const note = h("p.quiet", {}, "Your messages and decisions are recorded under it.");
  ask("Who you are", [name, note, roles.length > 0 && choice], "Save", () => {
    remember("identity", { sender: sender.value.trim() || undefined, role: role.value });
    redraw();
    return true;
  });
};
