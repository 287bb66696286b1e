// Folds one session's events into what the page shows. It touches neither the page nor a clock.
//
// An episode lasts from a message to an idle session until the session is idle again. It holds
// the messages, and spans of time: runs, the model's work, tools and requests.

const MAX_ENTRIES = 400;
const MAX_EPISODES = 100;
const MAX_PER_EPISODE = 200;
const HOLE = " … ";
const UNSETTLED = ["queued", "sent", "seen"];

let ids = 0;

function keep(list, fields, limit = MAX_PER_EPISODE) {
  const item = { key: ++ids, ...fields };
  if (list.push(item) > limit) list.shift();
  return item;
}

/** A new key makes the page draw it again. */
function change(item, fields) {
  return Object.assign(item, fields, { key: ++ids });
}

export const settled = (message) => !UNSETTLED.includes(message.state);

export class Story {
  entries = [];
  episodes = [];
  #episode = null;
  #run = null;
  #model = null;
  #draft = null;
  #plan = null;
  #messages = new Map();
  #tools = new Map();
  #requests = new Map();

  apply(event) {
    this.#handlers[event.type]?.(event);
    if (event.at && this.#episode) this.#advance(event.at);
  }

  /** Deltas are not stored, so the text that is streaming will have a hole until it is whole. */
  markBreak() {
    const draft = this.#draft;
    if (draft && !draft.text.endsWith(HOLE)) change(draft, { text: draft.text + HOLE });
  }

  #handlers = {
    receipt: (event) => this.#receipt(event),
    delivery: ({ messages }) => {
      for (const message of messages.map((id) => this.#messages.get(id))) {
        if (message) change(message, { work: this.#run?.label });
      }
    },
    "run.started": ({ kind, at }) => {
      const episode = this.#enter(at);
      this.#run = keep(episode.runs, { from: at, label: kind, number: ++episode.runCount });
    },
    "run.ended": (event) => this.#endRun(event),
    "text.delta": ({ text }) => {
      this.#draft ??= this.#add({ kind: "draft", text: "" });
      change(this.#draft, { text: this.#draft.text + text });
    },
    commentary: ({ text }) => this.#say({ kind: "commentary", text }),
    "reply.superseded": ({ text }) => this.#say({ kind: "superseded", text }),
    reply: ({ text, messages }) => {
      this.#say({ kind: "reply", text, answers: messages.length });
      if (this.#model) change(this.#model, { label: "Answer" });
    },
    "tool.started": ({ call, name, detail, at }) => {
      const taken = [...this.#tools.values()].map((tool) => tool.span.row);
      const row = [0, 1, 2].find((number) => !taken.includes(number)) ?? 3;
      const span = keep(this.#enter(at).tools, { from: at, label: detail || name, row });
      this.#tools.set(call, { span, entry: this.#add({ kind: "tool", name, detail }) });
    },
    "tool.ended": ({ call, status, output, at }) => {
      this.#close(this.#tools, call, at, { status, output });
    },
    "approval.requested": ({ request_id, summary, at }) => {
      const span = keep(this.#enter(at).requests, { from: at, label: summary });
      this.#requests.set(request_id, { span, entry: { kind: "request", summary } });
    },
    "approval.resolved": ({ request_id, outcome, at }) => {
      const entry = this.#close(this.#requests, request_id, at, { status: outcome });
      if (entry) this.#add(entry);
    },
    plan: ({ steps }) => {
      this.#plan = change(this.#plan ?? this.#add({ kind: "plan" }), { steps });
    },
    notice: ({ text }) => this.#add({ kind: "notice", text }),
  };

  #receipt({ id, state, via, fallback, reason, reply, preview, sender, at }) {
    if (state === "handled") return this.#add({ kind: "command", id, text: preview, reply });
    let message = this.#messages.get(id);
    if (!message) {
      const during = this.#doing();
      message = this.#add({ kind: "message", text: preview, sender, during, steps: [] });
      const { messages } = this.#enter(at);
      if (messages.push(message) > MAX_PER_EPISODE) messages.shift();
      this.#messages.set(id, message);
    }
    if (message.state !== state) message.steps.push({ state, at });
    change(message, { state, via, fallback, reason });
    if (settled(message)) this.#messages.delete(id);
  }

  #doing() {
    if (this.#requests.size) return "request";
    if (this.#tools.size) return "tool";
    return this.#run && (this.#draft ? "draft" : this.#run.label);
  }

  #endRun({ status, reason, at }) {
    for (const open of [this.#tools, this.#requests]) {
      for (const id of open.keys()) this.#close(open, id, at, { status: "cancelled" });
    }
    if (this.#draft) this.#say({ kind: "superseded" });
    // The run that a recovery looked into has had its notice.
    if (status !== "completed" && this.#run?.label !== "recover") {
      const text = `The run ${status === "failed" ? "failed" : "was interrupted"}`;
      this.#add({ kind: "notice", text: reason ? `${text}: ${reason}` : text });
    }
    if (this.#run) change(this.#run, { to: at });
    this.#run = this.#plan = null;
  }

  #close(open, id, at, fields) {
    const item = open.get(id);
    if (!item) return;
    open.delete(id);
    change(item.span, { to: at, status: fields.status });
    return change(item.entry, { ...fields, seconds: at - item.span.from });
  }

  #say(fields) {
    change(this.#draft ?? this.#add({}), fields);
    this.#draft = null;
  }

  #add(fields) {
    return keep(this.entries, fields, MAX_ENTRIES);
  }

  #enter(from) {
    const lists = { messages: [], runs: [], model: [], tools: [], requests: [] };
    this.#episode ??= keep(this.episodes, { from, runCount: 0, ...lists }, MAX_EPISODES);
    return this.#episode;
  }

  /** The model counts as working whenever a run waits for neither a tool nor a person. */
  #advance(at) {
    const working = this.#run && !this.#tools.size && !this.#requests.size;
    if (working) this.#model ??= keep(this.#episode.model, { from: at });
    else if (this.#model) {
      change(this.#model, { to: at });
      this.#model = null;
    }
    this.#episode.latest = at;
    if (!this.#run && !this.#messages.size) {
      this.#episode.to = at;
      this.#episode = null;
    }
  }
}
