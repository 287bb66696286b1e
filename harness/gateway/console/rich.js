// Markdown, code and diffs as nodes.

import { complain } from "./app.js";
import { button, exact, h } from "./dom.js";

/** @import { Tree } from "./types" */

const PLAIN = new Set(
  "div p span em strong s code br hr ul ol li blockquote thead tbody tr th td".split(" "),
);
const COPIED_MS = 1500;
const MAX_COLOURED_LINES = 5000;

/** @type {(text: string, label?: string) => HTMLElement} */
export function copyButton(text, label = "Copy") {
  const node = button(label, async () => {
    try {
      await navigator.clipboard.writeText(text);
    } catch {
      return complain("The browser allows copying only over HTTPS or on localhost");
    }
    node.textContent = "Copied";
    setTimeout(() => node.replaceChildren(label), COPIED_MS);
  }, "small");
  return node;
}

/** @param {string} line */
function toneOfLine(line) {
  if (/^(diff |index |@@|\+\+\+ |--- )/.test(line)) return "place";
  return { "+": "added", "-": "removed" }[line.charAt(0)] ?? "";
}

/** @param {string} patch */
export function diff(patch) {
  const lines = patch.split(/(?<=\n)/);
  const coloured = lines.slice(0, MAX_COLOURED_LINES);
  return h("pre.diff", {},
    coloured.map((line) => h(`span.${toneOfLine(line)}`, {}, line)),
    lines.slice(MAX_COLOURED_LINES).join(""));
}

/** @type {(text: string, language?: string) => HTMLElement} */
export function codeBlock(text, language) {
  const body = language === "diff" ? diff(text) : h("pre", {}, text);
  body.tabIndex = 0;
  return h("div.code", {}, h("div.bar-of-code", {}, h("span", {}, language), copyButton(text)), body);
}

/**
 * The file is on the agent's machine, so its path is shown, and leads nowhere.
 * @type {(label: (HTMLElement | string)[], path: string) => HTMLElement}
 */
function fileLink(label, path) {
  const [named, shown] = [h("span", {}, label), h("code", {}, exact(path))];
  return named.textContent === path ? shown : h("span", {}, named, " (", shown, ")");
}

/** @type {(tree: Tree | string) => HTMLElement | string} */
function markdown(tree) {
  if (typeof tree === "string") return tree;
  const { tag, href, path, start, language, align } = tree;
  if (tag === "pre") return codeBlock(tree.children.join(""), language);
  const children = tree.children.map(markdown);
  if (tag === "a") return h("a", { href, title: href, target: "_blank", rel: "noreferrer" }, children);
  if (path) return fileLink(children, path);
  if (tag === "table") return h("div.table", { tabIndex: 0 }, h("table", {}, children));
  if (/^h\d$/.test(tag)) return h(`h3.${tag}`, {}, children);
  return h(`${PLAIN.has(tag) ? tag : "span"}.${align ?? ""}`, { start }, children);
}

/** @type {WeakMap<Tree, {node: HTMLElement, tail: HTMLElement}>} */
const drawn = new WeakMap();

/**
 * A text that streams is ahead of its tree. The `rest` goes on its last line, as plain text.
 * @type {(tree: Tree, rest: string) => HTMLElement}
 */
export function prose(tree, rest) {
  let parts = drawn.get(tree);
  if (!parts) {
    parts = { node: h("div.prose", { dir: "auto" }, markdown(tree)), tail: h("span.tail", {}) };
    const lastLine = [...parts.node.querySelectorAll("p, li, h3, td, pre")].at(-1);
    (lastLine ?? parts.node).append(parts.tail);
    drawn.set(tree, parts);
  }
  parts.tail.textContent = rest;
  return parts.node;
}
