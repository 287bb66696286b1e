// The shapes that the modules share. /openapi.json describes those that come from the server.

export interface Question {
  id: string;
  text: string;
  options: string[];
  secret: boolean;
  options_only: boolean;
  required: boolean;
  type: "string" | "boolean" | "integer" | "number" | "array";
}

export interface Request {
  session: string;
  request_id: string;
  at: number;
  timeout_s: number;
  kind: "command" | "file_change" | "permissions" | "question" | "elicitation";
  summary: string;
  detail: string;
  questions: Question[];
  covers: string[];
  sender: string | null;
  role: string | null;
}

export interface Waiting {
  id: string;
  preview: string;
  sender: string | null;
  role: string | null;
  why: string;
  edited_by: string | null;
  editor_role: string | null;
}

export interface Status {
  state: string;
  waiting: Waiting[];
  approvals: Request[];
  subagents: { id: string; task: string }[];
  background: { id: string; command: string }[];
  settings?: { mode: string };
  goal?: { objective: string; state: string; tokens_used: number } | null;
  run?: string | null;
  paused?: string | null;
  profile?: string | null;
  model?: string | null;
  effort?: string | null;
  role?: string | null;
  cwd?: string | null;
  worktree?: boolean;
  owner?: string | null;
}

export interface Summary {
  session: string;
  state: string;
  approvals: number;
  title: string | null;
  active_at: number | null;
}

export interface Access {
  token: { name: string | null; roles: string[]; prefix: string; read_only: boolean };
  roles: string[];
  default_role: string | null;
  profiles: string[];
}

export type Action =
  | "approve" | "deny" | "answer" | "answer_form" | "stop" | "edit" | "retry" | "cancel" | "promote";

export interface Allowed { commands: string[]; actions: Record<string, Action[]> }

export interface Tree {
  tag: string;
  children: (Tree | string)[];
  href?: string;
  path?: string;
  start?: number;
  language?: string;
  align?: string;
}

/** Something that the page shows. It is drawn again when its `version` changes. */
export interface Item { key: number; version: number; [field: string]: any }

export interface Episode {
  from: number;
  to?: number;
  latest: number;
  runCount: number;
  scale: import("./scale.js").Scale;
  messages: Item[];
  runs: Item[];
  model: Item[];
  tools: Item[];
  requests: Item[];
  outages: Item[];
}

/** An attached file. An image is a data URL, and any other file's `data` is base64. */
export interface Chosen { name: string; image?: string; data: string }

export interface Content { text: string; files: Chosen[] }

export interface Stop {
  session: string;
  background: boolean;
  role?: string;
  state: "sending" | "unsure" | "refused";
  why?: string;
}

export interface Send extends Content {
  id: string;
  session: string;
  sender?: string;
  role?: string;
  state: "waiting" | "sending" | "unsure" | "withdrawing" | "unsent";
  why?: string;
}
