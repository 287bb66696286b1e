// Folds one session's events into the entries of its chat. It touches neither the page nor a clock.
//
// Deltas are not stored, so they never decide the order, which a reload would then change. A text
// of the model's stands where its writing began: after the run's last step, and so above whatever
// people have sent since.

import { Episodes } from "./episodes.js";
import { change, item, settled } from "./items.js";

/** @import { Item } from "./types" */

const HOLE = " … ";
const STEPS = [
  "run.started", "run.ended", "tool.started", "tool.ended", "approval.resolved",
  "commentary", "reply", "reply.superseded",
];

/** A message is seen when the model begins to write with it in view. */
const isStep = ({ type, state }) => STEPS.includes(type) || (type === "receipt" && state === "seen");

export class Story {
  /** @type {Item[]} */
  entries = [];
  episodes = new Episodes();
  /** @type {Map<string, Item>} */
  messages = new Map();
  /** @type {Map<string, Item>} */
  requests = new Map();
  /** @type {Set<string>} The ids of the runs that were taken back. */
  undone = new Set();
  firstSeq = Infinity;
  latestAt = 0;
  /** @type {Item | undefined} */
  draft;
  /** @type {{id: string, kind: string, after?: Item} | undefined} `after` was last when it began. */
  #run;
  /** @type {Item | undefined} */
  #plan;
  /** @type {Item | undefined} */
  #changes;
  /** @type {Item | undefined} The first thing that people have sent since the run's last step. */
  #sentSinceStep;
  /** @type {Map<string, Item>} */
  #tools = new Map();
  #unsettled = new Set();
  #asking = new Set();
  #heardText = false;

  apply(event) {
    if (event.seq && event.seq < this.firstSeq) {
      this.firstSeq = event.seq;
      // On a slow connection the history can come before the events that tell the same.
      this.entries = this.entries.filter((entry) => !entry.past || entry.seq < event.seq);
    }
    this.latestAt = Math.max(this.latestAt, event.at ?? 0);
    this.#handlers[event.type]?.(event);
    if (isStep(event)) this.#sentSinceStep = undefined;
    this.episodes.apply(event, this.#unsettled.size > 0);
  }

  /** Deltas are not stored, so the text that is streaming will have a hole until it is whole. */
  markBreak() {
    const { draft } = this;
    this.#heardText = false;
    if (draft && !draft.text.endsWith(HOLE)) change(draft, { text: draft.text + HOLE, hole: true });
  }

  /** @param {{kind: string, [field: string]: unknown}} fields */
  add(fields) {
    const entry = item({ run: this.#run?.id, ...fields });
    this.entries.push(entry);
    if (entry.kind === "message" || entry.kind === "command") this.#sentSinceStep ??= entry;
    return entry;
  }

  /** @param {Item[]} past Messages and replies, of which those without an event go first. */
  addPast(past) {
    const older = past.filter((each) => each.seq < this.firstSeq && !this.messages.has(each.id));
    this.entries = [...older, ...this.entries];
    const byId = new Map(older.map((each) => [each.id, each]));
    for (const entry of older) {
      if (entry.kind === "undo") this.undone.add(entry.run);
      if (entry.kind === "reply") this.#nameMessages(entry, byId);
    }
  }

  #handlers = {
    receipt: (event) => this.#receipt(event),
    delivery: ({ messages }) => {
      for (const message of messages.map((id) => this.messages.get(id))) {
        if (message) change(message, { work: this.#run?.kind, run: this.#run?.id });
      }
    },
    "message.outside": ({ id, seq, at, text }) => {
      this.add({ kind: "message", id, seq, at, text, state: "handled", steps: [], whole: true });
    },
    "run.started": ({ kind, run }) => {
      this.#run = { id: run, kind, after: this.entries.at(-1) };
    },
    "run.ended": (event) => this.#endRun(event),
    "text.delta": ({ text }) => {
      this.draft ??= this.#placeText(item({ kind: "draft", text: "", firstHeard: !this.#heardText }));
      this.#heardText = true;
      change(this.draft, { text: this.draft.text + text });
    },
    commentary: ({ text }) => this.#say({ kind: "commentary", text }),
    "reply.superseded": ({ text }) => this.#say({ kind: "superseded", text }),
    reply: ({ text, messages, at }) => {
      const answers = messages.map(({ id }) => id);
      this.#nameMessages(this.#say({ kind: "reply", text, answers, at }), this.messages);
    },
    "tool.started": ({ call, name, detail, at }) => {
      this.#tools.set(call, this.add({ kind: "tool", call, name, detail, at }));
    },
    "tool.ended": ({ call, status, output, at }) => {
      const tool = this.#tools.get(call);
      if (tool) change(tool, { status, output, seconds: at - tool.at });
      this.#tools.delete(call);
    },
    "approval.requested": ({ request_id, kind, summary, detail, questions, at }) => {
      const tool = this.#toolThatAsks(detail);
      if (tool) {
        change(tool, { waits: true });
        this.episodes.pauseTool(tool.call, at);
      }
      const fields = { kind: "request", about: kind, summary, detail, questions, tool };
      this.requests.set(request_id, this.add(fields));
      this.#asking.add(request_id);
    },
    "approval.resolved": ({ request_id, outcome, by, answers, for_session, at }) => {
      const request = this.requests.get(request_id);
      if (request) change(request, { outcome, by, answers, for_session });
      const tool = request?.tool;
      if (tool) change(tool, { waits: false });
      if (tool && !tool.status && outcome !== "withdrawn") this.episodes.startTool({ ...tool, at });
      this.#asking.delete(request_id);
    },
    plan: ({ steps }) => {
      this.#plan = change(this.#plan ?? this.add({ kind: "plan" }), { steps });
    },
    diff: ({ diff }) => {
      this.#changes = change(this.#changes ?? this.add({ kind: "changes" }), { patch: diff });
    },
    attachment: ({ id, name, media_type, size }) => {
      this.add({ kind: "attachment", id, name, media_type, size });
    },
    notice: ({ code, text, run, at }) => {
      if (code === "undone") return this.#undo(run, text, at);
      this.#dropUndoToldBy(text);
      const last = this.entries.at(-1);
      if (last?.kind === "ending" && text.includes(last.reason)) change(last, { told: true });
      this.add({ kind: "notice", text });
    },
  };

  #undo(run, text, at) {
    this.add({ kind: "undo", text, at });
    if (!run) return; // 0.2.0 did not name it.
    this.undone.add(run);
    this.episodes.markUndone(run);
  }

  /** @param {string | null} report An undo's whole report begins with the same line. */
  #dropUndoToldBy(report) {
    const last = this.entries.at(-1);
    if (last?.kind === "undo" && report?.startsWith(last.text)) this.entries.pop();
  }

  /** A request does not name its call. It is the one that it quotes, or that has just begun. */
  #toolThatAsks(detail) {
    const open = [...this.#tools.values()].filter((tool) => !tool.waits);
    const quoted = open.findLast((tool) => tool.detail && detail.includes(tool.detail));
    const newest = this.entries.findLast((entry) => entry.kind !== "message");
    return quoted ?? open.find((tool) => tool === newest);
  }

  #receipt({ id, seq, state, via, fallback, code, reason, reply, preview, sender, role, at, ...rest }) {
    if (state === "handled") {
      this.#dropUndoToldBy(reply);
      return this.add({ kind: "command", id, at, sender, role, text: preview, reply });
    }
    // That is how a send is withdrawn, which shows as an item of its own.
    if (code === "empty" && id.startsWith("console-")) return;
    let message = this.messages.get(id);
    if (!message) {
      const fields = { id, seq, at, sender, role, during: this.#doing(), run: null, steps: [] };
      message = this.add({ kind: "message", ...fields });
      this.episodes.addMessage(message, at);
      this.messages.set(id, message);
    }
    // A receipt that is `queued` again may tell of an edit.
    if (state === "queued" || !message.state) change(message, { text: preview, whole: undefined });
    if (message.state !== state) message.steps.push({ state, at });
    const { edited_by, editor_role, work } = rest;
    if (work) change(message, { work });
    change(message, { state, via, fallback, reason, edited_by, editor_role });
    if (settled(message)) this.#unsettled.delete(id);
    else this.#unsettled.add(id);
  }

  #doing() {
    if (this.#asking.size) return "request";
    if (this.#tools.size) return "tool";
    return this.#run && (this.draft ? "draft" : this.#run.kind);
  }

  #endRun({ run, status, reason }) {
    for (const tool of this.#tools.values()) change(tool, { status: "cancelled" });
    this.#tools.clear();
    if (this.draft) this.#say({ kind: "superseded" });
    // The run that a recovery looked into has had its notice.
    if (status !== "completed" && this.#run?.kind !== "recover") {
      this.#addEnding(this.#run?.id ?? run, status, reason);
    }
    this.#run = undefined;
    this.#plan = undefined;
    this.#changes = undefined;
  }

  /** It stands under the run that it ends, and is the one place that gives the reason. */
  #addEnding(run, status, reason) {
    const own = this.entries.filter((entry) => entry.run === run);
    for (const entry of own) if (entry.kind === "message") change(entry, { told: reason });
    const told = own.some((entry) => entry.kind === "notice" && entry.text.includes(reason));
    // A message that has waited stands above what the runs before its own have said.
    const above = own.length ? [own.at(-1), this.#run?.after] : this.entries.slice(-1);
    const place = this.entries.findLastIndex((entry) => above.includes(entry)) + 1;
    this.entries.splice(place, 0, item({ kind: "ending", status, reason, told }));
  }

  #say(fields) {
    const entry = this.#placeText(this.draft ?? item({}));
    this.draft = undefined;
    return change(entry, fields);
  }

  /** @param {Item} entry */
  #placeText(entry) {
    const { entries } = this;
    if (entry === this.draft) entries.splice(entries.lastIndexOf(entry), 1);
    const below = this.#sentSinceStep;
    entries.splice(below ? entries.lastIndexOf(below) : entries.length, 0, entry);
    return change(entry, { run: this.#run?.id });
  }

  /**
   * A reply names its messages if they have waited for it, or if another one stands in between.
   * @type {(reply: Item, byId: Map<string, Item>) => void}
   */
  #nameMessages(reply, byId) {
    const messages = reply.answers.flatMap((id) => byId.get(id) ?? []);
    let above = this.entries.lastIndexOf(reply);
    while (above > 0 && this.entries[above].kind !== "message") above--;
    const hasWaited = messages.some(({ via }) => via === "followup" || via === "collect");
    if (hasWaited || !messages.includes(this.entries[above])) change(reply, { named: messages });
  }
}
