// The conversation.

import { $, exact, h, reconcile } from "./dom.js";
import { capital, duration, explain, textOf, toneOf, viaOf, withoutShell } from "./words.js";

/** Marks the `/queue` commands that the mode switch sends. */
export const MODE_SWITCH = "console-mode-";

const NEAR_THE_END_PX = 60;

const words = (text) => h("p.words", { dir: "auto" }, text);

const result = ({ status, seconds }) =>
  h("span.result", {}, status ? `${capital(status)} · ${duration(seconds)}` : "Running…");

const views = {
  message: (message) => [
    message.sender && h("bdi.sender", {}, message.sender),
    h(`div.bubble.${message.via === "steer" ? "steer" : ""}`, {}, words(textOf(message))),
    h("p.receipt", {},
      viaOf(message) && h(`span.via.${message.via}`, {}, viaOf(message)),
      h(`span.state.${toneOf(message)}`, {}, capital(message.state))),
    explain(message) && h("p.quiet", {}, explain(message)),
  ],
  draft: ({ text }) => [words(text)],
  commentary: ({ text }) => [words(text)],
  superseded: ({ text }) => [words(text), h("p.quiet", {}, "Cut off, and never a reply")],
  reply: ({ text, answers }) => [
    words(text),
    answers > 1 && h("p.quiet", {}, `One answer to ${answers} messages`),
  ],
  tool: (tool) => [
    h("details", {},
      h("summary", {},
        h("code", {}, exact(withoutShell(tool.detail) || tool.name)),
        result(tool)),
      h("pre", {}, [exact(`${tool.name} ${tool.detail}`), tool.output].join("\n\n").trim())),
  ],
  request: (request) => [words(exact(request.summary)), result(request)],
  plan: ({ steps }) => steps.map(({ text, status }) =>
    words(`${status === "completed" ? "✓" : "○"} ${text}`)),
  command: ({ id, text, reply }) => id.startsWith(MODE_SWITCH)
    ? [words(capital(reply.split("\n")[0]))]
    : [h("code", {}, text), words(reply)],
  notice: ({ text }) => [words(text)],
};

let pinned = true;

export function toTheEnd() {
  pinned = true;
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

export function showChat(entries) {
  const build = (entry) => h(`li.${entry.kind}`, {}, views[entry.kind](entry));
  $("scroller").ariaBusy = entries.some((entry) => entry.kind === "draft");
  $("welcome").hidden = entries.length > 0;
  reconcile($("entries"), entries, (entry) => entry.key, build);
  if (pinned) toTheEnd();
}

// The chat follows the newest text, unless its reader has scrolled up.
let lastTop = 0;
$("scroller").addEventListener("scroll", ({ target }) => {
  const { scrollHeight, scrollTop, clientHeight } = target;
  if (scrollHeight - scrollTop - clientHeight < NEAR_THE_END_PX) pinned = true;
  else if (scrollTop < lastTop) pinned = false;
  lastTop = scrollTop;
});
new ResizeObserver(() => pinned && toTheEnd()).observe($("scroller"));
