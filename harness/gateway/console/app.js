// What all parts of the page share: the server, the token's rights, and the order to draw.

import { Api } from "./api.js";
import { $, setText } from "./dom.js";
import { recall } from "./memory.js";
import { capital } from "./words.js";

export const app = {
  api: new Api("", () => {}),
  /** @type {import("./types").Access} */
  access: {
    token: { name: null, roles: [], prefix: "", read_only: true },
    roles: [],
    default_role: null,
    profiles: [],
  },
  draw() {},
};

let due = false;

export function redraw() {
  if (due) return;
  due = true;
  requestAnimationFrame(() => {
    due = false;
    app.draw();
  });
}

/** @returns {{sender?: string, role?: string}} Whom this tab acts as. */
export function identity() {
  const { roles, token, default_role } = app.access;
  const { sender, role } = recall("identity") ?? {};
  if (roles.includes(role)) return { sender, role };
  if (token.roles.includes(default_role ?? "")) return { sender, role: default_role ?? undefined };
  if (token.roles.length === 1 || token.read_only) return { sender, role: token.roles[0] };
  return { sender };
}

/** Whether a message would be rejected for having no role. */
export function lacksRole() {
  const { roles, token, default_role } = app.access;
  return roles.length > 0 && !identity().role && (token.roles.length > 0 || !default_role);
}

/** Who decides a request or changes a message, as the API names them. */
export function actor() {
  const { sender: by, role } = identity();
  return { by, role };
}

/** @param {string} text */
export function complain(text) {
  setText($("error"), capital(text));
  $("toast").hidden = !text;
}

/**
 * Gives the answer, or shows why there is none and gives `undefined`.
 * @type {(method: string, path: string, body?: object) => Promise<any>}
 */
export async function attempt(method, path, body) {
  complain("");
  try {
    return await app.api.call(method, path, body);
  } catch (error) {
    complain(error.message);
  }
}

/** @param {string} name One of the views that a phone shows one at a time. */
export function turnTo(name) {
  const { dataset } = $("app");
  dataset.view = name;
  if (name === "timeline" || name === "details") dataset.side = name;
  redraw();
}

/** @param {string} session */
export const addressOf = (session) => `#${new URLSearchParams({ session })}`;
