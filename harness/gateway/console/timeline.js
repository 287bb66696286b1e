// One episode as a chart: its axis, its zoom, and the way to other episodes.

import { app, redraw } from "./app.js";
import { $, control, h, reconcile, setText } from "./dom.js";
import { rowsOf, shape, troubles } from "./lanes.js";
import { clock, count, date, duration, viaOf } from "./words.js";

/** @import { Episode } from "./types" */

const TICK_PX = 84;
const MAX_TICKS = 400;
const MAX_ZOOM = 128;
const GROWTH_UNITS = 6;

let zoom = 1;
/** @type {Episode | undefined} */
let drawn;

/** @param {Episode} episode */
function headline({ messages, runCount, from }) {
  const steered = messages.filter((message) => viaOf(message) === "Steered").length;
  const text = `${count(messages.length, "message")}, ${count(runCount, "run")}`;
  return `${steered ? `${text}, ${steered} steered` : text} · ${date(from)}`;
}

/** @type {(episode: Episode, span: number, width: number) => void} */
function showAxis(episode, span, width) {
  const number = Math.max(1, Math.min(Math.floor(width / TICK_PX), MAX_TICKS));
  const step = Math.max(span / number, 1);
  const ticks = Array.from({ length: Math.ceil(span / step - 0.5) || 1 }, (_, n) => {
    return { x: n * step, text: clock(episode.scale.time(n * step)) };
  });
  reconcile($("axis"), ticks, ({ x, text }) => `${x} ${text}`, ({ x, text }) =>
    h("i.tick", { "--from": x }, text));
  reconcile($("folds"), episode.scale.folds, (fold) => fold, (fold) =>
    shape("fold", episode, fold, duration(fold.to - fold.from)));
}

/** @type {(episode: Episode, now: number) => void} */
function showChart(episode, now) {
  const chart = $("chart");
  const elapsed = episode.scale.place(episode.to ?? now);
  // While it lasts, the scale grows in steps, so that the shapes stand still in between.
  let span = (Math.floor(elapsed / GROWTH_UNITS) + 1) * GROWTH_UNITS;
  if (episode.to) span = Math.max(elapsed, 0.1);
  const room = chart.clientWidth - $("corner").offsetWidth - 44;
  const width = room * zoom;
  const atTheEnd = chart.scrollWidth - chart.scrollLeft - chart.clientWidth < 4;
  const grew = chart.style.getPropertyValue("--span") !== `${span}`;
  chart.style.setProperty("--now", `${elapsed}`);
  chart.style.setProperty("--span", `${span}`);
  chart.style.setProperty("--width", `${width}px`);
  showAxis(episode, span, width);
  reconcile($("rows"), rowsOf(episode), (row) => row.key, (row) => row.build(), (row) => row.version);
  if (!episode.to && grew && atTheEnd) chart.scrollLeft = chart.scrollWidth;
}

/** @param {import("./session.js").Session} session */
export function showTimeline(session) {
  const { all } = session.story.episodes;
  const chosen = session.episode ? all.indexOf(session.episode) : -1;
  const index = chosen < 0 ? all.length - 1 : chosen;
  for (const [id, to] of Object.entries({ earlier: index - 1, later: index + 1 })) {
    control(id).disabled = !all[to];
    $(id).onclick = () => {
      session.episode = to < all.length - 1 ? all[to] : undefined;
      redraw();
    };
  }
  const episode = all[index];
  if (episode !== drawn) {
    $("detail").replaceChildren();
    zoom = 1;
    drawn = episode;
  }
  control("zoom-out").disabled = zoom === 1;
  control("zoom-in").disabled = !episode || zoom === MAX_ZOOM;
  $("chart").hidden = !episode;
  setText($("headline"), episode ? headline(episode) : "The way that each message takes");
  reconcile($("troubles"), episode ? troubles(episode) : [], String, (text) => h("li", {}, text));
  // With no server to hear from, nothing is known to go on.
  if (episode) showChart(episode, session.link === "live" ? app.api.now() : episode.latest);
}

for (const [id, factor] of Object.entries({ "zoom-in": 2, "zoom-out": 0.5 })) {
  $(id).onclick = () => {
    const left = $("chart").scrollLeft;
    zoom = Math.min(Math.max(zoom * factor, 1), MAX_ZOOM);
    app.draw();
    $("chart").scrollLeft = left * factor;
  };
}
