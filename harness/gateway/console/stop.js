// The Stop button, and what a stop found.

import { at } from "./api.js";
import { app, complain, identity, redraw } from "./app.js";
import { sendsOf, withdraw } from "./sends.js";
import { textOf, withoutShell } from "./words.js";

/** @import { Session } from "./session.js" */

/** @type {WeakSet<Session>} */
const stopping = new WeakSet();

/** @param {Session} session */
export function canStop(session) {
  const { state, goal } = session.status;
  const sending = sendsOf(session.key).some((each) => each.state !== "unsent");
  return !stopping.has(session) && (state !== "idle" || goal?.state === "active" || sending);
}

/**
 * It goes straight to the server, past whatever is still being sent.
 * @param {Session} session
 * @param {boolean} background Also end the commands that earlier runs left running.
 */
export async function stop(session, background = false) {
  if (stopping.has(session)) return;
  stopping.add(session);
  for (const each of sendsOf(session.key)) {
    if (each.state !== "withdrawing") withdraw(each, () => askToStop(session, false));
  }
  redraw();
  await askToStop(session, background);
  stopping.delete(session);
  redraw();
}

/** @type {(session: Session, background: boolean) => Promise<void>} */
async function askToStop(session, background) {
  const path = at(session.key, `stop?background=${background}`);
  try {
    const lines = describe(session, await app.api.call("POST", path, { role: identity().role }));
    if (lines.length) session.story.add({ kind: "stop", text: lines.join("\n") });
  } catch (error) {
    complain(`The stop is not confirmed: ${error.message}`);
  }
  await session.refresh();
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
