// The messages that the server has yet to take, at the end of the chat.

import { lacksRole } from "./app.js";
import { addToDraft } from "./composer.js";
import { $, button, buttonRow, h, reconcile, words } from "./dom.js";
import { enclosures } from "./entries.js";
import { offeredIf } from "./rights.js";
import { discard, sendAgain, sendsOf, withdrawOrCancel } from "./sends.js";
import { guarded } from "./steady.js";

/** @import { Send } from "./types" */

const STATES = {
  waiting: "Waits for what came before it",
  sending: "Sending…",
  unsure: "Not confirmed, trying again",
  withdrawing: "Withdrawing…",
  unsent: "Not sent",
};

/** @param {Send} item */
function edit(item) {
  addToDraft(item);
  discard(item);
}

/** @param {Send} item */
function actions(item) {
  if (item.state === "withdrawing") return [];
  if (item.state !== "unsent") return [button("Withdraw", () => withdrawOrCancel(item), "small")];
  return [
    button("Edit", () => edit(item), "small"),
    offeredIf(() => !lacksRole(), button("Send again", () => sendAgain(item), "small")),
    button("Discard", () => discard(item), "small"),
  ];
}

/** @param {Send} item */
function view(item) {
  const { text, files, state, why } = item;
  return h(`li.send.${state}`, {},
    h("div.bubble", {}, words(text), enclosures(files.map((file) => file.name))),
    h("p.quiet", {}, [STATES[state], why].filter(Boolean).join(": ")),
    buttonRow(actions(item).map(guarded)));
}

/** @param {import("./session.js").Session} session */
export function showSends({ key }) {
  reconcile($("sends"), sendsOf(key), (each) => each.id, view, (each) => each.state + each.why);
}
