// The messages that wait, above the composer.

import { actor } from "./app.js";
import { ask } from "./dialog.js";
import { $, button, h, reconcile, setText } from "./dom.js";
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

/** @type {(message: Waiting, gone: boolean, session: Session) => HTMLElement} */
function row(message, gone, session) {
  const path = `messages/${encodeURIComponent(message.id)}`;
  const why = gone ? "No longer waits" : `Waits ${WHY_WAITING[message.why] ?? ""}`;
  const actions = [
    button("Edit", () => edit(session, message, path), "small.acts"),
    button("Send now", () => session.act("POST", `${path}/promote`, actor()), "small.acts"),
    button("Cancel", () => session.act("DELETE", path, actor()), "small.acts"),
  ];
  for (const action of actions) action.toggleAttribute("disabled", gone);
  return h(`li.${gone ? "gone" : ""}`, {},
    h("bdi.text", {}, textOf({ text: message.preview })),
    h("span.quiet", {}, who(message) && [h("bdi", {}, who(message)), " · "], why),
    h("div.under", {}, actions.map(guarded)));
}

/** @param {Session} session */
export function showQueue(session) {
  const { waiting, paused } = session.status;
  const rows = list.rows(session.key, waiting);
  $("waiting").hidden = !rows.length;
  const pause = paused ? ` · ${capital(readable(paused))}` : "";
  setText($("waiting-count"), `${count(waiting.length, "message")} waiting${pause}`);
  $("resume").hidden = !paused;
  $("resume").onclick = () => sendCommand(session.key, "/resume");
  reconcile($("queue"), rows, ({ item }) => `${session.number} ${item.id}`,
    ({ item, gone }) => row(item, gone, session), (each) => JSON.stringify(each));
}
