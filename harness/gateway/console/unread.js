// How far each session has been read. It is kept in `localStorage`, so that it outlasts the tab.

const KEY = `midturn:read:${location.pathname}`;
const MAX_MARKS = 1000;

/** @type {number | undefined} All that is no newer counts as read, in every session. */
let floor;
/** @type {Map<string, number>} By session, the time of the last thing that was read. */
let marks = new Map();

function load() {
  try {
    const stored = JSON.parse(localStorage.getItem(KEY) ?? "{}");
    floor = stored.floor;
    marks = new Map(stored.marks);
  } catch {
    // The browser keeps nothing for this page, so the marks last as long as it does.
  }
}

function save() {
  try {
    localStorage.setItem(KEY, JSON.stringify({ floor, marks: [...marks] }));
  } catch {
    // As in `load`.
  }
}

/** @param {number} at What happened up to then, before the very first visit, is not news. */
export function beginReading(at) {
  if (floor !== undefined) return;
  floor = at;
  save();
}

/** @type {(session: string, activeAt: number) => boolean} */
export const isUnread = (session, activeAt) =>
  activeAt > Math.max(marks.get(session) ?? 0, floor ?? Infinity);

/** @type {(session: string, at: number) => void} */
export function markRead(session, at) {
  if (!isUnread(session, at)) return;
  marks.set(session, at);
  if (marks.size > MAX_MARKS) {
    const oldest = Math.min(...marks.values());
    marks = new Map([...marks].filter(([, mark]) => mark > oldest));
    floor = oldest;
  }
  save();
}

export function forgetReadMarks() {
  floor = Infinity; // Nothing is unread now, so nothing is saved before the page has gone.
  try {
    localStorage.removeItem(KEY);
  } catch {
    // As in `load`.
  }
}

// Another tab has read something.
addEventListener("storage", ({ key }) => key === KEY && load());
load();
