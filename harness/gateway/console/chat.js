// The conversation: a page of entries, which follows the newest or turns as its reader scrolls.

import { $, reconcile } from "./dom.js";
import { entryVersion, entryView } from "./entries.js";
import { sendsOf } from "./sends.js";

/** @import { Session } from "./session.js" */

const NEAR_THE_END_PX = 60;
const TURN_AHEAD_PX = 400;

const scroller = $("scroller");
let pinned = true;
let lastTop = 0;

export function toTheEnd() {
  pinned = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

/** @param {Session} session The last page is drawn at once: the end of another is not the end. */
export function showNewest(session) {
  session.showNewest();
  pinned = true;
  showChat(session);
}

/** @param {Session} session */
export function showChat(session) {
  const page = session.page();
  const sends = sendsOf(session.key);
  const live = session.link === "live";
  // A refused message shows once: as the item that can be sent again.
  const entries = page.entries.filter(
    (entry) => entry.state !== "rejected" || !sends.some((each) => each.id === entry.id));
  scroller.ariaBusy = String(Boolean(session.story.draft) || !live);
  $("welcome").hidden = !live || entries.length + sends.length > 0;
  $("show-earlier").hidden = !page.earlier;
  $("show-later").hidden = !page.later;
  $("show-earlier").onclick = () => turnPage(() => session.showEarlier(), session);
  $("show-later").onclick = () => turnPage(() => session.showLater(), session);
  $("newest").hidden = pinned && !page.later;
  $("newest").onclick = () => showNewest(session);
  reconcile($("entries"), entries, (entry) => entry.key, (entry) => entryView(entry, session),
    (entry) => entryVersion(entry, session));
  if (pinned) toTheEnd();
  if (live) session.completion.fill(page);
}

/** What the reader was looking at stays where it was. */
function turnPage(turn, session) {
  pinned = false;
  showChat(session); // An entry that is due to be drawn again would be lost as an anchor.
  const { top } = scroller.getBoundingClientRect();
  const anchor = [...$("entries").children].find((li) => li.getBoundingClientRect().bottom > top);
  const before = anchor?.getBoundingClientRect().top ?? 0;
  turn();
  showChat(session);
  if (anchor?.isConnected) scroller.scrollTop += anchor.getBoundingClientRect().top - before;
  lastTop = scroller.scrollTop;
}

// The chat follows the newest text, unless its reader has scrolled up. It turns its own pages.
scroller.addEventListener("scroll", () => {
  const { scrollHeight, scrollTop, clientHeight } = scroller;
  const [earlier, later] = [$("show-earlier"), $("show-later")];
  const below = scrollHeight - scrollTop - clientHeight;
  const moved = scrollTop - lastTop;
  lastTop = scrollTop;
  if (below < NEAR_THE_END_PX) pinned = later.hidden;
  else if (moved < 0) pinned = false;
  $("newest").hidden = pinned;
  if (pinned) return;
  if (moved < 0 && scrollTop < TURN_AHEAD_PX && !earlier.hidden) earlier.click();
  if (moved > 0 && below < TURN_AHEAD_PX && !later.hidden) later.click();
});
const follower = new ResizeObserver(() => pinned && toTheEnd());
follower.observe(scroller);
follower.observe($("entries"));
