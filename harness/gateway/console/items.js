// The things that the chat and the timeline show.

/** @import { Item } from "./types" */

const UNSETTLED = ["queued", "sent", "seen"];

let ids = 0;

/** @type {(fields: object) => Item} */
export const item = (fields) => ({ key: ++ids, version: 0, ...fields });

/** @type {(changed: Item, fields: object) => Item} */
export const change = (changed, fields) => Object.assign(changed, fields, { version: ++ids });

/** @param {Item} message */
export const settled = (message) => !UNSETTLED.includes(message.state);
