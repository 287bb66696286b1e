// Keeps a click from landing on a control that its owner never aimed at.

import { redraw } from "./app.js";

const STILL_MS = 600;
const LOOK_MS = 100;
const AFTER_CLICK_MS = 900;

/** @type {Map<HTMLElement, {place: string, since: number}>} */
const places = new Map();

/**
 * The button takes a click only once it has stood in one place for long enough to be seen.
 * @param {HTMLElement} node
 */
export function guarded(node) {
  node.ariaDisabled = "true";
  places.set(node, { place: "", since: Infinity });
  node.addEventListener("click", (event) => {
    const byKeyboard = event.detail === 0;
    if (byKeyboard || (event.detail === 1 && standsStill(node))) return;
    event.preventDefault();
    event.stopImmediatePropagation();
  }, { capture: true });
  return node;
}

/** @param {HTMLElement} node */
function standsStill(node) {
  const { x, y } = node.getBoundingClientRect();
  const place = `${Math.round(x)} ${Math.round(y)} ${document.hidden}`;
  const known = places.get(node);
  if (known?.place === place) return performance.now() - known.since >= STILL_MS;
  places.set(node, { place, since: performance.now() });
  return false;
}

setInterval(() => {
  for (const node of places.keys()) {
    if (node.isConnected) node.ariaDisabled = String(!standsStill(node));
    else places.delete(node);
  }
}, LOOK_MS);

/**
 * Keeps the rows of a list in their places while the pointer is on it.
 * @template T
 */
export class SteadyList {
  /** @type {T[]} */
  #rows = [];
  #owner = "";
  #keyOf;
  #timer = 0;
  held = false;

  /**
   * @param {HTMLElement} node
   * @param {(item: T) => string} keyOf
   */
  constructor(node, keyOf) {
    this.#keyOf = keyOf;
    const release = () => {
      this.held = false;
      this.#timer = 0;
      redraw();
    };
    node.addEventListener("pointermove", () => {
      this.held = true;
    });
    node.addEventListener("pointerleave", release);
    // Whoever has clicked has got what they reached for, and wants to see what is next.
    node.addEventListener("click", () => {
      this.#timer ||= setTimeout(release, AFTER_CLICK_MS);
    });
  }

  /**
   * While it is held, what has gone stays, and what has come is left to the caller.
   * @param {string} owner What the list is of. Another owner starts afresh.
   * @param {T[]} items
   */
  rows(owner, items) {
    if (!this.held || owner !== this.#owner || !this.#rows.length) this.#rows = items;
    this.#owner = owner;
    const now = new Map(items.map((item) => [this.#keyOf(item), item]));
    return this.#rows.map((row) => {
      const item = now.get(this.#keyOf(row));
      return { item: item ?? row, gone: !item };
    });
  }
}
