// What waits above the composer: open requests, and the queue.

import { $, exact, h, reconcile } from "./dom.js";
import { WHY_WAITING, duration, textOf } from "./words.js";

function questionField({ text, options, secret }, input) {
  Object.assign(input, { type: secret ? "password" : "text", required: true, autocomplete: "off" });
  const choose = (option) =>
    h("button", { type: "button", onclick: () => (input.value = option) }, option);
  return h("div.question", {}, h("label", {}, text, input), options.map(choose));
}

function requestCard({ request_id, summary, detail, questions, timeout_s }, act) {
  const decide = (body) => act("POST", `approvals/${encodeURIComponent(request_id)}`, body);
  const inputs = questions.map(() => h("input", {}));
  const asking = questions.length > 0;
  const onsubmit = (event) => {
    event.preventDefault();
    const answers = Object.fromEntries(questions.map(({ id }, n) => [id, inputs[n].value]));
    decide(asking ? { decision: "answer", answers } : { decision: "approve" });
  };
  return h("form.card", { onsubmit, ariaLabel: asking ? "Question" : "Approval" },
    h("h2", {}, asking ? "The agent asks" : "The agent needs your approval"),
    !asking && h("p.words", {}, exact(summary)),
    detail && h("pre", {}, exact(detail)),
    questions.map((question, n) => questionField(question, inputs[n])),
    h("div.actions", {},
      h("span.quiet", {}, `Unanswered for ${duration(timeout_s)}, it is denied`),
      h("button", { type: "button", onclick: () => decide({ decision: "deny" }) }, "Deny"),
      h("button.primary", {}, asking ? "Answer" : "Approve")));
}

function waitingRow({ id, preview, why }, act) {
  const onclick = () => act("DELETE", `messages/${encodeURIComponent(id)}`);
  return h("li", {},
    h("div", {},
      h("bdi", {}, textOf({ text: preview })),
      h("span.quiet", {}, `Waits ${WHY_WAITING[why]}`)),
    h("button", { onclick }, "Cancel"));
}

// The next card or row slides under the pointer, where a double click would settle it unread.
$("dock").addEventListener("click", (event) => {
  if (event.detail < 2) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });

/** `act(method, path, body)` calls the API for this session. */
export function showDock({ session, approvals, waiting }, act) {
  const place = ({ id, why }) => JSON.stringify([session, id, why]);
  reconcile($("requests"), approvals, (each) => each.request_id, (each) => requestCard(each, act));
  reconcile($("queue"), waiting, place, (each) => waitingRow(each, act));
}
