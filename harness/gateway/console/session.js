// The session on show: its events, its status, and the part of its chat that is drawn.

import { at } from "./api.js";
import { app, attempt, complain, redraw } from "./app.js";
import { Completion } from "./completion.js";
import { confirmSend, holdSends } from "./sends.js";
import { afterStop } from "./stop.js";
import { Story } from "./story.js";

const PAGE = 50;
const MAX_DRAWN = 200;
const LULL_MS = 80;
const FRESH_S = 5;

let opened = 0;

export class Session {
  /** Tells two visits to one key apart. */
  number = ++opened;
  story = new Story();
  /** @type {import("./types").Status} */
  status = { state: "idle", approvals: [], waiting: [], subagents: [], background: [] };
  /** @type {"connecting" | "loading" | "live"} */
  link = "connecting";
  wasBroken = false;
  /** @type {string | null | undefined} The run that was going when the stream opened. */
  joinedRun;
  /** @type {import("./types").Episode | undefined} The one on show, unless that is the newest. */
  episode;
  /** @type {{channel?: string} | undefined} That of the latest message from a chat product. */
  route;
  completion = new Completion(this);
  #count = PAGE;
  /** @type {import("./types").Item | undefined} The last that is drawn, unless it is the newest. */
  #last;
  #leave = new AbortController();
  #lull = 0;
  #stale = false;
  #refreshing = false;

  /** @param {string} key */
  constructor(key) {
    this.key = key;
    app.api.follow(key, this.#leave.signal, {
      onEvent: (event) => this.#hear(event),
      onOpen: () => {
        if (this.wasBroken) complain("");
        this.link = "loading";
        this.joinedRun = undefined;
        this.#awaitLull();
        this.refresh();
      },
      onBreak: (error) => this.#break(error),
    });
  }

  close() {
    this.#leave.abort();
  }

  /**
   * Make a call that changes the session: after a stop that is on its way, and before any message
   * that is typed later.
   * @type {(call: () => Promise<any>) => Promise<any>}
   */
  inTurn(call) {
    return holdSends(this.key, afterStop(this.key).then(call));
  }

  /** @type {(method: string, path: string, body?: object) => Promise<any>} */
  async act(method, path, body) {
    const answer = await this.inTurn(() => attempt(method, at(this.key, path), body));
    this.refresh();
    return answer;
  }

  /** One request at a time, and one more if anything has happened meanwhile. */
  async refresh() {
    this.#stale = true;
    if (this.#refreshing) return;
    this.#refreshing = true;
    while (this.#stale && !this.#leave.signal.aborted) {
      this.#stale = false;
      const connected = this.link !== "connecting";
      const status = await app.api.call("GET", at(this.key, "status")).catch(() => null);
      if (!status) continue;
      this.status = status;
      if (connected && this.joinedRun === undefined) this.joinedRun = status.run;
      redraw();
    }
    this.#refreshing = false;
  }

  /** The entries to draw, and whether there are more before and after them. */
  page() {
    const { entries } = this.story;
    const end = this.#last ? entries.indexOf(this.#last) + 1 : entries.length;
    const start = Math.max(0, end - this.#count);
    return { entries: entries.slice(start, end), earlier: start > 0, later: end < entries.length };
  }

  showEarlier() {
    const { entries } = this.page();
    if (this.#count < MAX_DRAWN) this.#count += PAGE;
    else this.#last = entries.at(-PAGE - 1);
    redraw();
  }

  showLater() {
    const { entries } = this.story;
    if (this.#last) this.#last = entries[entries.indexOf(this.#last) + PAGE];
    redraw();
  }

  showNewest() {
    this.#last = undefined;
    redraw();
  }

  #hear(event) {
    this.story.apply(event);
    if (event.type === "receipt" && event.state !== "rejected") confirmSend(event.id);
    if (event.type === "receipt" && (event.route?.channel || event.route?.to)) this.route = event.route;
    const isOld = event.at && event.at < app.api.now() - FRESH_S;
    if (this.link === "loading" && isOld) return this.#awaitLull();
    if (event.seq) this.refresh();
    redraw();
  }

  /** The stored events come in one burst. To draw each would only slow that down. */
  #awaitLull() {
    clearTimeout(this.#lull);
    this.#lull = setTimeout(() => {
      this.link = "live";
      redraw();
    }, LULL_MS);
  }

  #break(error) {
    clearTimeout(this.#lull);
    this.link = "connecting";
    this.wasBroken = true;
    this.story.markBreak();
    if (error?.code === "events_missed") {
      this.story = new Story();
      this.completion = new Completion(this);
      this.#last = undefined;
    } else if (error?.code) complain(error.message);
    redraw();
  }
}
