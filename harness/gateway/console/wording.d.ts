// The server makes wording.js from the tables in harness/wording.py.

export const DURING_RUN: Record<string, string>;
export const FALLBACKS: Record<string, string>;
export const MODES: Record<string, string>;
export const REQUEST_OUTCOMES: Record<string, string>;
export const REQUEST_TITLES: Record<string, string>;
export const TOOL_STATUSES: Record<string, string>;
export const VIA_LABELS: Record<string, string>;
export const WHY_WAITING: Record<string, string>;
