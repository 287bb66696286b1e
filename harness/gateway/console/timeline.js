// One episode as a chart. Each shape carries its times as CSS variables, in seconds from the
// episode's start, so the passing of time only changes `--now` and `--span`.

import { $, exact, h, reconcile, setText } from "./dom.js";
import { settled } from "./story.js";
import {
  capital, count, duration, textOf, toneOf, untilSeen, viaOf, withoutShell,
} from "./words.js";

const STEPS_S = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 120, 300, 600, 1800, 3600, 21600, 86400];
const MAX_TICKS = 6;
const PHASES = { queued: "Window", sent: "Sent", seen: "Seen" };
const RUNS = { review: "Review", compact: "Compaction", recover: "Recovery" };

function shape(name, episode, { from, to }, title, text) {
  const end = to === undefined ? "var(--now)" : to - episode.from;
  const took = to === undefined || to === from ? "" : `: ${duration(to - from)}`;
  const times = { "--from": from - episode.from, "--to": end };
  return h(`i.${name}`, { ...times, title: title + took }, text && h("span", {}, text));
}

const mark = (name, episode, at, title, text) =>
  shape(`mark.${name}`, episode, { from: at, to: at }, title, text);

const row = (name, label, shapes) =>
  h(`div.row.${name}`, {}, h("div.label", {}, label), h("div.track", {}, shapes));

function messageRow(episode, message) {
  const { steps, state, via } = message;
  const shapes = steps.flatMap(({ state, at }, n) => PHASES[state]
    ? [shape(`bar.${state}`, episode, { from: at, to: steps[n + 1]?.at }, PHASES[state])]
    : []);
  shapes.push(mark("arrived", episode, steps[0].at, "Arrived"));
  const wait = untilSeen(message);
  if (wait !== undefined) {
    const at = steps[0].at + wait;
    if (via === "steer") shapes.push(mark("joins", episode, at, ""));
    shapes.push(mark("seen", episode, at, `Seen after ${duration(wait)}`));
  }
  if (settled(message)) {
    const sign = state === "answered" ? "✓" : "✕";
    shapes.push(mark(`outcome.${toneOf(message)}`, episode, steps.at(-1).at, capital(state), sign));
  }
  const way = toneOf(message) === "bad" ? undefined : viaOf(message);
  const label = [
    h("bdi", { title: textOf(message) }, textOf(message)),
    h(`span.via.${way ? via : ""}`, {}, way ?? capital(state)),
  ];
  return row(`of-message.${via ?? ""}`, label, shapes);
}

function activityRows(episode) {
  const { model, tools, requests } = episode;
  const lane = (label, name, spans) => {
    const bar = (span) => {
      const text = exact(withoutShell(span.label ?? ""));
      return shape(`bar.${name}.${span.status ?? ""}`, episode, span, text || label, text);
    };
    const key = label + spans.map((span) => span.key);
    return { key, build: () => row("of-agent", label, spans.map(bar)) };
  };
  const toolRows = [...new Set(tools.map((tool) => tool.row))].sort();
  return [
    lane("Model", "model", model),
    ...toolRows.map((n) => lane(n ? "" : "Tools", "work", tools.filter((tool) => tool.row === n))),
    ...(requests.length ? [lane("Approvals", "asking", requests)] : []),
  ];
}

function backdrop(episode, step, span) {
  const ticks = Array.from({ length: Math.floor(span / step) + 1 }, (_, n) => n * step);
  return [
    ...episode.runs.map((run) => {
      const name = RUNS[run.label] ?? `Run ${run.number}`;
      return { key: run.key, build: () => shape("run", episode, run, name, name) };
    }),
    ...ticks.map((at) => ({
      key: `tick ${at}`,
      build: () => h("i.tick", { "--from": at }, h("span", {}, duration(at))),
    })),
  ];
}

function headline({ messages, runCount }) {
  const steered = messages.filter((message) => viaOf(message) === "Steered").length;
  const text = `${count(messages.length, "message")}, ${count(runCount, "run")}`;
  return steered ? `${text}, ${steered} steered mid-turn` : text;
}

export function showTimeline(episode, now) {
  $("chart").hidden = !episode;
  setText($("headline"), episode ? headline(episode) : "The way that each message takes");
  if (!episode) return;
  const elapsed = (episode.to ?? Math.max(now, episode.latest)) - episode.from;
  const step = STEPS_S.find((each) => elapsed / each < MAX_TICKS) ?? elapsed / MAX_TICKS;
  // While it lasts, the scale grows in steps, so that the shapes stand still in between.
  const span = episode.to ? Math.max(elapsed, 0.1) : Math.max(step * MAX_TICKS, 6);
  $("chart").style.setProperty("--now", elapsed);
  $("chart").style.setProperty("--span", span);
  const messages = episode.messages.map((message) => ({
    key: message.key,
    build: () => messageRow(episode, message),
  }));
  const show = (id, parts) => reconcile($(id), parts, (part) => part.key, (part) => part.build());
  show("backdrop", backdrop(episode, episode.to ? step : span / MAX_TICKS, span));
  show("rows", [...activityRows(episode), ...messages]);
}
