// Ties the page together: the token, the session on show, and when things are drawn and fetched.

import { Api, pause } from "./api.js";
import { addressOf, app, complain, redraw, turnTo } from "./app.js";
import { showCards } from "./cards.js";
import { showChat, toTheEnd } from "./chat.js";
import { composeFor, focusComposer, showComposer } from "./composer.js";
import { refreshDetails, showDetails } from "./details.js";
import { ask, closeDialog, textField } from "./dialog.js";
import { $, control, isOnShow, setText } from "./dom.js";
import { forgetAll, onMemoryFailure, recall, remember } from "./memory.js";
import { refreshPosts } from "./posts.js";
import { showQueue } from "./queue.js";
import { refreshRights, showRights } from "./rights.js";
import { resumeSends } from "./sends.js";
import { Session } from "./session.js";
import { firstSession, refreshRequests, refreshSessions, showSidebar } from "./sidebar.js";
import { canStop, resumeStops, showStops, stop } from "./stop.js";
import { showTimeline } from "./timeline.js";
import { forgetReadMarks } from "./unread.js";
import { showSends } from "./unsent.js";
import { capital, count, stateOf } from "./words.js";

const FIRST_SESSION = "console";
const POLL_MS = 2000;
const FRAME_MS = 200;
const NO_ROOM = "The browser cannot keep what you have not sent, so a reload would lose it.";
const WRONG_TOKEN = "That is not this server’s token.";

const tabs = [...$("views").querySelectorAll("button")];
/** @type {Session | undefined} */
let session;

/** @param {Session} shown */
function showHeader(shown) {
  const { status, link } = shown;
  const state = link === "live" ? stateOf(status.state, status.approvals.length) : link;
  setText($("state"), capital(state));
  $("state").dataset.state = state;
  control("stop").disabled = !canStop(shown);
  for (const tab of tabs) tab.ariaPressed = String(isOnShow(tab.dataset.view ?? "chat"));
  const beside = [
    status.goal?.state === "active" && "a goal",
    status.subagents.length && count(status.subagents.length, "subagent"),
    status.background.length && count(status.background.length, "background command"),
  ].filter(Boolean).join(", ");
  $("beside").hidden = !beside;
  setText($("beside"), capital(beside));
}

app.draw = () => {
  if (!session) return;
  showRights();
  showHeader(session);
  showStops(session);
  showCards(session);
  showQueue(session);
  showSends(session);
  showComposer();
  showSidebar(session);
  if (session.link === "loading") return;
  showChat(session);
  if (isOnShow("timeline")) showTimeline(session);
  if (isOnShow("details")) showDetails(session);
};

function openSession() {
  const chosen = new URLSearchParams(location.hash.slice(1)).get("session");
  const key = chosen || firstSession() || app.access.token.prefix + FIRST_SESSION;
  history.replaceState(null, "", addressOf(key));
  session?.close();
  session = new Session(key);
  $("title").textContent = key;
  complain("");
  closeDialog();
  composeFor(session);
  refreshRights(key);
  toTheEnd();
  app.draw();
}

function lock(why = "") {
  session?.close();
  session = undefined;
  closeDialog();
  $("app").hidden = true;
  $("gate").hidden = false;
  $("gate-error").textContent = why;
  $("token").focus();
}

/** @param {string} token */
async function unlock(token) {
  if (!/^[!-~]+$/.test(token)) return lock(WRONG_TOKEN);
  app.api = new Api(token, () => lock(WRONG_TOKEN));
  try {
    app.access = await app.api.call("GET", "v1/access");
    await refreshSessions();
  } catch (error) {
    return lock(error.code === "unauthorized" ? WRONG_TOKEN : capital(error.message));
  }
  resumeStops();
  const { read_only, roles } = app.access.token;
  document.body.classList.toggle("reading", read_only);
  document.body.classList.toggle("in-roles", roles.length > 0);
  remember("token", token);
  control("token").value = "";
  $("gate").hidden = true;
  $("app").hidden = false;
  openSession();
  resumeSends();
  poll();
  focusComposer();
}

/** The session opens at once, and not at the next `hashchange`, so that no key press goes astray. */
function startSession() {
  const [label, input] = textField("Session key", app.access.token.prefix);
  // The key goes into a URL's path, where a blank, `.` or `..` would lead elsewhere.
  Object.assign(input, { required: true, pattern: "(?!\\s*\\.{0,2}\\s*$).*" });
  ask("New session", [label], "Start", () => {
    history.pushState(null, "", addressOf(input.value.trim()));
    turnTo("chat");
    openSession();
    focusComposer();
    return true;
  });
}

/** The server can reload its roles. */
async function refreshAccess() {
  app.access = await app.api.call("GET", "v1/access");
  if (session) await refreshRights(session.key);
}

/** For what no event of this session announces. The state in the header reports a failure. */
async function poll() {
  if (!session) return;
  const calls = [refreshRequests(() => session)];
  if (!document.hidden) {
    calls.push(refreshSessions(), refreshPosts(), session.refresh(), refreshAccess());
    if (isOnShow("details")) calls.push(refreshDetails(session));
  }
  await Promise.allSettled(calls);
}

async function keepPolling() {
  for (;;) {
    await pause(POLL_MS);
    await poll();
  }
}

$("gate").onsubmit = (event) => {
  event.preventDefault();
  unlock(control("token").value.trim());
};
$("stop").onclick = ({ detail }) => session && detail < 2 && stop(session);
$("new").onclick = startSession;
$("dismiss").onclick = () => complain("");
$("beside").onclick = () => turnTo("details");
$("lock").onclick = async () => {
  forgetReadMarks();
  await forgetAll();
  location.reload();
};
for (const tab of tabs) {
  tab.onclick = () => {
    turnTo(tab.dataset.view ?? "chat");
    poll();
  };
}
addEventListener("hashchange", () => session && openSession());
addEventListener("resize", redraw);
onMemoryFailure(() => complain(NO_ROOM));

keepPolling();
setInterval(() => session && session.status.state !== "idle" && redraw(), FRAME_MS);

if (recall("token")) unlock(recall("token"));
else lock();
