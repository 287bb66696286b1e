// Posts that did not go out to their chats, from every outbox that the token reaches.

import { app, attempt } from "./app.js";
import { show } from "./dialog.js";
import { $, button, h, setText, words } from "./dom.js";
import { capital, count, moment } from "./words.js";

/** @type {{name: string, given_up: number}[]} */
let failing = [];

const pathOf = (name) => `v1/outboxes/${encodeURIComponent(name)}`;

export async function refreshPosts() {
  const { outboxes } = await app.api.call("GET", "v1/outboxes");
  failing = outboxes.filter((outbox) => outbox.given_up);
  const total = failing.reduce((sum, outbox) => sum + outbox.given_up, 0);
  $("posts").hidden = !total;
  setText($("posts"), `${count(total, "post")} did not go out`);
}

function postView({ outbox, key, session, text, reason, at }) {
  const outcome = h("p.quiet", { role: "status" }, capital(reason ?? ""));
  const resend = button("Send again", async () => {
    const post = await attempt("POST", `${pathOf(outbox)}/posts/${encodeURIComponent(key)}/resend`);
    if (post?.state === "waiting") {
      outcome.textContent = "It waits to go out again";
      resend.remove();
    } else outcome.textContent = post?.reason ?? $("error").textContent;
  }, "small.manages");
  return h("li.post", {},
    h("bdi.quiet", {}, `${session} · ${outbox} · ${moment(at)}`), words(text), outcome, resend);
}

$("posts").onclick = async () => {
  const pages = await Promise.all(failing.map(({ name }) => attempt("GET", `${pathOf(name)}/given-up`)));
  const posts = pages.flatMap((page) => page?.posts ?? []);
  show("Posts that did not go out", [h("ul", {}, posts.map(postView))]);
};
