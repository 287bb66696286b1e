// How each kind of entry looks in the chat.

import { actor } from "./app.js";
import { attachment } from "./attachments.js";
import { button, exact, h, words } from "./dom.js";
import { permissionLines } from "./permissions.js";
import { codeBlock, copyButton, markdown } from "./rich.js";
import { guarded } from "./steady.js";
import { TOOL_STATUSES } from "./wording.js";
import {
  capital, clock, count, decision, duration, explain, readable, textOf, toneOf, toolLabel,
  viaOf, who,
} from "./words.js";

/** @import { Session } from "./session.js" */
/** @import { Item } from "./types" */

/** Marks the `/queue` commands that the mode picker sends. */
export const MODE_SWITCH = "mode-";

const note = (text) => text && h("p.quiet", {}, text);

/** @param {Item} entry */
const prose = ({ text, tree }) => (tree ? h("div.prose", { dir: "auto" }, markdown(tree)) : words(text));

/** @type {(names?: string[], images?: number) => unknown} */
export function enclosures(names = [], images = 0) {
  const all = images ? [...names, count(images, "image")] : names;
  return all.length > 0 && h("p.chips", {}, all.map((name) => h("bdi.via", {}, name)));
}

/** @param {Item} request */
function asked({ about, detail, summary }) {
  if (!detail) return summary;
  return about === "permissions" ? permissionLines(detail) : detail;
}

/** @param {Item} tool */
function progress({ status, seconds, waits }) {
  if (!status) return waits ? "Waiting for a decision" : "Running…";
  const outcome = capital(TOOL_STATUSES[status]);
  return seconds === undefined ? outcome : `${outcome} · ${duration(seconds)}`;
}

/** @type {(entry: Item, session: Session) => boolean} Whether deltas may have gone unheard. */
export function isFragment(entry, { joinedRun }) {
  if (entry.kind !== "draft") return false;
  return entry.hole || (entry.firstHeard && (joinedRun === undefined || joinedRun === entry.run));
}

/** @type {Record<string, (entry: Item, session: Session) => unknown[]>} */
const views = {
  message(message, session) {
    const retry = () =>
      session.act("POST", `messages/${encodeURIComponent(message.id)}/retry`, actor());
    return [
      h("p.byline", {}, h("bdi.sender", {}, who(message)), h("time", {}, clock(message.at))),
      h(`div.bubble.${message.via === "steer" ? "steer" : ""}`, {},
        words(textOf(message)), enclosures(message.files, message.images)),
      h("p.receipt", {},
        viaOf(message) && h(`span.via.${message.via}`, {}, viaOf(message)),
        // A command is an entry of another kind, so such a message came with no receipt.
        message.state === "handled"
          ? h("span.via", {}, "From another client")
          : h(`span.state.${toneOf(message)}`, {}, capital(message.state))),
      note(explain(message)),
      message.state === "failed" && guarded(button("Retry", retry, "small.acts")),
    ];
  },
  draft: (draft, session) => [
    isFragment(draft, session) && note("A part may be missing until this answer is whole"),
    words(draft.text),
  ],
  commentary: (entry) => [prose(entry)],
  superseded: ({ text }) => [words(text), note("Overtaken or cut off, so not the reply")],
  reply: (reply) => [
    prose(reply),
    h("div.under", {},
      copyButton(reply.text, "Copy answer"),
      reply.answers > 1 && note(`One answer to ${reply.answers} messages`)),
  ],
  tool: (tool) => [
    h("details", {},
      h("summary", {},
        h("code", {}, exact(toolLabel(tool.name, tool.detail))),
        h(`span.result.${tool.status ?? ""}`, {}, progress(tool))),
      h("pre", { tabIndex: 0 },
        [exact(`${tool.name} ${tool.detail}`), tool.output].join("\n\n").trim())),
  ],
  request: (request) => [
    h("details", {},
      h("summary", {},
        h("bdi", {}, exact(request.summary)),
        h("span.result", {}, request.outcome ? decision(request) : "Undecided")),
      h("pre", { tabIndex: 0 }, exact(asked(request)))),
    ...(request.outcome === "answered" ? request.questions : []).map(({ id, text, secret }) => {
      const answer = secret ? "(secret)" : request.answers?.[id]?.join(", ");
      return h("p.answer", {}, h("bdi.quiet", {}, text), " ", h("bdi", {}, answer));
    }),
  ],
  changes: ({ patch }) => [
    h("details", {}, h("summary", {}, "What this run changed"), codeBlock(patch, "diff")),
  ],
  attachment: (file, session) => attachment(session.key, file),
  plan: ({ steps }) => steps.map(({ text, status }) =>
    words(`${status === "completed" ? "✓" : "○"} ${text}`)),
  command({ id, text, reply }) {
    if (id.startsWith(MODE_SWITCH)) return [words(capital(reply.split("\n")[0]))];
    return [h("code", {}, text), words(reply)];
  },
  notice: ({ text }) => [words(readable(text))],
  undo: ({ text }) => [words(text)],
  late: ({ request }) => [
    words(`Your decision came too late. ${request?.outcome ? decision(request) : "It was settled"}.`),
  ],
  stop: ({ text }) => [words(text)],
  ending({ status, reason, told }) {
    const text = status === "failed" ? "✕ The run failed" : "■ The run was interrupted";
    return [h(`p.words.${status}`, {}, reason && !told ? `${text}: ${readable(reason)}` : text)];
  },
};

/** @type {(entry: Item, session: Session) => HTMLElement} */
export const entryView = (entry, session) =>
  h(`li.${entry.kind}`, {}, views[entry.kind](entry, session));
