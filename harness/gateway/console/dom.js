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

/** @type {(label: string, onclick: (event: any) => unknown, classes?: string) => HTMLElement} */
export const button = (label, onclick, classes = "") =>
  h(`button.${classes}`, { type: "button", onclick }, label);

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
    else after.set(key, { node: build(item), version });
    if (old && old.version !== version) replace(old.node, after.get(key).node);
  }
  for (const [key, { node }] of before) if (!after.has(key)) node.remove();
  let next = parent.firstChild;
  for (const { node } of after.values()) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
  shown.set(parent, after);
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
