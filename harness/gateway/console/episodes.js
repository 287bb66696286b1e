// Folds one session's events into spans of time, for the timeline.
//
// An episode lasts from a message to an idle session until the session is idle again. It holds
// the messages, and the spans: runs, the model's work, tools, requests and outages.
//
// The model counts as working whenever a run waits for neither a tool nor a person. After a crash,
// all work ends at the last event.

import { change, item } from "./items.js";
import { Scale } from "./scale.js";
import { toolLabel } from "./words.js";

/** @import { Episode, Item } from "./types" */

const MAX_PER_EPISODE = 200;
const HOST_ENDED = "the host ended during the run";

/** @type {(list: Item[], added: Item) => Item} */
function keep(list, added) {
  if (list.push(added) > MAX_PER_EPISODE) list.shift();
  return added;
}

export class Episodes {
  /** @type {Episode[]} */
  all = [];
  /** @type {Episode | undefined} */
  #open;
  /** @type {Item | undefined} */
  #run;
  /** @type {Item | undefined} */
  #model;
  /** @type {Map<string, Item>} Tools and requests. */
  #waits = new Map();
  #lastSignOfLife = 0;

  /** @type {(message: Item, at: number) => void} */
  addMessage(message, at) {
    keep(this.#enter(at).messages, message);
  }

  /** @param {Record<string, any>} tool */
  startTool({ call, name, detail, at }) {
    const taken = [...this.#waits.values()].map((span) => span.row);
    const row = [0, 1, 2].find((number) => !taken.includes(number)) ?? 3;
    const span = item({ from: at, label: toolLabel(name, detail), row });
    this.#waits.set(call, keep(this.#enter(at).tools, span));
  }

  /**
   * A tool does no work while it waits for a decision.
   * @type {(call: string, at: number) => void}
   */
  pauseTool(call, at) {
    this.#close(call, at, "asked");
  }

  /** @param {string} id */
  markUndone(id) {
    const run = this.all.flatMap((episode) => episode.runs).find((each) => each.id === id);
    if (run) change(run, { undone: true });
  }

  /** @param {boolean} unsettled Whether any message is. */
  apply(event, unsettled) {
    if (!event.at) return;
    this.#handlers[event.type]?.(event);
    // A restart announces the end of the requests before it announces that of the run.
    if (event.outcome !== "withdrawn") this.#lastSignOfLife = event.at;
    if (this.#open) this.#advance(this.#open, event.at, unsettled);
  }

  #handlers = {
    "run.started": ({ run, kind, at }) => {
      const episode = this.#enter(at);
      this.#run = keep(episode.runs, item({ id: run, from: at, kind, number: ++episode.runCount }));
    },
    "run.ended": ({ status, reason, at }) => {
      for (const id of this.#waits.keys()) this.#close(id, at, "cancelled");
      if (this.#run) change(this.#run, { to: at, status, reason });
      this.#run = undefined;
      if (reason === HOST_ENDED && this.#open) this.#markOutage(this.#open, at);
    },
    reply: () => this.#model && change(this.#model, { label: "Answer" }),
    "tool.started": (event) => this.startTool(event),
    "tool.ended": ({ call, status, at }) => this.#close(call, at, status),
    "approval.requested": ({ request_id, summary, at }) => {
      const span = item({ from: at, label: summary });
      this.#waits.set(request_id, keep(this.#enter(at).requests, span));
    },
    "approval.resolved": ({ request_id, outcome, at }) => this.#close(request_id, at, outcome),
  };

  /** When the server ended is not known, so no work is drawn past its last event. */
  #markOutage(episode, at) {
    const from = this.#lastSignOfLife;
    this.#model = undefined;
    episode.model = episode.model.filter((span) => span.from <= from);
    for (const span of [...episode.runs, ...episode.model, ...episode.tools, ...episode.requests]) {
      if ((span.to ?? at) > from) change(span, { to: from });
    }
    keep(episode.outages, item({ from, to: at, label: "No news" }));
  }

  #close(id, at, status) {
    const span = this.#waits.get(id);
    if (span) change(span, { to: at, status });
    this.#waits.delete(id);
  }

  /** @param {number} from */
  #enter(from) {
    if (!this.#open) {
      const lists = { messages: [], runs: [], model: [], tools: [], requests: [], outages: [] };
      this.#open = { from, latest: from, runCount: 0, scale: new Scale(from), ...lists };
      this.all.push(this.#open);
    }
    return this.#open;
  }

  /**
   * The model counts as working whenever a run waits for neither a tool nor a person.
   * @type {(episode: Episode, at: number, unsettled: boolean) => void}
   */
  #advance(episode, at, unsettled) {
    if (this.#run && !this.#waits.size) this.#model ??= keep(episode.model, item({ from: at }));
    else if (this.#model) {
      change(this.#model, { to: at });
      this.#model = undefined;
    }
    episode.scale.add(at);
    episode.latest = at;
    if (!this.#run && !this.#waits.size && !unsettled) {
      episode.to = at;
      this.#open = undefined;
    }
  }
}
