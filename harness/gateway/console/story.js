// Folds one session's events into the entries of its chat. It touches neither the page nor a clock.

import { Episodes } from "./episodes.js";
import { change, item, settled } from "./items.js";

/** @import { Item } from "./types" */

const HOLE = " … ";

export class Story {
  /** @type {Item[]} */
  entries = [];
  episodes = new Episodes();
  /** @type {Map<string, Item>} */
  messages = new Map();
  /** @type {Map<string, Item>} */
  requests = new Map();
  firstSeq = Infinity;
  /** @type {Item | undefined} */
  draft;
  /** @type {{id: string, kind: string} | undefined} */
  #run;
  /** @type {Item | undefined} */
  #plan;
  /** @type {Item | undefined} */
  #changes;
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
    this.#handlers[event.type]?.(event);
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
    return entry;
  }

  /** @param {Item[]} past Messages and replies, of which those without an event go first. */
  addPast(past) {
    const older = past.filter((each) => each.seq < this.firstSeq && !this.messages.has(each.id));
    this.entries = [...older, ...this.entries];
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
      this.#run = { id: run, kind };
    },
    "run.ended": (event) => this.#endRun(event),
    "text.delta": ({ text }) => {
      this.draft ??= this.add({ kind: "draft", text: "", firstHeard: !this.#heardText });
      this.#heardText = true;
      change(this.draft, { text: this.draft.text + text });
    },
    commentary: ({ text }) => this.#say({ kind: "commentary", text }),
    "reply.superseded": ({ text }) => this.#say({ kind: "superseded", text }),
    reply: ({ text, messages }) => this.#say({ kind: "reply", text, answers: messages.length }),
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
    notice: ({ code, text }) => {
      // It marks the history. A command's reply or another notice tells the same at greater length.
      if (code === "undone") return;
      const last = this.entries.at(-1);
      if (last?.kind === "ending" && text.includes(last.reason)) change(last, { told: true });
      this.add({ kind: "notice", text });
    },
  };

  /** A request does not name its call. It is the one that it quotes, or that has just begun. */
  #toolThatAsks(detail) {
    const open = [...this.#tools.values()].filter((tool) => !tool.waits);
    const quoted = open.findLast((tool) => tool.detail && detail.includes(tool.detail));
    const newest = this.entries.findLast((entry) => entry.kind !== "message");
    return quoted ?? open.find((tool) => tool === newest);
  }

  #receipt({ id, seq, state, via, fallback, code, reason, reply, preview, sender, role, at, ...edit }) {
    if (state === "handled") return this.add({ kind: "command", id, text: preview, reply });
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
    const { edited_by, editor_role } = edit;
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
    const place = this.entries.lastIndexOf(own[own.length - 1]) + 1 || this.entries.length;
    this.entries.splice(place, 0, item({ kind: "ending", status, reason, told }));
  }

  #say(fields) {
    change(this.draft ?? this.add({ kind: "draft" }), fields);
    this.draft = undefined;
  }
}
