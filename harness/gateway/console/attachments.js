// Files: those that the agent made, and those that a person attaches.

import { at } from "./api.js";
import { app, complain } from "./app.js";
import { button, exact, h } from "./dom.js";
import { size } from "./words.js";

/** Not SVG, which can hold script. */
const IMAGES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const MAX_BYTES = 20 * 1024 * 1024;
const SAVE_MS = 60_000;

/** @type {(session: string, file: import("./types").Item) => HTMLElement[]} */
export function attachment(session, file) {
  const load = async (type) => {
    const bytes = await app.api.bytes(at(session, `attachments/${encodeURIComponent(file.id)}`));
    return URL.createObjectURL(new Blob([bytes], { type }));
  };
  const save = async () => {
    const href = await load("application/octet-stream");
    h("a", { href, download: file.name }).click();
    setTimeout(() => URL.revokeObjectURL(href), SAVE_MS);
  };
  const caption = h("p.file", {},
    h("bdi", {}, exact(file.name)),
    h("span.result", {}, size(file.size)),
    button("Download", () => save().catch((error) => complain(error.message)), "small"));
  if (!IMAGES.includes(file.media_type)) return [caption];
  const image = h("img", { alt: file.name, onload: ({ target }) => URL.revokeObjectURL(target.src) });
  load(file.media_type).then((src) => image.setAttribute("src", src), () => image.remove());
  return [image, caption];
}

/** @param {File} file */
function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read`));
    reader.readAsDataURL(file);
  });
}

/**
 * @param {File} file
 * @returns {Promise<import("./types").Chosen>}
 */
export async function readChosen(file) {
  if (file.size > MAX_BYTES) throw new Error(`The file ${file.name} is over ${size(MAX_BYTES)}`);
  const url = await asDataUrl(file);
  if (IMAGES.includes(file.type)) return { name: file.name, image: url, data: "" };
  return { name: file.name, data: url.split(";base64,")[1] ?? "" };
}
