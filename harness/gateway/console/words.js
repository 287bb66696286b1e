// How the page words modes, receipts and times.

import { settled } from "./story.js";

const PREVIEW_CHARS = 1000;

export const MODES = {
  steer: "Messages join the active run",
  queue: "Messages join the run one by one",
  "steer-backlog": "Messages join the run, then run again",
  followup: "Each message waits for its own run",
  collect: "Messages wait, and share the next run",
  interrupt: "A message aborts the active run",
};

export const WHY_WAITING = {
  quiet_window: "in the quiet window",
  run_active: "until this run ends",
  runtime: "until the runtime can take it",
  lane: "for a free slot",
  earlier: "behind an earlier message",
  paused: "while the queue is paused",
};

const VIA = {
  start: "Started a run",
  steer: "Steered",
  followup: "Followup",
  collect: "Collected",
};

const DURING = {
  tool: "while a tool ran",
  request: "while an approval was open",
  draft: "while the model wrote",
  turn: "while the model worked",
  review: "during a review",
  compact: "during a compaction",
  recover: "during recovery",
};

const FALLBACKS = {
  review: "a review takes no steering",
  compact: "a compaction takes no steering",
  turn_ended: "the run ended first",
  refused: "the runtime refused it",
  behind_earlier: "an earlier message was waiting",
  runtime_lost: "the runtime was lost",
};

export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds < 100) return `${Number(seconds.toFixed(seconds < 0.1 ? 2 : 1))} s`;
  if (seconds < 6000) return `${Number((seconds / 60).toFixed(1))} min`;
  return `${Number((seconds / 3600).toFixed(1))} h`;
}

/** For tight places only: an approval shows its command whole. */
export const withoutShell = (command) => command.replace(/^\S*sh -l?c (['"]?)(.*)\1$/s, "$2");

export function textOf({ text, work }) {
  if (!text) return { review: "Review", compact: "Compaction" }[work] ?? "(no text)";
  return [...text].length < PREVIEW_CHARS ? text : `${text}…`;
}

/** A message has steered only once the model has seen it. */
export function viaOf(message) {
  if (message.via !== "steer" || untilSeen(message) !== undefined) return VIA[message.via];
  return settled(message) ? undefined : "Steering";
}

export function untilSeen({ steps }) {
  const seen = steps.find((step) => step.state === "seen" || step.state === "answered");
  return seen && seen.at - steps[0].at;
}

export function toneOf(message) {
  if (message.state === "answered") return "good";
  return settled(message) ? "bad" : "busy";
}

/** What is worth saying about a message's way, beyond its state. */
export function explain(message) {
  const { during, fallback, reason } = message;
  const seen = untilSeen(message);
  return [
    during && `Arrived ${DURING[during]}`,
    fallback && `Could not steer: ${FALLBACKS[fallback] ?? fallback}`,
    during && seen !== undefined && `Seen after ${duration(seen)}`,
    reason && capital(reason),
  ].filter(Boolean).join(" · ");
}
