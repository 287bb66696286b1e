// The rows of the timeline. Each shape carries its places as CSS variables, in the units of the
// episode's scale, so the passing of time only changes `--now` and `--span`.

import { $, exact, h } from "./dom.js";
import { settled } from "./items.js";
import { TOOL_STATUSES } from "./wording.js";
import {
  capital, duration, moment, readable, textOf, toneOf, untilSeen, viaOf, who, whyNoSteer,
} from "./words.js";

/** @import { Episode, Item } from "./types" */

const PHASES = ["queued", "sent", "seen"];
const RUNS = { review: "Review", compact: "Compaction", recover: "Recovery" };
const SIGNS = { completed: "✓", failed: "✕", interrupted: "■" };
const OUTAGE = "No news until the server started again";

/** @type {(name: string, episode: Episode, span: any, text?: string) => HTMLElement} */
export function shape(name, { scale }, { from, to }, text) {
  const end = to === undefined ? "var(--now)" : scale.place(to);
  return h(`i.${name}`, { "--from": scale.place(from), "--to": end }, text && h("span", {}, text));
}

/** @type {(title: string, lines: string[]) => void} */
function tell(title, lines) {
  $("detail").replaceChildren(h("strong", {}, title), ...lines.map((line) => h("p", {}, line)));
}

/** A tap anywhere on the row, or its button, tells all that it holds. */
function row(name, label, shapes, onclick) {
  const button = h("button.label", { type: "button" }, label);
  return h(`div.row.${name}`, { onclick }, button, h("div.track", { ariaHidden: "true" }, shapes));
}

/** @type {(episode: Episode, message: Item) => HTMLElement} */
function messageRow(episode, message) {
  const { steps, state, via, reason } = message;
  const mark = (name, at, text) => shape(`mark.${name}`, episode, { from: at, to: at }, text);
  const shapes = steps.flatMap(({ state, at }, n) => PHASES.includes(state)
    ? [shape(`bar.${state}`, episode, { from: at, to: steps[n + 1]?.at })]
    : []);
  shapes.push(mark("arrived", steps[0].at));
  const wait = untilSeen(message);
  if (wait !== undefined) {
    if (via === "steer") shapes.push(mark("joins", steps[0].at + wait));
    shapes.push(mark("seen", steps[0].at + wait));
  }
  if (settled(message)) {
    shapes.push(mark(`outcome.${toneOf(message)}`, steps.at(-1).at, state === "answered" ? "✓" : "✕"));
  }
  const way = toneOf(message) === "bad" ? undefined : viaOf(message);
  const label = [
    h("bdi", {}, textOf(message).slice(0, 100)),
    h(`span.via.${way ? via : ""}`, {}, way ?? capital(state)),
  ];
  const title = [who(message), textOf(message).slice(0, 200)].filter(Boolean).join(": ");
  const lines = steps.map((step) => `${moment(step.at)} ${capital(step.state)}`);
  if (message.fallback) lines.push(whyNoSteer(message));
  if (reason) lines.push(capital(readable(reason)));
  const arrival = shapes.find((node) => node.matches(".arrived"));
  return row(`of-message.${via ?? ""}`, label, shapes, () => {
    tell(title, lines);
    arrival?.scrollIntoView({ block: "nearest", inline: "center" });
  });
}

/** @param {Item} run */
function runName({ kind, number, undone }) {
  const name = RUNS[kind] ?? `Run ${number}`;
  return undone ? `${name}, undone` : name;
}

/** @type {(span: Item, text: string) => string} */
function describe({ from, to, status, reason }, text) {
  const took = to === undefined ? "still going" : duration(to - from);
  const parts = [text, TOOL_STATUSES[status] ?? status, took, reason && readable(reason)];
  return `${moment(from)} ${parts.filter(Boolean).join(" · ")}`;
}

/** @param {Episode} episode What did not end well, in words. */
export function troubles({ runs, outages, messages }) {
  const ended = runs.filter((run) => run.status && run.status !== "completed");
  const own = (message) => message.reason && !ended.some((run) => run.reason === message.reason);
  const quoted = (message) => `“${textOf(message).slice(0, 40)}”`;
  return [
    ...ended.map((run) => `${SIGNS[run.status]} ${describe(run, runName(run))}`),
    ...outages.map((span) => `⋯ ${describe(span, OUTAGE)}`),
    ...messages.filter((message) => toneOf(message) === "bad" && own(message)).map((message) =>
      `✕ ${quoted(message)} · ${message.state} · ${readable(message.reason)}`),
    ...messages.filter(whyNoSteer).map((message) => `↷ ${quoted(message)} · ${whyNoSteer(message)}`),
  ];
}

/** @param {Episode} episode */
export function rowsOf(episode) {
  const { runs, model, tools, requests, outages, messages } = episode;
  const labelOf = (span) => exact(span.label ?? "");
  const lane = (label, name, spans, textOfSpan = labelOf) => {
    const lineOf = (span) => describe(span, textOfSpan(span));
    const bar = (span) => {
      const sign = name === "run" || span.status === "failed" ? SIGNS[span.status] : "";
      const text = [sign, textOfSpan(span)].filter(Boolean).join(" ");
      const node = shape(`bar.${name}.${span.status ?? ""}`, episode, span, text);
      node.onclick = (event) => {
        event.stopPropagation();
        tell(label, [lineOf(span)]);
      };
      return node;
    };
    const build = () => row("of-agent", label, spans.map(bar), () => tell(label, spans.map(lineOf)));
    const version = spans.map((span) => `${span.key}.${span.version}`).join();
    return spans.length ? [{ key: label, version, build }] : [];
  };
  const toolLane = (n) =>
    lane(n ? `Tools ${n + 1}` : "Tools", "work", tools.filter((tool) => tool.row === n));
  return [
    ...lane("Runs", "run", runs, runName),
    ...lane("Model", "model", model),
    ...[0, 1, 2, 3].flatMap(toolLane),
    ...lane("Requests", "asking", requests),
    ...lane("Server", "outage", outages),
    ...messages.map((message) => ({ ...message, build: () => messageRow(episode, message) })),
  ];
}
