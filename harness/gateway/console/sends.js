// Messages on their way to the server. A session's leave in order, each under an id of its own,
// so that a second try can never double one.

import { at, pause } from "./api.js";
import { app, identity, redraw } from "./app.js";
import { recall, remember } from "./memory.js";

/** @import { Content, Send } from "./types" */

const RETRY_MS = 2000;
const TRY_AGAIN = ["shutdown", "overloaded", "store_failed", "timeout", "internal"];

/** @type {Send[]} */
let sends = recall("sends") ?? [];
/** @type {Map<string, AbortController>} By session. */
const leaving = new Map();

export const newId = () => `console-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(16)}`;

/** @param {string} session */
export const sendsOf = (session) => sends.filter((each) => each.session === session);

/** @type {(session: string, content: Content) => void} */
export function send(session, content) {
  sends.push({ id: newId(), session, body: { ...content, ...identity() }, state: "waiting" });
  save();
  deliver(session);
}

/** @type {(session: string, text: string) => void} */
export const sendCommand = (session, text) => send(session, { text, images: [], files: [] });

/** @param {Send} unsent Its id has an outcome, so the new try gets another. */
export function sendAgain(unsent) {
  confirmSend(unsent.id);
  send(unsent.session, unsent.body);
}

/** @param {string} id The server has it, and from now on its receipt shows it. */
export function confirmSend(id) {
  const known = sends.find((each) => each.id === id);
  if (!known || known.state === "withdrawing") return;
  sends = sends.filter((each) => each !== known);
  if (known.state === "sending") leaving.get(known.session)?.abort();
  save();
}

/** Go on with what a reload cut short. */
export function resumeSends() {
  for (const each of sends) {
    if (each.state === "withdrawing") withdraw(each, () => {});
    else deliver(each.session);
  }
}

/**
 * A request that hangs may still arrive. An empty message under its id makes it a duplicate.
 * @param {Send} item
 * @param {() => unknown} onTooLate Called if it got there first.
 */
export async function withdraw(item, onTooLate) {
  if (item.state === "unsent") return;
  if (item.state === "waiting") return update(item, "unsent", "you withdrew it");
  update(item, "withdrawing");
  leaving.get(item.session)?.abort();
  const empty = { message_id: item.id, sender: item.body.sender, role: item.body.role };
  let failure = await post(item.session, empty);
  while (failure && isUnsure(failure)) {
    await pause(RETRY_MS);
    failure = await post(item.session, empty);
  }
  update(item, "unsent", "you withdrew it");
  if (failure) return;
  confirmSend(item.id);
  onTooLate();
}

/** @param {string} session */
async function deliver(session) {
  const next = sendsOf(session).find(({ state }) => state !== "unsent" && state !== "withdrawing");
  if (!next || leaving.has(session)) return;
  const hangUp = new AbortController();
  leaving.set(session, hangUp);
  if (next.state === "waiting") update(next, "sending");
  const failure = await post(session, { ...next.body, message_id: next.id }, hangUp.signal);
  if (!hangUp.signal.aborted) await settle(next, failure);
  leaving.delete(session);
  deliver(session);
}

/** @param {Send} item */
async function settle(item, failure) {
  if (!failure) return confirmSend(item.id);
  if (!isUnsure(failure)) return update(item, "unsent", failure.message);
  update(item, "unsure", failure.message);
  await pause(RETRY_MS);
}

const isUnsure = ({ code }) => typeof code !== "string" || TRY_AGAIN.includes(code);

/** @type {(session: string, body: object, signal?: AbortSignal) => Promise<any>} The failure. */
const post = (session, body, signal) =>
  app.api.call("POST", at(session, "messages"), body, signal).then(() => null, (error) => error);

/** @type {(item: Send, state: Send["state"], why?: string) => void} */
function update(item, state, why) {
  Object.assign(item, { state, why });
  save();
}

function save() {
  remember("sends", sends.length ? sends : null);
  redraw();
}
