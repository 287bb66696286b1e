// A session beside its chat: its setup, the agent's own work, its changes and its tokens.

import { at } from "./api.js";
import { app, attempt, identity, redraw, turnTo } from "./app.js";
import { ask, choiceField, show, textField } from "./dialog.js";
import { $, button, buttonRow, exact, h, reconcile, words } from "./dom.js";
import { codeBlock } from "./rich.js";
import { may, mayCall, maySend, offeredIf } from "./rights.js";
import { sendCommand } from "./sends.js";
import { guarded } from "./steady.js";
import { stop } from "./stop.js";
import { capital, count } from "./words.js";

/** @import { Session } from "./session.js" */

/** @type {WeakMap<Session, any[]>} */
const usage = new WeakMap();

/** @type {WeakMap<Session, any>} */
const worktrees = new WeakMap();
/** @type {WeakMap<Session, {at: number, entries: number}>} */
const worktreeReads = new WeakMap();

/** Each reading runs git, so it is made this seldom, and whenever some work has ended. */
const WORKTREE_MS = 30_000;
const MAX_FILES = 50;

/** @param {Session} session */
export async function refreshDetails(session) {
  usage.set(session, (await app.api.call("GET", at(session.key, "usage"))).usage);
  redraw();
  const last = worktreeReads.get(session);
  const hasNews = session.status.state === "idle" && last?.entries !== session.story.entries.length;
  if (!last || hasNews || Date.now() - last.at > WORKTREE_MS) await refreshWorktree(session);
}

/** @param {Session} session */
async function refreshWorktree(session) {
  if (!session.status.worktree || !mayCall("diff")) return;
  const entries = session.status.state === "idle" ? session.story.entries.length : NaN;
  worktreeReads.set(session, { at: Date.now(), entries });
  const read = app.api.call("GET", at(session.key, "worktree"));
  worktrees.set(session, await read.catch((error) => ({ error: error.message })));
  redraw();
}

/** @type {(command: string, node: HTMLElement) => HTMLElement} */
const ifMaySend = (command, node) => offeredIf(() => maySend(command), node);

const quiet = (text) => h("p.quiet", {}, text);

/** @param {Session} session */
function configure(session) {
  const { status } = session;
  const fields = {
    profile: choiceField("Profile", ["", ...app.access.profiles], status.profile),
    model: textField("Model", status.model),
    effort: textField("Effort", status.effort),
  };
  const labels = Object.values(fields).map(([label]) => label);
  ask("Setup for the next run", labels, "Save", () => {
    const values = Object.entries(fields).map(([name, [, input]]) => [name, input.value || null]);
    const changed = values.filter(([name, value]) => value !== status[name ?? ""]);
    return session.act("POST", "configure", Object.fromEntries(changed));
  });
}

/** @param {Session} session */
async function showDiff(session) {
  const answer = await attempt("GET", at(session.key, "diff"));
  if (!answer) return;
  show("Changes", [answer.patch ? codeBlock(answer.patch, "diff") : words("Nothing has changed.")]);
}

/** @param {Session} session */
function undo(session) {
  const warning = words("Its changes to the files go, and the agent forgets it.");
  ask("Undo the last run?", [warning], "Undo", async () => {
    const report = await session.act("POST", "undo", { role: identity().role });
    if (report) turnTo("chat");
    return report;
  });
}

/**
 * A sync and a publish go as commands, since they can take longer than a request may.
 * @type {(session: Session, command: string) => void}
 */
function startJob(session, command) {
  sendCommand(session.key, command);
  turnTo("chat");
}

/** @param {Session} session */
function publish(session) {
  const [label, title] = textField("Title", "");
  title.required = true;
  const warning = words("The changes become one commit, which the profile may push.");
  ask("Publish the changes?", [warning, label], "Publish", () => {
    startJob(session, `/publish ${title.value}`);
    return true;
  });
}

function facts(byName) {
  const known = Object.entries(byName).filter(([, value]) => value);
  return h("dl", {}, known.flatMap(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]));
}

function setup(session, settings) {
  return [facts(settings), buttonRow([button("Change", () => configure(session), "small.manages")])];
}

function goal(session, current) {
  if (!current) return [quiet("None"), ifMaySend("goal", quiet("Send /goal and a text to set one."))];
  const command = (label, word) => ifMaySend("goal",
    guarded(button(label, () => sendCommand(session.key, `/goal ${word}`), "small.acts")));
  return [
    words(current.objective),
    quiet(`${capital(current.state.replace("_", " "))} · ${current.tokens_used} tokens`),
    buttonRow([
      current.state === "active" && command("Pause", "pause"),
      current.state !== "active" && current.state !== "complete" && command("Resume", "resume"),
      command("Clear", "clear"),
    ]),
  ];
}

function running(session, names, label, background) {
  if (!names.length) return [quiet("None")];
  const rows = names.map((name) => h("li", {}, h("code", {}, exact(name))));
  const end = guarded(button(label, () => stop(session, background), "small.danger.acts"));
  return [h("ul", {}, rows), buttonRow([offeredIf(() => may("stop", session.status.role), end)])];
}

function tokens(_, counts) {
  if (!counts.length) return [quiet("None yet")];
  const heads = ["Sender", "Model", "Input", "Cached", "Output"];
  const rows = counts.map((each) => h("tr", {},
    [each.sender, each.model].map((name) => h("td", {}, name ?? "–")),
    [each.input_tokens, each.cached_input_tokens, each.output_tokens]
      .map((number) => h("td.right", {}, number.toLocaleString()))));
  const head = h("tr", {}, heads.map((name, n) => h(n < 2 ? "th" : "th.right", {}, name)));
  return [h("div.table", { tabIndex: 0 }, h("table", {}, h("thead", {}, head), h("tbody", {}, rows)))];
}

function branchFacts({ branch, base, behind, conflicts }) {
  return facts({
    Branch: branch,
    Base: behind ? `${count(behind, "commit")} behind ${base}` : `Up to date with ${base}`,
    Conflicts: conflicts.join(", "),
  });
}

function changedFiles(files) {
  if (!files.length) return quiet("Nothing has changed.");
  const rows = files.slice(0, MAX_FILES).map(({ path, added, removed }) => h("li", {},
    h("code", {}, exact(path)), " ",
    h("span.quiet", {}, added === null ? "binary" : `+${added} −${removed}`)));
  const more = files.length > MAX_FILES && h("li", {}, `and ${files.length - MAX_FILES} more`);
  return h("ul", {}, rows, more);
}

function changes(session, worktree) {
  if (!worktree) {
    return [quiet("Diff, sync, undo and publish need a profile that gives each session a worktree.")];
  }
  return [
    worktree.error && quiet(capital(worktree.error)),
    worktree.branch && branchFacts(worktree),
    worktree.files && changedFiles(worktree.files),
    offeredIf(() => !mayCall("diff"), quiet("Your role may not see them.")),
    buttonRow([
      offeredIf(() => mayCall("diff"), button("Show the diff", () => showDiff(session), "small")),
      offeredIf(() => mayCall("undo"), button("Undo the last run", () => undo(session), "small.acts")),
      ifMaySend("sync", guarded(button("Sync", () => startJob(session, "/sync"), "small.acts"))),
      ifMaySend("publish", button("Publish…", () => publish(session), "small.acts")),
    ]),
  ];
}

/** @param {Session} session */
export function showDetails(session) {
  const { status } = session;
  const settings = {
    Profile: status.profile ?? "Default",
    Model: status.model ?? "Default",
    Effort: status.effort,
    Folder: status.cwd,
    // A row that came and went with each of a goal's turns would move the buttons below it.
    "Role of the run": app.access.roles.length > 0 && (status.role ?? "None"),
    Host: status.owner,
    Paused: status.paused,
  };
  const subagents = (_, names) => running(session, names, "Stop them and the run", false);
  const commands = (_, names) => running(session, names, "Stop everything", true);
  const sections = [
    { title: "Setup", view: setup, data: settings },
    { title: "Goal", view: goal, data: status.goal },
    { title: "Subagents", view: subagents, data: status.subagents.map((s) => s.task || s.id) },
    { title: "Background commands", view: commands, data: status.background.map((c) => c.command) },
    { title: "Changes", view: changes, data: status.worktree && (worktrees.get(session) ?? {}) },
    { title: "Tokens", view: tokens, data: usage.get(session) ?? [] },
  ];
  reconcile($("details"), sections, ({ title }) => `${session.number} ${title}`,
    ({ title, view, data }) =>
      h("section", { ariaLabel: title }, h("h2", {}, title), view(session, data)),
    ({ data }) => JSON.stringify(data));
}
