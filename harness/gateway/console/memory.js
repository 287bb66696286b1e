// What outlives a reload. It is kept in the tab's `sessionStorage`, and goes with the token.

const PREFIX = "midturn:";

/** @param {string} key */
export const recall = (key) => JSON.parse(sessionStorage.getItem(PREFIX + key) ?? "null");

/**
 * @param {string} key
 * @param {unknown} value An empty one is forgotten.
 */
export function remember(key, value) {
  sessionStorage.removeItem(PREFIX + key);
  try {
    if (value) sessionStorage.setItem(PREFIX + key, JSON.stringify(value));
  } catch {
    // It is over the browser's quota, and so lasts only as long as the page.
  }
}

export function forgetAll() {
  for (const key of Object.keys(sessionStorage)) {
    if (key.startsWith(PREFIX)) sessionStorage.removeItem(key);
  }
}
