// Where a message is typed: its draft, its files, and the session's mode.

import { complain, identity, redraw } from "./app.js";
import { readChosen } from "./attachments.js";
import { showNewest } from "./chat.js";
import { closeDialog, show } from "./dialog.js";
import { $, button, control, h, reconcile, setText } from "./dom.js";
import { MODE_SWITCH } from "./entries.js";
import { recall, remember } from "./memory.js";
import { newId, send } from "./sends.js";
import { MODES } from "./wording.js";

/** @import { Session } from "./session.js" */

const box = control("text");
/** @type {Map<string, {name: string, image?: string, data: string}[]>} By session. */
const chosenFiles = new Map();
/** @type {Session} */
let session;

const chosen = () => chosenFiles.get(session.key) ?? [];

/** @param {Session} opened */
export function composeFor(opened) {
  session = opened;
  box.value = recall(`draft ${session.key}`) ?? "";
}

export function showComposer() {
  const { state, settings } = session.status;
  box.placeholder = state === "idle" ? "Give the agent a task" : "Keep typing: no need to wait";
  setText($("mode"), `Mode: ${settings?.mode ?? "…"}`);
  setText($("mode-hint"), MODES[settings?.mode ?? ""] ?? "");
  reconcile($("chosen"), chosen(), (file) => file, (file) => {
    const remove = button(`${file.name} ✕`, () => {
      chosenFiles.set(session.key, chosen().filter((each) => each !== file));
      redraw();
    }, "small");
    remove.ariaLabel = `Remove ${file.name}`;
    return remove;
  });
}

function sendTyped() {
  if (!box.value.trim() && !chosen().length) return;
  send(session.key, {
    text: box.value,
    images: chosen().flatMap((file) => file.image ?? []),
    files: chosen().filter((file) => !file.image),
  });
  box.value = "";
  remember(`draft ${session.key}`, null);
  chosenFiles.delete(session.key);
  showNewest(session);
}

/** @param {File[]} files */
async function attach(files) {
  const { key } = session;
  for (const file of files) {
    try {
      const read = await readChosen(file);
      chosenFiles.set(key, [...(chosenFiles.get(key) ?? []), read]);
    } catch (error) {
      complain(error.message);
    }
  }
  redraw();
}

/** The arrow keys only move. A mode is applied when its button is pressed. */
function pickMode() {
  const choices = Object.entries(MODES).map(([mode, hint]) => {
    const onclick = () => {
      closeDialog();
      const message_id = MODE_SWITCH + newId();
      session.act("POST", "messages", { text: `/queue ${mode}`, message_id, ...identity() });
    };
    const current = mode === session.status.settings?.mode;
    return h("button.choice", { onclick, autofocus: current, ariaCurrent: String(current) },
      h("strong", {}, mode), " ", h("span.quiet", {}, hint));
  });
  const onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    choices.at((choices.indexOf(event.target) + step) % choices.length)?.focus();
  };
  show("What a message does during a run", [h("div.choices", { onkeydown }, choices)]);
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  sendTyped();
};
box.oninput = () => remember(`draft ${session.key}`, box.value);
box.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  sendTyped();
};
box.onpaste = ({ clipboardData }) => attach([...(clipboardData?.files ?? [])]);
$("mode").onclick = pickMode;
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach([...(control("files").files ?? [])]);
  control("files").value = "";
};
