// Where a message is typed: its draft, its files, and the session's mode.

import { complain, lacksRole, redraw } from "./app.js";
import { readChosen } from "./attachments.js";
import { showNewest } from "./chat.js";
import { closeDialog, show } from "./dialog.js";
import { $, button, control, h, reconcile, setText } from "./dom.js";
import { MODE_SWITCH } from "./entries.js";
import { recall, remember, takeLoss } from "./memory.js";
import { maySend } from "./rights.js";
import { isOnItsWay, send, sendCommand, sendsOf } from "./sends.js";
import { MODES } from "./wording.js";
import { capital } from "./words.js";

/** @import { Session } from "./session.js" */
/** @import { Chosen, Content } from "./types" */

/** Events are pruned, and then only a connector's key tells that its session has a chat. */
const CONNECTOR_KEY = /^(slack|telegram|matrix):/;

const box = control("text");
/** @type {Session} */
let session;
/** Resolves once every file that was attached has been read. */
let reading = Promise.resolve();

/** @type {(key: string) => Chosen[]} */
const filesOf = (key) => recall(`files ${key}`) ?? [];

/** @type {(key: string, files: Chosen[]) => void} */
function setFiles(key, files) {
  remember(`files ${key}`, files.length ? files : null);
  redraw();
}

/** @param {string} text */
function setDraft(text) {
  box.value = text;
  remember(`draft ${session.key}`, text);
}

/** @param {Session} opened */
export function composeFor(opened) {
  session = opened;
  box.value = recall(`draft ${session.key}`) ?? "";
  if (takeLoss(`draft ${session.key}`)) complain("The browser has lost this session’s draft");
  if (takeLoss(`files ${session.key}`)) complain("The browser has lost this draft’s files");
}

export const focusComposer = () => (lacksRole() ? $("role-choice") : box).focus();

/** @param {Content} content It goes before what has been typed since. */
export function addToDraft({ text, files }) {
  setDraft([text, box.value].filter(Boolean).join("\n\n"));
  setFiles(session.key, [...files, ...filesOf(session.key)]);
  focusComposer();
}

export function showComposer() {
  const { key, status } = session;
  box.placeholder = status.state === "idle" ? "Give the agent a task" : "Keep typing: no need to wait";
  showMode();
  showRoomNote();
  reconcile($("chosen"), filesOf(key), (file) => file, (file) => {
    const remove = button(`${file.name} ✕`, () => {
      setFiles(key, filesOf(key).filter((each) => each !== file));
      focusComposer();
    }, "small");
    remove.ariaLabel = `Remove ${file.name}`;
    return remove;
  });
}

/** A choice that is on its way is the one that the next message will meet. */
function showMode() {
  const choice = sendsOf(session.key)
    .findLast((each) => each.id.startsWith(MODE_SWITCH) && isOnItsWay(each));
  const mode = choice?.text.split(" ")[1] ?? session.status.settings?.mode ?? "";
  setText($("mode"), `Mode: ${mode}${choice || !mode ? "…" : ""}`);
  setText($("mode-hint"), MODES[mode] ?? "");
  control("mode").disabled = !maySend("queue");
}

/** A message from here has no route. Its answer reaches the chat only if it steers the chat's run. */
function showRoomNote() {
  const { key, route, status } = session;
  const channel = route?.channel ?? CONNECTOR_KEY.exec(key)?.[1];
  const room = channel ? `${capital(channel)} chat` : "chat";
  $("room-note").hidden = !route && !channel;
  const answer = status.state === "idle" ? " Nor will its answer." : "";
  setText($("room-note"), `What you type here will not appear in this session’s ${room}.${answer}`);
}

async function sendTyped() {
  const { key } = session;
  await reading;
  if (key !== session.key || (!box.value.trim() && !filesOf(key).length)) return;
  send(key, { text: box.value, files: filesOf(key) });
  setDraft("");
  setFiles(key, []);
  showNewest(session);
}

/** @param {Iterable<File>} files */
function attach(files) {
  const { key } = session;
  for (const file of files) {
    reading = reading.then(() => readChosen(file)).then(
      (read) => setFiles(key, [...filesOf(key), read]),
      (error) => complain(error.message));
  }
}

/** The arrow keys only move. A mode is applied when its button is pressed. */
function pickMode() {
  const choices = Object.entries(MODES).map(([mode, hint]) => {
    const onclick = () => {
      closeDialog();
      sendCommand(session.key, `/queue ${mode}`, MODE_SWITCH);
      focusComposer();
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
box.onpaste = ({ clipboardData }) => attach(clipboardData?.files ?? []);
$("mode").onclick = pickMode;
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach(control("files").files ?? []);
  control("files").value = "";
  focusComposer();
};
