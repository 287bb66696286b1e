// Ties the page to the API: the token, the chosen session, and the controls.

import { Api, at } from "./api.js";
import { MODE_SWITCH, showChat, toTheEnd } from "./chat.js";
import { showDock } from "./dock.js";
import { $, h, reconcile, setText } from "./dom.js";
import { Story } from "./story.js";
import { showTimeline } from "./timeline.js";
import { MODES, capital } from "./words.js";

const TOKEN_KEY = "midturn-token";
const FIRST_SESSION = "console";
const POLL_MS = 3000;
const FRAME_MS = 100;
const PAGE = 100;
const MAX_LISTED = 1000;

let api = null;
let view = null;
let listing = { sessions: [], next: null };
let listed = PAGE;
const drafts = new Map();

// Drawing

let due = false;

function redraw() {
  if (!due) requestAnimationFrame(draw);
  due = true;
}

function draw() {
  due = false;
  if (!view) return;
  const { story, status, connected } = view;
  const state = connected ? stateOf(status.state, status.approvals.length) : "connecting";
  const busy = status.state !== "idle";
  setText($("state"), capital(state));
  $("state").dataset.state = state;
  $("stop").disabled = !busy;
  $("text").placeholder = busy ? "Keep typing: no need to wait" : "Give the agent a task";
  showChat(story.entries);
  showDock(status, act);
  drawTimeline();
  drawSessions();
}

const stateOf = (state, openRequests) => (openRequests ? "needs you" : state);

function drawTimeline() {
  const { episodes } = view.story;
  const chosen = episodes.indexOf(view.episode);
  const index = chosen < 0 ? episodes.length - 1 : chosen;
  for (const [id, to] of [["earlier", index - 1], ["later", index + 1]]) {
    $(id).disabled = !episodes[to];
    $(id).onclick = () => {
      view.episode = to < episodes.length - 1 ? episodes[to] : null;
      redraw();
    };
  }
  showTimeline(episodes[index], api.now());
}

function drawSessions() {
  const states = new Map(listing.sessions.map((s) => [s.session, stateOf(s.state, s.approvals)]));
  states.set(view.session, stateOf(view.status.state, view.status.approvals.length));
  const rows = [...states].map(([session, state]) => [session, state, session === view.session]);
  reconcile($("session-list"), rows, JSON.stringify, ([session, state, current]) => {
    const href = `#${new URLSearchParams({ session })}`;
    const link = { href, title: session, ariaCurrent: current, onclick: () => turnTo("chat") };
    const note = state !== "idle" && h("span.quiet", {}, capital(state));
    return h("li", {}, h("a", link, h("bdi", {}, session), note));
  });
  $("more").hidden = !listing.next || listed >= MAX_LISTED;
}

function showMode(mode) {
  $("mode").value = mode;
  setText($("mode-hint"), MODES[mode]);
}

function turnTo(name) {
  $("app").dataset.view = name;
  for (const tab of $("views").children) tab.ariaPressed = tab.dataset.view === name;
}

// Reading

/** One request at a time, and one more if anything has happened meanwhile. */
async function refreshStatus(of) {
  of.stale = true;
  if (of.refreshing) return;
  of.refreshing = true;
  while (of.stale && of === view) {
    of.stale = false;
    const status = await api.call("GET", at(of.session, "status")).catch(() => null);
    if (!status || of !== view) continue;
    if (status.settings.mode !== of.status.settings?.mode) showMode(status.settings.mode);
    of.status = status;
    redraw();
  }
  of.refreshing = false;
}

async function refreshSessions() {
  listing = await api.call("GET", `v1/sessions?limit=${listed}`);
  redraw();
}

function openSession() {
  const chosen = new URLSearchParams(location.hash.slice(1)).get("session");
  const session = chosen || listing.sessions[0]?.session || FIRST_SESSION;
  history.replaceState(null, "", `#${new URLSearchParams({ session })}`);
  view?.leave.abort();
  if (view) {
    drafts.set(view.session, $("text").value);
    $("text").value = drafts.get(session) ?? "";
  }
  const status = { session, state: "idle", approvals: [], waiting: [] };
  const opened = (view = { session, status, story: new Story(), leave: new AbortController() });
  $("title").textContent = session;
  $("error").textContent = "";
  document.title = `${session} · Midturn`;
  api.follow(session, opened.leave.signal, {
    onEvent(event) {
      opened.story.apply(event);
      if (event.seq) refreshStatus(opened);
      redraw();
    },
    onOpen() {
      if (opened.connected === false) $("error").textContent = "";
      opened.connected = true;
      refreshStatus(opened);
      redraw();
    },
    onBreak(error) {
      opened.connected = false;
      opened.story.markBreak();
      if (error?.code === "events_missed") opened.story = new Story();
      else if (error?.code) setText($("error"), capital(error.message));
      redraw();
    },
  });
  toTheEnd();
  redraw();
}

// Acting

/** Gives the answer, or shows why there is none and gives `undefined`. */
async function act(method, path, body, of = view) {
  $("error").textContent = "";
  try {
    return await api.call(method, at(of.session, path), body);
  } catch (error) {
    $("error").textContent = capital(error.message);
  } finally {
    refreshStatus(of);
  }
}

const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(16);

let outbox = Promise.resolve();
let unsent = null;

/** Messages leave one by one, so that they arrive in the order in which they were typed. */
function send(text, message_id) {
  const of = view;
  return (outbox = outbox.then(() => act("POST", "messages", { text, message_id }, of)));
}

async function sendTyped() {
  const [text, { session }] = [$("text").value, view];
  if (!text.trim()) return;
  // If only the answer was lost, the same id keeps a second try from doubling the message.
  const id = unsent?.text === text ? unsent.id : newId();
  unsent = null;
  $("text").value = "";
  toTheEnd();
  if (await send(text, id)) return;
  unsent = { text, id };
  const before = (draft) => [text, draft].filter(Boolean).join("\n");
  if (view && view.session !== session) drafts.set(session, before(drafts.get(session)));
  else $("text").value = before($("text").value);
}

async function switchMode() {
  const of = view;
  await send(`/queue ${$("mode").value}`, MODE_SWITCH + newId());
  const { settings } = await api.call("GET", at(of.session, "status")).catch(() => of.status);
  if (settings && of === view) showMode(settings.mode);
}

// The token

function lock(why = "") {
  view?.leave.abort();
  view = null;
  $("app").hidden = true;
  $("gate").hidden = false;
  $("gate-error").textContent = why;
  $("token").focus();
}

async function unlock(token) {
  const wrong = "That is not this server’s token.";
  if (!/^[!-~]+$/.test(token)) return lock(wrong);
  api = new Api(token, () => lock(wrong));
  try {
    await refreshSessions();
  } catch (error) {
    return lock(error.code === "unauthorized" ? wrong : capital(error.message));
  }
  sessionStorage.setItem(TOKEN_KEY, token);
  $("token").value = "";
  $("gate").hidden = true;
  $("app").hidden = false;
  openSession();
  $("text").focus();
}

// Controls

function onSubmit(id, handle) {
  $(id).onsubmit = (event) => {
    event.preventDefault();
    handle();
  };
}

onSubmit("gate", () => unlock($("token").value.trim()));
onSubmit("composer", sendTyped);
onSubmit("open", () => {
  location.hash = new URLSearchParams({ session: $("key").value });
  $("key").value = "";
  turnTo("chat");
  $("text").focus();
});
$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  sendTyped();
};
$("mode").append(...Object.keys(MODES).map((mode) => new Option(mode)));
$("mode").onchange = switchMode;
$("stop").onclick = () => send("/stop", newId());
$("lock").onclick = () => {
  sessionStorage.removeItem(TOKEN_KEY);
  location.reload();
};
$("more").onclick = () => {
  listed += PAGE;
  poll();
};
for (const tab of $("views").children) tab.onclick = () => turnTo(tab.dataset.view);
addEventListener("hashchange", () => view && openSession());

/** For what no event of this session announces. The state pill already reports a failure. */
function poll() {
  if (!view || document.hidden) return;
  refreshSessions().catch(() => {});
  refreshStatus(view);
}

setInterval(poll, POLL_MS);
setInterval(() => view?.connected && view.status.state !== "idle" && drawTimeline(), FRAME_MS);

const remembered = sessionStorage.getItem(TOKEN_KEY);
if (remembered) unlock(remembered);
else lock();
