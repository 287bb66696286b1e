// Fetches what events lack: whole messages, the history before the oldest event, and Markdown.

import { at } from "./api.js";
import { app, redraw } from "./app.js";
import { change, item } from "./items.js";

/** @import { Item } from "./types" */

const MAX_TEXTS = 100;
const MAX_MARKDOWN_CHARS = 200_000;
const RETRY_MS = 2000;
/** A draft is parsed whole each time, so the longer it is, the less often. */
const DRAFT_PAUSE_MS = 150;
const DRAFT_CHARS_PER_MS = 25;
const MARKDOWN = ["reply", "commentary", "superseded", "draft"];

export class Completion {
  #session;
  #busy = false;
  #hasPast = false;

  /** @param {import("./session.js").Session} session */
  constructor(session) {
    this.#session = session;
  }

  /** @param {{entries: Item[], earlier: boolean}} page What is drawn. */
  async fill({ entries, earlier }) {
    if (this.#busy) return;
    const texts = entries.filter(needsParsing);
    const cut = entries.filter((entry) => entry.kind === "message" && entry.whole === undefined);
    const needsPast = !earlier && !this.#hasPast;
    if (!texts.length && !cut.length && !needsPast) return;
    this.#busy = true;
    try {
      if (texts.length) await parse(texts);
      if (cut.length) await this.#completeMessages(cut);
      if (needsPast) await this.#addPast();
    } catch {
      // The header already says that the server cannot be reached.
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
    this.#busy = false;
    redraw();
  }

  async #history(after, limit) {
    const path = at(this.#session.key, `history?after=${after}&limit=${limit}`);
    return (await app.api.call("GET", path)).items;
  }

  /** @param {Item[]} messages */
  async #completeMessages(messages) {
    const versions = messages.map((message) => message.version);
    const items = await this.#history(messages[0].seq - 1, 2 * messages.length);
    messages.forEach((message, n) => {
      if (message.version !== versions[n]) return;
      const found = items.find((each) => each.id === message.id);
      const onLaterPage = n > 0 && items.at(-1)?.seq < message.seq;
      if (found) {
        const { text, files, images, context } = found;
        change(message, { text, files, images, context, whole: true });
      } else if (!onLaterPage) change(message, { whole: false });
    });
  }

  /** Events are pruned sooner than the history is, and a fork has none of its source's. */
  async #addPast() {
    const { story } = this.#session;
    const past = [];
    let page = await this.#history(0, 1);
    while (page.length && page[0].seq < story.firstSeq) {
      past.push(...page);
      page = await this.#history(page.at(-1).seq, 200);
    }
    this.#hasPast = true;
    story.addPast(past.map((each) => item({ ...each, steps: [], whole: true, past: true })));
  }
}

/** @param {Item} entry */
function needsParsing({ kind, text, parsed, parsedAt = -Infinity }) {
  if (!MARKDOWN.includes(kind) || text === parsed) return false;
  const pause = DRAFT_PAUSE_MS + text.length / DRAFT_CHARS_PER_MS;
  return kind !== "draft" || performance.now() - parsedAt > pause;
}

/** @param {Item[]} entries As many as fit into one request get their `tree`, the newest first. */
async function parse(entries) {
  const batch = [];
  let room = MAX_MARKDOWN_CHARS;
  for (const entry of entries.slice(-MAX_TEXTS).reverse()) {
    if (entry.text.length > MAX_MARKDOWN_CHARS) change(entry, { tree: null, parsed: entry.text });
    else if (entry.text.length <= room) {
      room -= entry.text.length;
      batch.push(entry);
    }
  }
  if (!batch.length) return;
  const texts = batch.map((entry) => entry.text);
  const { trees } = await app.api.call("POST", "v1/markdown", { texts });
  for (const [n, entry] of batch.entries()) {
    change(entry, { tree: trees[n], parsed: texts[n], parsedAt: performance.now() });
  }
}
