// Whom this tab acts as, and what that role may do. Nothing is offered that could only fail.

import { at } from "./api.js";
import { app, identity, lacksRole, redraw } from "./app.js";
import { ask, choiceField, textField } from "./dialog.js";
import { $, button, h, reconcile, setText } from "./dom.js";
import { remember } from "./memory.js";
import { who } from "./words.js";

/** @import { Action, Allowed } from "./types" */

/** @type {Allowed} */
const NOTHING = { commands: [], actions: {} };

/** The last answer holds until the next one comes, also after a change of session. */
let allowed = NOTHING;
let sessionKey = "";
/** Counts the requests, so that a late answer cannot replace a newer one. */
let readings = 0;
/** @type {Map<HTMLElement, () => boolean>} */
const offers = new Map();

/** With no role, a call is the host's own, and may do anything. A chat command is never that. */
const isHost = () => !app.access.token.roles.length && !identity().role;

/** @type {(action: Action, owner?: string | null) => boolean} `owner` is the role of its object. */
export const may = (action, owner) => isHost() || !!allowed.actions[owner ?? ""]?.includes(action);

/** @param {string} command A chat command, without its slash. */
export const maySend = (command) => !app.access.roles.length || allowed.commands.includes(command);

/** @param {string} command The chat command that does the same as the route. */
export const mayCall = (command) => isHost() || maySend(command);

/**
 * The control shows only while `isAllowed` says so.
 * @type {(isAllowed: () => boolean, node: HTMLElement) => HTMLElement}
 */
export function offeredIf(isAllowed, node) {
  offers.set(node, isAllowed);
  node.hidden = !isAllowed();
  return node;
}

/** @param {string} key A failure changes nothing, and the state in the header reports it. */
export async function refreshRights(key) {
  sessionKey = key;
  const number = ++readings;
  const { role } = identity();
  if (!app.access.roles.length || (app.access.token.roles.length && !role)) return;
  const path = at(key, `allowed?${new URLSearchParams(role ? { role } : {})}`);
  const answer = await app.api.call("GET", path).catch(() => allowed);
  if (number === readings) allowed = answer;
  redraw();
}

/** @type {(sender: string | undefined, role: string) => void} */
function actAs(sender, role) {
  if (role !== (identity().role ?? "")) allowed = NOTHING;
  remember("identity", { sender, role });
  refreshRights(sessionKey);
  app.draw();
}

/** @param {string} role */
const roleButton = (role) => button(role, () => {
  actAs(identity().sender, role);
  $("text").focus();
});

export function showRights() {
  setText($("you"), `You: ${who(identity()) || "unnamed"}`);
  $("composer").hidden = lacksRole();
  $("role-choice").hidden = !lacksRole();
  reconcile($("roles"), app.access.roles, (role) => role, roleButton);
  for (const [node, isAllowed] of offers) {
    if (node.isConnected) node.hidden = !isAllowed();
    else offers.delete(node);
  }
}

$("you").onclick = () => {
  const { roles, token, default_role } = app.access;
  const [name, sender] = textField("Your name", identity().sender);
  const names = token.roles.length ? roles : ["", ...roles];
  const [choice, role] = choiceField("Role", names, identity().role, default_role ? "Default" : "None");
  const note = h("p.quiet", {}, "Your messages and decisions are recorded under it.");
  ask("Who you are", [name, note, roles.length > 0 && choice], "Save", () => {
    actAs(sender.value.trim() || undefined, role.value);
    return true;
  });
};
