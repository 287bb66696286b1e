// What outlives a reload. It belongs to the tab, and goes with the token.
//
// A small value is kept in `sessionStorage`. That holds only about 5 MB, so a large one is kept in
// IndexedDB, under an id that `sessionStorage` holds. IndexedDB outlives the tab, so each load
// deletes what other tabs left there over a week ago.

const SMALL = "midturn:";
const LARGE = "midturn-large:";
const MAX_SMALL_CHARS = 20_000;
const WEEK_MS = 7 * 24 * 3600 * 1000;

const values = new Map();
/** The keys whose values a reload would lose. */
const unsaved = new Set();
/** The keys whose values this load did not find. */
const lost = new Set();
/** @type {Promise<IDBDatabase> | undefined} */
let database;
let isForgotten = false;
let onFailure = () => {};

/** @param {string} key */
export const recall = (key) => values.get(key) ?? null;

/** @param {string} key Whether its value was lost in the reload. It is told only once. */
export const takeLoss = (key) => lost.delete(key);

/** @param {() => void} handler Called when a value will last only as long as the page. */
export function onMemoryFailure(handler) {
  onFailure = handler;
}

/**
 * @param {string} key
 * @param {unknown} value An empty one is forgotten.
 */
export function remember(key, value) {
  if (isForgotten) return;
  erase(key);
  if (!value) return;
  values.set(key, value);
  unsaved.add(key);
  write(key, value).then(() => values.get(key) === value && unsaved.delete(key), onFailure);
}

/** Nothing is kept from now on, so that no retry writes anything back before the page has gone. */
export async function forgetAll() {
  isForgotten = true;
  unsaved.clear();
  for (const key of keysWith(SMALL)) sessionStorage.removeItem(SMALL + key);
  for (const key of keysWith(LARGE)) sessionStorage.removeItem(LARGE + key);
  await transact("readwrite", (store) => store.clear()).catch(() => {});
}

/** @type {(key: string, value: unknown) => Promise<void>} */
async function write(key, value) {
  const json = JSON.stringify(value);
  if (json.length <= MAX_SMALL_CHARS) return sessionStorage.setItem(SMALL + key, json);
  const id = `${Date.now()} ${Math.random()}`;
  sessionStorage.setItem(LARGE + key, id);
  await transact("readwrite", (store) => store.put(json, id));
}

/** @param {string} key */
function erase(key) {
  const id = sessionStorage.getItem(LARGE + key);
  if (id) transact("readwrite", (store) => store.delete(id)).catch(() => {});
  sessionStorage.removeItem(LARGE + key);
  sessionStorage.removeItem(SMALL + key);
  values.delete(key);
  unsaved.delete(key);
}

/** @param {string} prefix */
const keysWith = (prefix) =>
  Object.keys(sessionStorage).filter((key) => key.startsWith(prefix))
    .map((key) => key.slice(prefix.length));

/**
 * Gives the request's result once its transaction is committed.
 * @type {(mode: IDBTransactionMode, ask: (store: IDBObjectStore) => IDBRequest) => Promise<any>}
 */
async function transact(mode, ask) {
  database ??= new Promise((resolve, reject) => {
    const opening = indexedDB.open("midturn");
    opening.onupgradeneeded = () => opening.result.createObjectStore("values");
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
  const transaction = (await database).transaction("values", mode);
  const request = ask(transaction.objectStore("values"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

async function load() {
  for (const key of keysWith(SMALL)) values.set(key, JSON.parse(sessionStorage[SMALL + key]));
  for (const key of keysWith(LARGE)) {
    const id = sessionStorage[LARGE + key];
    const json = await transact("readonly", (store) => store.get(id)).catch(() => null);
    if (json) values.set(key, JSON.parse(json));
    else {
      lost.add(key);
      erase(key);
    }
  }
}

async function deleteAbandoned() {
  const own = keysWith(LARGE).map((key) => sessionStorage[LARGE + key]);
  const old = IDBKeyRange.upperBound(`${Date.now() - WEEK_MS}`);
  for (const id of await transact("readonly", (store) => store.getAllKeys(old))) {
    if (!own.includes(id)) await transact("readwrite", (store) => store.delete(id));
  }
}

addEventListener("beforeunload", (event) => unsaved.size > 0 && event.preventDefault());
await load();
deleteAbandoned().catch(() => {});
