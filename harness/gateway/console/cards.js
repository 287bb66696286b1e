// The session's open requests. They hang from the top of the chat, and the waiting messages stand
// on its bottom, so that a change in one never moves the other's buttons.

import { at, isUnsure } from "./api.js";
import { actor, app, complain, redraw } from "./app.js";
import { $, button, exact, h, reconcile, setText } from "./dom.js";
import { recall, remember } from "./memory.js";
import { permissionLines } from "./permissions.js";
import { diff } from "./rich.js";
import { may, offeredIf } from "./rights.js";
import { SteadyList, guarded } from "./steady.js";
import { REQUEST_TITLES } from "./wording.js";
import { countdown, decision, who } from "./words.js";

/** @import { Session } from "./session.js" */
/** @import { Question, Request } from "./types" */

/** @type {SteadyList<Request>} */
const list = new SteadyList($("requests"), (request) => request.request_id);
/** Half-typed secrets outlive a change of session, and are never stored. */
const secrets = new Map();
/** @type {Set<string>} Requests that the server has told us are no longer open. */
const closed = new Set();
/** @type {Map<string, string>} By request, the decision that is on its way. */
const deciding = new Map();
/** @type {Set<string>} Requests whose decision got no answer, and so may have been taken. */
const unsure = new Set();

const ON_ITS_WAY = { approve: "Approving…", deny: "Denying…", answer: "Answering…" };

const draftKey = (request, question) => `answer ${request.request_id} ${question.id}`;
const reasonKey = (request) => `reason ${request.request_id}`;

/** @type {(request: Request, question: Question) => {node: HTMLElement, answers: () => string[]}} */
function field(request, question) {
  const { text, options, secret, options_only } = question;
  const key = draftKey(request, question);
  // The input of such a field is hidden, and holds the choices as JSON.
  const takesSeveral = options_only && question.type === "array";
  const answers = () => {
    if (!input.value) return [];
    return takesSeveral ? JSON.parse(input.value) : [input.value];
  };
  const markChosen = () => {
    const chosen = answers();
    for (const [n, choice] of choices.entries()) choice.ariaPressed = `${chosen.includes(options[n])}`;
  };
  const keep = () => {
    if (secret) secrets.set(key, input.value);
    else remember(key, input.value);
    markChosen();
  };
  const input = /** @type {HTMLInputElement} */ (h("input.acts", {
    type: secret ? "password" : "text",
    hidden: options_only,
    required: !options_only && (question.required || request.kind === "question"),
    autocomplete: "off",
    placeholder: options.length ? "Choose, or type an answer" : undefined,
    value: secrets.get(key) ?? recall(key) ?? "",
    oninput: keep,
  }));
  const choices = options.map((option) => button(exact(option), () => {
    // With no text field to empty, a second click takes the choice back.
    const before = answers();
    const takesBack = options_only && before.includes(option);
    if (takesSeveral) {
      const after = takesBack ? before.filter((each) => each !== option) : [...before, option];
      input.value = JSON.stringify(after);
    } else input.value = takesBack ? "" : option;
    keep();
  }, "small.acts"));
  markChosen();
  const group = options_only ? { role: "group", ariaLabel: text } : {};
  const node = h("div.question", group, h("label", {}, exact(text), input), choices);
  return { node, answers };
}

/** @type {(session: Session, request: Request, body: Record<string, any>) => Promise<void>} */
async function decide(session, request, body) {
  const id = request.request_id;
  if (deciding.has(id) || closed.has(id)) return;
  const path = at(session.key, `approvals/${encodeURIComponent(id)}`);
  deciding.set(id, body.decision);
  complain("");
  redraw();
  try {
    await session.inTurn(() => app.api.call("POST", path, { ...body, ...actor() }));
  } catch (error) {
    if (isUnsure(error)) unsure.add(id);
    if (error.code !== "unknown_request") return complain(error.message);
    if (!unsure.has(id)) session.story.add({ kind: "late", request: session.story.requests.get(id) });
  } finally {
    deciding.delete(id);
    redraw();
  }
  closed.add(id);
  remember(reasonKey(request), null);
  for (const question of request.questions) {
    secrets.delete(draftKey(request, question));
    remember(draftKey(request, question), null);
  }
  session.refresh();
}

/** @type {(kind: string, detail: string) => HTMLElement} */
function subject(kind, detail) {
  if (kind === "file_change") return diff(exact(detail));
  if (kind === "permissions") return h("pre", {}, exact(permissionLines(detail)));
  return h("pre", {}, exact(detail));
}

/** @type {(request: Request) => import("./types").Action} */
function acceptance({ kind, questions }) {
  if (!questions.length) return "approve";
  return kind === "question" ? "answer" : "answer_form";
}

/** @type {(request: Request, session: Session) => HTMLElement} */
function card(request, session) {
  const { kind, summary, detail, questions } = request;
  const fields = questions.map((question) => field(request, question));
  const asking = questions.length > 0;
  const onsubmit = (event) => {
    event.preventDefault();
    const answers = Object.fromEntries(questions.map(({ id }, n) => [id, fields[n].answers()]));
    decide(session, request, asking ? { decision: "answer", answers } : { decision: "approve" });
  };
  // It belongs to no form, so that Enter in it can never approve.
  const reason = /** @type {HTMLInputElement} */ (h("input.acts", {
    placeholder: "Reason, if you deny",
    ariaLabel: "Reason for denying",
    maxLength: 4000,
    value: recall(reasonKey(request)) ?? "",
    oninput: () => remember(reasonKey(request), reason.value),
  }));
  reason.setAttribute("form", "no-form");
  const deny = button("Deny", () =>
    decide(session, request, { decision: "deny", reason: reason.value }), "acts");
  const always = !asking && request.covers.length > 0 && guarded(button("Allow for session", () =>
    decide(session, request, { decision: "approve", for_session: true }), "acts"));
  const mayDeny = () => may("deny", request.role);
  const mayAccept = () => may(acceptance(request), request.role);
  const refusal = `Your role may not ${asking ? "answer" : "approve"} this.`;
  for (const { node } of fields) {
    for (const control of node.querySelectorAll("input:not([hidden]), button")) {
      offeredIf(mayAccept, /** @type {HTMLElement} */ (control));
    }
  }
  return h("form.card", { onsubmit, ariaLabel: asking ? "Question" : "Approval" },
    h("div.card-head", {},
      h("h2", {}, REQUEST_TITLES[kind]),
      who(request) && h("bdi.quiet", {}, `For ${who(request)}`)),
    kind !== "question" && h("p.words", {}, exact(summary)),
    detail && subject(kind, detail),
    fields.map(({ node }) => node),
    !asking && offeredIf(mayDeny, reason),
    offeredIf(() => !mayAccept(), h("p.quiet", {}, refusal)),
    h("div.actions", {},
      h("span.deadline", {}),
      offeredIf(mayDeny, guarded(deny)),
      always && offeredIf(mayAccept, always),
      offeredIf(mayAccept, guarded(h("button.primary.acts", {}, asking ? "Answer" : "Approve")))));
}

/** @param {Session} session */
export function showCards(session) {
  const { status, story, key } = session;
  const open = status.approvals.filter(({ request_id }) =>
    !closed.has(request_id) && !story.requests.get(request_id)?.outcome);
  const rows = list.rows(key, open);
  // A card that is added below the others moves none of them.
  for (const item of open) {
    if (!rows.some((row) => row.item === item)) rows.push({ item, gone: false });
  }
  reconcile($("requests"), rows, ({ item }) => `${session.number} ${item.request_id}`,
    ({ item }) => card(item, session));
  rows.forEach(({ item, gone }, n) => {
    const node = $("requests").children[n];
    const entry = story.requests.get(item.request_id);
    const own = deciding.get(item.request_id);
    let text = countdown(item.at + item.timeout_s - app.api.now());
    if (gone) text = entry?.outcome ? decision(entry) : "No longer open";
    else if (own) text = ON_ITS_WAY[own];
    else if (open.length > 1) text += ` · ${open.indexOf(item) + 1} of ${open.length}`;
    setText(node.getElementsByClassName("deadline")[0], text);
    node.classList.toggle("gone", gone);
    for (const each of node.querySelectorAll("button, input")) {
      each.toggleAttribute("disabled", gone || Boolean(own));
    }
  });
}
