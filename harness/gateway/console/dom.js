// Everything on the page is built here, from elements and text nodes. Nothing is parsed as HTML.

/** @param {string} id */
export const $ = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} id */
export const isOnShow = (id) => $(id).checkVisibility();

/** @param {string} id */
export const control = (id) => /** @type {HTMLInputElement} */ ($(id));

/**
 * `h("p.note", {title}, "text", child)`. Keys that start with `--` are CSS variables.
 * @param {string} name
 * @param {Record<string, any>} properties
 * @param {...any} children
 */
export function h(name, properties, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  for (const [key, value] of Object.entries(properties)) {
    if (key.startsWith("--")) node.style.setProperty(key, value);
    else if (value !== undefined) node[key] = value;
  }
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

/**
 * While the promise that `act` gives is open, the button shows as busy and takes no further click.
 * @type {(label: string, act: (event: any) => unknown, classes?: string) => HTMLElement}
 */
export function button(label, act, classes = "") {
  const onclick = async (event) => {
    if (node.ariaBusy) return;
    node.ariaBusy = "true";
    try {
      await act(event);
    } finally {
      node.ariaBusy = null;
    }
  };
  const node = h(`button.${classes}`, { type: "button", onclick }, label);
  return node;
}

/**
 * An item's last child. When the item changes and these buttons do not, `reconcile` leaves them in
 * the page, since a new button would miss a click that had begun, and restart its guard.
 * @param {unknown[]} buttons
 */
export const buttonRow = (buttons) => h("div.under.buttons", {}, buttons);

/** @param {string} text */
export const words = (text) => h("p.words", { dir: "auto" }, text);

/**
 * Writing the same text again would make a screen reader repeat it.
 * @param {Element} node
 * @param {string} text
 */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** @type {WeakMap<Element, Map<unknown, {node: HTMLElement, version: unknown}>>} */
const shown = new WeakMap();

/**
 * Show `items`. A node stays while its key and version do, and hands its focus on when not.
 * @template T
 * @param {HTMLElement} parent
 * @param {T[]} items
 * @param {(item: T) => unknown} keyOf
 * @param {(item: T) => HTMLElement} build
 * @param {(item: T) => unknown} versionOf
 */
export function reconcile(parent, items, keyOf, build, versionOf = () => 0) {
  const before = shown.get(parent) ?? new Map();
  const after = new Map();
  for (const item of items) {
    const [key, version] = [keyOf(item), versionOf(item)];
    const old = before.get(key);
    if (old && old.version === version) after.set(key, old);
    else after.set(key, { node: old ? update(old.node, build(item)) : build(item), version });
  }
  for (const [key, { node }] of before) if (!after.has(key)) node.remove();
  let next = parent.firstChild;
  for (const { node } of after.values()) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
  shown.set(parent, after);
}

/** @type {(old: HTMLElement, fresh: HTMLElement) => HTMLElement} Gives the one that is on show. */
function update(old, fresh) {
  const [row, freshRow] = [old, fresh].map((node) => node.querySelector(":scope > .buttons"));
  const labels = (node) => [...node.children].map((each) => [each.textContent, each.disabled]).join();
  if (!row || !freshRow || labels(row) !== labels(freshRow)) {
    replace(old, fresh);
    return fresh;
  }
  freshRow.remove();
  while (row.previousSibling) row.previousSibling.remove();
  row.before(...fresh.childNodes);
  old.className = fresh.className;
  return old;
}

/** @type {(old: HTMLElement, fresh: HTMLElement) => void} */
function replace(old, fresh) {
  const controls = (node) => [...node.querySelectorAll("summary, button, a, select, [tabindex]")];
  const focused = controls(old).indexOf(document.activeElement);
  if (old.querySelector("details[open]")) fresh.querySelector("details")?.setAttribute("open", "");
  old.replaceWith(fresh);
  controls(fresh)[focused]?.focus({ preventScroll: true });
}

/**
 * Spell out what is invisible or reorders a line, so that a command cannot hide a part.
 * @param {string} text
 */
export function exact(text) {
  const spelled = (char) => `\\u{${char.codePointAt(0).toString(16)}}`;
  return text.replace(/(?![\n\t])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, spelled);
}
