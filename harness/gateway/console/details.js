// A session beside its chat: its setup, the agent's own work, its changes and its tokens.

import { at } from "./api.js";
import { app, identity, redraw } from "./app.js";
import { ask, choiceField, show, textField } from "./dialog.js";
import { $, button, exact, h, reconcile, words } from "./dom.js";
import { codeBlock } from "./rich.js";
import { sendCommand } from "./sends.js";
import { guarded } from "./steady.js";
import { stop } from "./stop.js";
import { capital } from "./words.js";

/** @import { Session } from "./session.js" */

/** @type {WeakMap<Session, any[]>} */
const usage = new WeakMap();

/** @param {Session} session */
export async function refreshUsage(session) {
  usage.set(session, (await app.api.call("GET", at(session.key, "usage"))).usage);
  redraw();
}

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
  const answer = await session.act("GET", "diff");
  if (!answer) return;
  show("Changes", [answer.patch ? codeBlock(answer.patch, "diff") : words("Nothing has changed.")]);
}

/** @param {Session} session */
function undo(session) {
  const warning = words("Its changes to the files go, and the agent forgets it.");
  ask("Undo the last run?", [warning], "Undo", async () => {
    const report = await session.act("POST", "undo", { role: identity().role });
    if (!report) return;
    const files = report.changed_files.join(", ") || "none";
    const text = `The last run is undone. Files put back: ${files}\nKept in ${report.kept_ref}`;
    return session.story.add({ kind: "stop", text });
  });
}

function setup(session, facts) {
  const known = Object.entries(facts).filter(([, value]) => value);
  return [
    h("dl", {}, known.flatMap(([name, value]) => [h("dt", {}, name), h("dd", {}, value)])),
    button("Change", () => configure(session), "small.manages"),
  ];
}

function goal(session, current) {
  if (!current) return [quiet("None. Send /goal and a text to set one.")];
  const command = (label, word) =>
    guarded(button(label, () => sendCommand(session.key, `/goal ${word}`), "small.acts"));
  return [
    words(current.objective),
    quiet(`${capital(current.state.replace("_", " "))} · ${current.tokens_used} tokens`),
    h("div.under", {},
      current.state === "active" ? command("Pause", "pause") : command("Resume", "resume"),
      command("Clear", "clear")),
  ];
}

function running(names, label, end) {
  if (!names.length) return [quiet("None")];
  const rows = names.map((name) => h("li", {}, h("code", {}, exact(name))));
  return [h("ul", {}, rows), guarded(button(label, end, "small.danger.acts"))];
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

function changes(session, hasWorktree) {
  if (!hasWorktree) return [quiet("Diff and undo need a profile that gives each session a worktree.")];
  return [
    h("div.under", {},
      button("Show the diff", () => showDiff(session), "small"),
      button("Undo the last run", () => undo(session), "small.acts")),
  ];
}

/** @param {Session} session */
export function showDetails(session) {
  const { status } = session;
  const facts = {
    Profile: status.profile ?? "Default",
    Model: status.model ?? "Default",
    Effort: status.effort,
    Folder: status.cwd,
    "Role of the run": status.role,
    Host: status.owner,
    Paused: status.paused,
  };
  const subagents = (_, names) => running(names, "Stop them and the run", () => stop(session));
  const commands = (_, names) => running(names, "Stop everything", () => stop(session, true));
  const sections = [
    { title: "Setup", view: setup, data: facts },
    { title: "Goal", view: goal, data: status.goal },
    { title: "Subagents", view: subagents, data: status.subagents.map((s) => s.task || s.id) },
    { title: "Background commands", view: commands, data: status.background.map((c) => c.command) },
    { title: "Changes", view: changes, data: status.worktree },
    { title: "Tokens", view: tokens, data: usage.get(session) ?? [] },
  ];
  reconcile($("details"), sections, ({ title }) => `${session.number} ${title}`,
    ({ title, view, data }) =>
      h("section", { ariaLabel: title }, h("h2", {}, title), view(session, data)),
    ({ data }) => JSON.stringify(data));
}
