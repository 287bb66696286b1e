// The one dialog. Nothing in it takes effect until a button is pressed.

import { $, button, h } from "./dom.js";

const dialog = /** @type {HTMLDialogElement} */ ($("dialog"));

export const closeDialog = () => dialog.close();

/** @type {(title: string, content: unknown[]) => void} */
export function show(title, content) {
  open(title, h("div", {}, content, h("div.actions", {}, button("Close", closeDialog))));
}

/**
 * @param {string} title
 * @param {unknown[]} content
 * @param {string} label
 * @param {() => unknown} confirm If it gives `undefined`, it has failed, and the dialog stays.
 */
export function ask(title, content, label, confirm) {
  const submit = h("button.primary", {}, label);
  const failure = h("p", { role: "alert" });
  const onsubmit = async (event) => {
    event.preventDefault();
    submit.toggleAttribute("disabled", true);
    if ((await confirm()) === undefined) failure.textContent = $("error").textContent;
    else closeDialog();
    submit.toggleAttribute("disabled", false);
  };
  const actions = h("div.actions", {}, button("Close", closeDialog), submit);
  open(title, h("form", { onsubmit }, content, failure, actions));
}

function open(title, body) {
  dialog.replaceChildren(h("h2", { id: "dialog-title" }, title), body);
  dialog.showModal();
}

/** @type {(label: string, value?: string | null) => [HTMLElement, HTMLInputElement]} */
export function textField(label, value) {
  const input = h("input", { value: value ?? "", maxLength: 512, autocomplete: "off" });
  return [h("label", {}, label, input), /** @type {HTMLInputElement} */ (input)];
}

/**
 * @param {string} label
 * @param {string[]} names
 * @param {string | null} [chosen]
 * @param {string} [unset] What the empty name stands for.
 * @returns {[HTMLElement, HTMLSelectElement]}
 */
export function choiceField(label, names, chosen, unset = "Default") {
  const options = names.map((name) => new Option(name || unset, name, false, name === chosen));
  const select = /** @type {HTMLSelectElement} */ (h("select", { ariaLabel: label }, options));
  return [h("label", {}, label, select), select];
}
