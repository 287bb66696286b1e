// The messages that wait, above the composer.

import { actor } from "./app.js";
import { ask } from "./dialog.js";
import { $, button, buttonRow, h, reconcile, setText } from "./dom.js";
import { may, maySend, offeredIf } from "./rights.js";
import { sendCommand } from "./sends.js";
import { SteadyList, guarded } from "./steady.js";
import { WHY_WAITING } from "./wording.js";
import { capital, count, isCut, readable, textOf, who } from "./words.js";

/** @import { Session } from "./session.js" */
/** @import { Waiting } from "./types" */

/** @type {SteadyList<Waiting>} */
const list = new SteadyList($("waiting"), (message) => message.id);
guarded($("resume"));

/** @type {(session: Session, message: Waiting, path: string) => void} */
function edit(session, { id, preview }, path) {
  const message = session.story.messages.get(id) ?? { text: preview };
  const box = h("textarea", { value: message.text, rows: 5, ariaLabel: "New text" });
  const warning = isCut(message) && h("p", {}, "Only the start is shown, and the rest would go.");
  // Without any name, the new words would pass for the sender's.
  const { by = "console", role } = actor();
  ask("Edit the message", [warning, box], "Save", () =>
    session.act("PATCH", path, { text: /** @type {HTMLTextAreaElement} */ (box).value, by, role }));
}

/** @type {(session: Session, message: Waiting) => string | undefined} Only its receipt tells. */
const workOf = ({ story }, { id }) => story.messages.get(id)?.work;

/** @type {(message: Waiting, gone: boolean, session: Session) => HTMLElement} */
function row(message, gone, session) {
  const path = `messages/${encodeURIComponent(message.id)}`;
  const why = gone ? "No longer waits" : `Waits ${WHY_WAITING[message.why] ?? ""}`;
  // The row is out of date until the next status comes, and a second click would be refused.
  const once = (method, route) => async ({ target }) => {
    if (await session.act(method, route, actor())) target.disabled = true;
  };
  const offer = (action, label, act) =>
    offeredIf(() => may(action, message.role), button(label, act, "small.acts"));
  const actions = [
    offer("promote", "Send now", once("POST", `${path}/promote`)),
    offer("cancel", "Cancel", once("DELETE", path)),
  ];
  const work = workOf(session, message);
  // A compaction has no text to edit.
  if (work !== "compact") actions.unshift(offer("edit", "Edit", () => edit(session, message, path)));
  for (const action of actions) action.toggleAttribute("disabled", gone);
  return h(`li.${gone ? "gone" : ""}`, {},
    h("bdi.text", {}, textOf({ text: message.preview, work })),
    h("span.quiet", {}, who(message) && [h("bdi", {}, who(message)), " · "], why),
    buttonRow(actions.map(guarded)));
}

/** @param {Session} session */
export function showQueue(session) {
  const { waiting, paused } = session.status;
  const rows = list.rows(session.key, waiting);
  $("waiting").hidden = !rows.length;
  const pause = paused ? ` · ${capital(readable(paused))}` : "";
  setText($("waiting-count"), `${count(waiting.length, "message")} waiting${pause}`);
  $("resume").hidden = !paused || !maySend("resume");
  $("resume").onclick = () => sendCommand(session.key, "/resume");
  reconcile($("queue"), rows, ({ item }) => `${session.number} ${item.id}`,
    ({ item, gone }) => row(item, gone, session),
    (each) => JSON.stringify([each, workOf(session, each.item)]));
}
