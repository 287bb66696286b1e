// Messages on their way to the server. A session's leave in order, each under an id of its own,
// so that a second try can never double one. None overtakes what was done before it.

import { at, isUnsure, pause } from "./api.js";
import { actor, app, attempt, identity, redraw } from "./app.js";
import { recall, remember, takeLoss } from "./memory.js";

/** @import { Content, Send } from "./types" */

const RETRY_MS = 2000;
const WITHDRAWN = "you withdrew it";

/** @type {Send[]} */
let sends = (recall("sends") ?? []).map(restore);
/** @type {Map<string, AbortController>} By session. */
const leaving = new Map();
/** @type {Set<{session: string}>} One for each action that the server has yet to answer. */
const holds = new Set();
/** @type {Map<Send, Promise<boolean>>} */
const withdrawals = new Map();

/** @param {string} session */
export const sendsOf = (session) => sends.filter((each) => each.session === session);

/** @type {(session: string, content: Content, idPrefix?: string) => void} */
export function send(session, { text, files }, idPrefix = "console-") {
  const id = idPrefix + crypto.getRandomValues(new BigUint64Array(1))[0].toString(16);
  // They can be large, so they are written once, and not with each change of state.
  remember(`text of ${id}`, text);
  remember(`files of ${id}`, files.length ? files : null);
  sends.push({ id, session, text, files, ...identity(), state: "waiting" });
  save();
  deliver(session);
}

/**
 * A second click on a command's button sends nothing while the first is on its way.
 * @type {(session: string, text: string, idPrefix?: string) => void}
 */
export function sendCommand(session, text, idPrefix) {
  const last = sendsOf(session).at(-1);
  if (last?.text !== text || !isOnItsWay(last)) send(session, { text, files: [] }, idPrefix);
}

/** @param {Send} item */
export const isOnItsWay = ({ state }) => state !== "unsent" && state !== "withdrawing";

/** @param {Send} unsent Its id has an outcome, so the new try gets another. */
export function sendAgain(unsent) {
  discard(unsent);
  send(unsent.session, unsent);
}

/** @param {Send} item */
export function discard(item) {
  sends = sends.filter((each) => each !== item);
  save();
  remember(`text of ${item.id}`, null);
  remember(`files of ${item.id}`, null);
}

/** @param {string} id The server has it, and from now on its receipt shows it. */
export function confirmSend(id) {
  const known = sends.find((each) => each.id === id);
  if (!known || known.state === "withdrawing") return;
  if (known.state === "sending") leaving.get(known.session)?.abort();
  discard(known);
}

/**
 * The session's messages wait until `action` is over.
 * @template T
 * @param {string} session
 * @param {Promise<T>} action
 */
export async function holdSends(session, action) {
  const hold = { session };
  holds.add(hold);
  try {
    return await action;
  } finally {
    holds.delete(hold);
    deliver(session);
  }
}

/** Go on with what a reload cut short. */
export function resumeSends() {
  for (const each of sends) {
    if (each.state !== "withdrawing") deliver(each.session);
    else if (!withdrawals.has(each)) withdrawOrCancel(each);
  }
}

/** @param {Send} item */
export async function withdrawOrCancel(item) {
  if (await withdraw(item)) await attempt("DELETE", at(item.session, `messages/${item.id}`), actor());
}

/**
 * Gives whether that came too late, because the server already had the message.
 * @param {Send} item
 */
export async function withdraw(item) {
  if (item.state === "waiting") update(item, "unsent", WITHDRAWN);
  if (item.state === "unsent") return false;
  const withdrawal = withdrawals.get(item) ?? claimId(item);
  withdrawals.set(item, withdrawal);
  return withdrawal.finally(() => withdrawals.delete(item));
}

/** @param {Send} item A request that hangs may still arrive. This makes it a duplicate. */
async function claimId(item) {
  if (item.state !== "withdrawing") leaving.get(item.session)?.abort();
  update(item, "withdrawing");
  const empty = { ...item, text: "", files: [] };
  let failure = await post(empty);
  while (failure && isUnsure(failure)) {
    await pause(RETRY_MS);
    failure = await post(empty);
  }
  if (failure) update(item, "unsent", WITHDRAWN);
  else discard(item);
  return !failure;
}

/** @param {string} session */
async function deliver(session) {
  const next = sendsOf(session).find(isOnItsWay);
  if (!next || leaving.has(session) || [...holds].some((each) => each.session === session)) return;
  const hangUp = new AbortController();
  leaving.set(session, hangUp);
  if (next.state === "waiting") update(next, "sending");
  const failure = await post(next, hangUp.signal);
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

/** @type {(item: Send, signal?: AbortSignal) => Promise<any>} Gives the failure. */
function post({ id, session, text, files, sender, role }, signal) {
  const body = {
    message_id: id,
    text,
    images: files.flatMap((file) => file.image ?? []),
    files: files.filter((file) => !file.image),
    sender,
    role,
  };
  return app.api.call("POST", at(session, "messages"), body, signal).then(() => null, (error) => error);
}

/** @type {(item: Send, state: Send["state"], why?: string) => void} */
function update(item, state, why) {
  Object.assign(item, { state, why });
  save();
}

function save() {
  remember("sends", sends.length ? sends.map(({ text, files, ...rest }) => rest) : null);
  redraw();
}

/** @type {(saved: Send) => Send} A message that has lost a part must not go as if it were whole. */
function restore(saved) {
  const { id } = saved;
  const item = { ...saved, text: recall(`text of ${id}`) ?? "", files: recall(`files of ${id}`) ?? [] };
  const hasLostText = takeLoss(`text of ${id}`);
  const hasLostFiles = takeLoss(`files of ${id}`);
  if (!hasLostText && !hasLostFiles) return item;
  return { ...item, state: "unsent", why: "the browser has lost its files or its text" };
}
