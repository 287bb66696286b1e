// How the page puts receipts, requests and times into words.

import { settled } from "./items.js";
import { DURING_RUN, FALLBACKS, REQUEST_OUTCOMES, VIA_LABELS } from "./wording.js";

const PREVIEW_CHARS = 1000;

const WORK = { review: "Review", compact: "Compaction" };
const DURING = {
  tool: "while a tool ran",
  request: "while a request was open",
  draft: "while the model wrote",
  ...DURING_RUN,
};

/** @param {string} text */
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** @type {(number: number, noun: string) => string} */
export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 100) return `${Number(seconds.toFixed(seconds < 0.1 ? 2 : 1))} s`;
  if (seconds < 6000) return `${Number((seconds / 60).toFixed(1))} min`;
  return `${Number((seconds / 3600).toFixed(1))} h`;
}

/** For tight places only: an approval shows its command whole. */
export const withoutShell = (command) => command.replace(/^\S*sh -l?c (['"]?)(.*)\1$/s, "$2");

/** @param {string} path A tight place cuts off a label's end, which would be the file's name. */
const fileName = (path) => path.slice(path.lastIndexOf("/") + 1);

/** @type {(name: string, detail: string) => string} A command speaks for itself. */
export function toolLabel(name, detail) {
  if (!detail || detail === "{}") return name;
  if (name === "edit" && detail.startsWith("/")) {
    return `edit ${detail.split(", /").map(fileName).join(", ")}`;
  }
  return detail.startsWith("{") ? `${name} ${detail}` : withoutShell(detail);
}

/** @param {number} bytes */
export function size(bytes) {
  if (bytes < 1024) return count(bytes, "byte");
  if (bytes < 1024 ** 2) return `${Math.round(bytes / 1024)} KiB`;
  return `${Number((bytes / 1024 ** 2).toFixed(1))} MiB`;
}

const TIME = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DATE = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });
const MINUTE = new Intl.DateTimeFormat(undefined, { timeStyle: "short", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

/** @param {number} at */
export const clock = (at) => TIME.format(at * 1000);

/** @param {number} at */
export const date = (at) => DATE.format(at * 1000);

export const today = () => new Date().toDateString();

/** @param {number} at Its day in few words, or nothing if that is today. */
function otherDay(at) {
  const then = new Date(at * 1000);
  const now = new Date();
  const yesterday = new Date(now.getFullYear(), now.getMonth(), now.getDate() - 1);
  if (then.toDateString() === now.toDateString()) return "";
  if (then.toDateString() === yesterday.toDateString()) return "Yesterday";
  return (then.getFullYear() === now.getFullYear() ? DAY : DATE).format(then);
}

/** @param {number} at */
export const moment = (at) => `${otherDay(at)} ${clock(at)}`.trim();

/** @param {number} at */
export const timeOrDay = (at) => otherDay(at) || MINUTE.format(at * 1000);

/** @param {number} seconds Until a request expires. */
export function countdown(seconds) {
  if (seconds <= 0) return "Its time is up";
  if (seconds > 86_400) return "Expires in over a day";
  const whole = Math.ceil(seconds);
  return `Expires in ${Math.floor(whole / 60)}:${String(whole % 60).padStart(2, "0")}`;
}

/** @param {Record<string, any>} request */
export const decision = ({ outcome, by, for_session }) =>
  [REQUEST_OUTCOMES[outcome], for_session && "for this session", by && `by ${by}`]
    .filter(Boolean).join(" ");

/** @param {Record<string, any>} person */
export function who({ sender, role, edited_by, editor_role }) {
  const editor = [edited_by, editor_role].filter(Boolean).join(" · ");
  return [sender, role, editor && `edited by ${editor}`].filter(Boolean).join(" · ");
}

/** @type {(state: string, openRequests: number) => string} */
export const stateOf = (state, openRequests) => (openRequests ? "needs you" : state);

/** @param {string} reason It may quote a provider's answer, which is JSON around one sentence. */
export function readable(reason) {
  return reason.replace(/\{.*\}/s, (json) => {
    try {
      const { error, message, detail } = JSON.parse(json);
      return [error?.message, message, detail, error].find((each) => typeof each === "string") ?? json;
    } catch {
      return json;
    }
  });
}

/** @param {Record<string, any>} message */
export const isCut = ({ text, whole }) => !whole && [...text].length >= PREVIEW_CHARS;

/** @param {Record<string, any>} message */
export function textOf(message) {
  const { text, work } = message;
  const shown = isCut(message) ? `${text}…` : text;
  return [WORK[work], shown].filter(Boolean).join(": ") || "(no text)";
}

/** @param {Record<string, any>} message */
export const whyNoSteer = ({ fallback }) => fallback && `Could not steer: ${FALLBACKS[fallback]}`;

/** A message has steered only once the model has seen it. */
export function viaOf(message) {
  if (message.via !== "steer" || untilSeen(message) !== undefined) return VIA_LABELS[message.via];
  return settled(message) ? undefined : "Steering";
}

/** @param {Record<string, any>} message */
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
  const { during, reason, told } = message;
  const seen = untilSeen(message);
  return [
    during && `Arrived ${DURING[during]}`,
    whyNoSteer(message),
    during && seen !== undefined && `Seen after ${duration(seen)}`,
    reason && !(told && reason.includes(told)) && capital(readable(reason)),
  ].filter(Boolean).join(" · ");
}
