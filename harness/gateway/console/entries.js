// How each kind of entry looks in the chat.

import { actor } from "./app.js";
import { attachment } from "./attachments.js";
import { button, exact, h, words } from "./dom.js";
import { permissionLines } from "./permissions.js";
import { codeBlock, copyButton, prose } from "./rich.js";
import { may, offeredIf } from "./rights.js";
import { guarded } from "./steady.js";
import { TOOL_STATUSES } from "./wording.js";
import {
  capital, count, decision, duration, explain, moment, readable, textOf, today, toneOf, toolLabel,
  viaOf, who,
} from "./words.js";

/** @import { Session } from "./session.js" */
/** @import { Item } from "./types" */

/** Marks the `/queue` commands that the mode picker sends. */
export const MODE_SWITCH = "console-mode-";

const MAX_NAMED = 3;
/** What people did while a run was going is no part of it. */
const NEVER_UNDONE = ["command", "stop", "late", "undo"];

const note = (text) => text && h("p.quiet", {}, text);

/** @param {Item} entry */
function formatted({ text, tree, parsed }) {
  if (!tree || !text.startsWith(parsed)) return words(text);
  return prose(tree, text === parsed ? "" : text.slice(parsed.trimEnd().length));
}

/** @param {number} at */
function time(at) {
  const exactly = new Date(at * 1000);
  return h("time", { dateTime: exactly.toISOString(), title: exactly.toLocaleString() }, moment(at));
}

/** @param {Item} entry */
const byline = (entry) => h("p.byline", {}, h("bdi.sender", {}, who(entry)), time(entry.at));

/** @param {Item} message The newest shows as one line, which unfolds to all of them. */
function quotes({ context = [] }) {
  if (!context.length) return undefined;
  const source = ({ source, sender, sender_name }) =>
    [capital(source ?? "quote"), sender_name ?? sender].filter(Boolean).join(" · ");
  const newest = context.at(-1);
  return h("details.quotes", {},
    h("summary", {},
      h("bdi", {}, `${source(newest)}: ${newest.text.slice(0, 200)}`),
      context.length > 1 && h("span.result", {}, `+${context.length - 1}`)),
    context.map((quote) => h("blockquote", {}, h("bdi.quiet", {}, source(quote)), words(quote.text))));
}

/** @param {Item} reply */
function answered({ named = [] }) {
  const lines = named.slice(0, MAX_NAMED).map((message) =>
    h("p.answers", {}, "Answer to ", h("bdi", {}, `“${textOf(message).slice(0, 200)}”`)));
  const more = named.length - lines.length;
  return [...lines, more > 0 && h("p.answers", {}, `and ${more} more`)];
}

/** @type {(entry: Item, session: Session) => boolean} */
const isUndone = ({ kind, run }, { story }) => story.undone.has(run) && !NEVER_UNDONE.includes(kind);

/** @type {(entry: Item, session: Session) => unknown} */
const undoneMark = (entry, session) => isUndone(entry, session) && h("span.via", {}, "Undone");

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
function isFragment(entry, { joinedRun }) {
  if (entry.kind !== "draft") return false;
  return entry.hole || (entry.firstHeard && (joinedRun === undefined || joinedRun === entry.run));
}

/** @type {Record<string, (entry: Item, session: Session) => unknown[]>} */
const views = {
  message(message, session) {
    const retry = () =>
      session.act("POST", `messages/${encodeURIComponent(message.id)}/retry`, actor());
    return [
      byline(message),
      h(`div.bubble.${message.via === "steer" ? "steer" : ""}`, {},
        quotes(message), words(textOf(message)), enclosures(message.files, message.images)),
      h("p.receipt", {},
        undoneMark(message, session),
        viaOf(message) && h(`span.via.${message.via}`, {}, viaOf(message)),
        // A command is an entry of another kind, so such a message came with no receipt.
        message.state === "handled"
          ? h("span.via", {}, "From another client")
          : h(`span.state.${toneOf(message)}`, {}, capital(message.state))),
      note(explain(message)),
      message.state === "failed" &&
        offeredIf(() => may("retry", message.role), guarded(button("Retry", retry, "small.acts"))),
    ];
  },
  draft: (draft, session) => [
    isFragment(draft, session) && note("A part may be missing until this answer is whole"),
    formatted(draft),
  ],
  commentary: (entry) => [formatted(entry)],
  superseded: (entry) => [formatted(entry), note("Overtaken or cut off, so not the reply")],
  reply: (reply, session) => [
    ...answered(reply),
    formatted(reply),
    h("div.under", {},
      copyButton(reply.text, "Copy answer"),
      h("p.quiet", {},
        time(reply.at), reply.answers.length > 1 && ` · One answer to ${reply.answers.length} messages`),
      undoneMark(reply, session)),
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
  command(command) {
    const { id, text, reply } = command;
    if (id.startsWith(MODE_SWITCH)) return [byline(command), words(capital(reply.split("\n")[0]))];
    return [byline(command), h("code", {}, text), words(reply)];
  },
  notice: ({ text }) => [words(readable(text))],
  undo: (undo) => [byline(undo), words(undo.text)],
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
  h(`li.${entry.kind}.${isUndone(entry, session) ? "undone" : ""}`, {},
    views[entry.kind](entry, session));

/** @type {(entry: Item, session: Session) => string} All that an entry's view depends on. */
export const entryVersion = (entry, session) => [
  entry.version, entry.request?.version, isFragment(entry, session), isUndone(entry, session), today(),
].join();
