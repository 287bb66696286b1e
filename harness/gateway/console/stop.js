// The Stop button, and what a stop found. A stop is tried until the server answers, also after a
// reload, and nothing else that is done in its session leaves before that.

import { at, isUnsure, pause } from "./api.js";
import { app, identity, redraw } from "./app.js";
import { $, button, buttonRow, exact, h, reconcile } from "./dom.js";
import { recall, remember } from "./memory.js";
import { may, mayCall } from "./rights.js";
import { holdSends, sendsOf, withdraw } from "./sends.js";
import { guarded } from "./steady.js";
import { textOf, withoutShell } from "./words.js";

/** @import { Session } from "./session.js" */
/** @import { Stop } from "./types" */

/** A server that starts goes on with its queue at once, so the next try must come soon. */
const RETRY_MS = 200;
/** A stop that is confirmed sooner than this needs no warning. */
const PATIENCE_MS = 1500;

/** @type {Stop[]} At most one for each session. */
let stops = recall("stops") ?? [];
/** @type {Map<string, {hangUp: AbortController, over: Promise<void>}>} By session. */
const underWay = new Map();
/** @type {Map<string, object[]>} By session, the reports that its chat has yet to show. */
const reports = new Map();

/** @param {Session} session Whether it has work that this role may end, and no stop is on its way. */
export function canStop({ key, status, link, wasBroken }) {
  if (underWay.has(key) || !mayCall("stop")) return false;
  if (link === "connecting" && wasBroken) return true; // Its status may be out of date.
  if (sendsOf(key).some((each) => each.state !== "unsent")) return true;
  if (status.goal?.state === "active" && mayCall("goal")) return true;
  if (status.waiting.some(({ role }) => may("stop", role))) return true;
  if (status.state === "idle") return false;
  // Subagents and jobs go on outside a run, and the status names no role for them.
  return status.run ? may("stop", status.role) : status.state === "running" || !status.waiting.length;
}

/** @param {string} session Resolves once no stop of it is on its way. */
export const afterStop = async (session) => underWay.get(session)?.over;

/**
 * It goes straight to the server, past whatever is still being sent.
 * @param {Session} session
 * @param {boolean} background Also end the commands that earlier runs left running.
 */
export function stop({ key }, background = false) {
  if (underWay.has(key)) return;
  /** @type {Stop} */
  const order = { session: key, background, role: identity().role, state: "sending" };
  stops = [...stops.filter((each) => each.session !== key), order];
  save();
  start(order, sendsOf(key));
}

/** Go on with the stops that a reload cut short. Messages that were typed after them stay. */
export function resumeStops() {
  for (const order of stops) {
    if (order.state === "refused" || underWay.has(order.session)) continue;
    start(order, sendsOf(order.session).filter((each) => each.state === "withdrawing"));
  }
}

/** @type {(order: Stop, earlier: import("./types").Send[]) => void} */
function start(order, earlier) {
  const hangUp = new AbortController();
  const givenUp = new Promise((resolve) => hangUp.signal.addEventListener("abort", resolve));
  const over = Promise.race([carryOut(order, earlier, hangUp.signal), givenUp]).finally(() => {
    underWay.delete(order.session);
    redraw();
  });
  underWay.set(order.session, { hangUp, over });
  holdSends(order.session, over);
  setTimeout(() => {
    if (order.state === "sending") update(order, "unsure", "no answer yet");
  }, PATIENCE_MS);
}

/** @type {(order: Stop, earlier: import("./types").Send[], signal: AbortSignal) => Promise<void>} */
async function carryOut(order, earlier, signal) {
  const [, ...tooLate] = await Promise.all([insist(order, signal), ...earlier.map(withdraw)]);
  // A message that could not be withdrawn may have arrived after the stop.
  if (tooLate.includes(true)) await insist(order, signal);
  if (order.state !== "refused") remove(order);
}

/** @type {(order: Stop, signal: AbortSignal) => Promise<void>} */
async function insist(order, signal) {
  const { session, background, role } = order;
  const path = at(session, `stop?background=${background}`);
  while (!signal.aborted) {
    try {
      const report = await app.api.call("POST", path, { role }, signal);
      reports.set(session, [...(reports.get(session) ?? []), report]);
      return;
    } catch (error) {
      if (!isUnsure(error)) return update(order, "refused", error.message);
      update(order, "unsure", error.message);
      await pause(RETRY_MS);
    }
  }
}

/** @type {(order: Stop, state: Stop["state"], why: string) => void} */
function update(order, state, why) {
  Object.assign(order, { state, why });
  save();
}

/** @param {Stop} order */
function remove(order) {
  stops = stops.filter((each) => each !== order);
  save();
}

function save() {
  remember("stops", stops.length ? stops : null);
  redraw();
}

/** @param {Stop} order */
function warning(order) {
  const isRefused = order.state === "refused";
  const giveUp = () => {
    underWay.get(order.session)?.hangUp.abort();
    remove(order);
  };
  const state = isRefused ? "was refused" : "is not confirmed, trying again";
  return h("div", {},
    h("p", { role: "alert" },
      "The stop of “", h("bdi", {}, exact(order.session)), `” ${state}: ${order.why}`),
    buttonRow([guarded(button(isRefused ? "Dismiss" : "Give up", giveUp, "small"))]));
}

/** @param {Session} session The warnings are those of all sessions. */
export function showStops(session) {
  reconcile($("stops"), stops.filter((each) => each.state !== "sending"), (each) => each, warning,
    (each) => each.state + each.why);
  if (session.link !== "live" || !reports.has(session.key)) return;
  const lines = reports.get(session.key)?.flatMap((report) => describe(session, report));
  if (lines?.length) session.story.add({ kind: "stop", text: lines.join("\n") });
  reports.delete(session.key);
  session.refresh();
}

/** @param {Session} session The end of the run itself is an event, and shows as such. */
function describe({ story }, report) {
  const named = (id) => `“${textOf(story.messages.get(id) ?? {}).slice(0, 80)}”`;
  const list = (title, names) => names.length > 0 && `${title}: ${names.join(", ")}`;
  return [
    list("Cancelled", report.cancelled.map(named)),
    list("Ended", report.stopped_tools.map(withoutShell)),
    list("Subagents ended", report.stopped_subagents.map((each) => each.task || each.id)),
    list("Commands ended", report.stopped_background.map((each) => each.command)),
    list("Files changed before the stop", report.changed_files),
    report.paused_goal && "The goal is paused.",
    report.spared && "Other work goes on, since your role may not stop it.",
    report.unconfirmed && "The runtime did not confirm the stop, so work may still go on.",
  ].filter(Boolean);
}
