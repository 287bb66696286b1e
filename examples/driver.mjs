// A small Codex client and its driver, on Node's standard library. It keeps a message that comes
// in mid-turn for the next turn. Judge it with: midturn conformance --client "node driver.mjs"
import { spawn } from "node:child_process";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

const tell = (type, members) => console.log(JSON.stringify({ type, ...members }));
const orders = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
const start = JSON.parse((await orders.next()).value);

const codex = spawn(start.codex, ["app-server"], { stdio: ["pipe", "pipe", "inherit"] });
const write = (frame) => codex.stdin.write(`${JSON.stringify(frame)}\n`);
const gone = new Promise((_, reject) => codex.on("close", () => reject(Error("Codex has exited"))));
gone.catch(() => {}); // Whoever waits for Codex reports it.
codex.stdin.on("error", () => {});

const calls = []; // By request id, the function that takes its reply.
const sessions = new Map();

async function call(method, params) {
  write({ id: calls.length, method, params });
  const replied = new Promise((resolve) => calls.push(resolve));
  const { result, error } = await Promise.race([replied, gone]);
  if (error) throw Error(error.message);
  return result;
}

let rest = ""; // Node's readline would also end a line at U+2028, which Codex does not escape.
codex.stdout.setEncoding("utf8").on("data", (chunk) => {
  const lines = (rest + chunk).split("\n");
  rest = lines.pop();
  for (const line of lines) hear(JSON.parse(line));
});

function hear({ id, method, params, ...reply }) {
  const session = [...sessions.values()].find((each) => each.threadId === params?.threadId);
  if (!method) {
    calls[id](reply);
  } else if (session && /^item\/(commandExecution|fileChange)\/requestApproval$/.test(method)) {
    tell("approval", { session: session.name, request: JSON.stringify(id) });
  } else if (id !== undefined) {
    write({ id, error: { code: -32601, message: "not supported" } });
  } else if (session && method === "item/completed" && params.item.type === "agentMessage") {
    tell("reply", { session: session.name, text: params.item.text });
  } else if (method === "turn/completed") {
    session?.endTurn?.(params.turn.status);
  }
}

async function runTurn(session, text) {
  // Goals and subagents outlive an interrupt, so a client that cannot stop them turns them off.
  const config = { "features.goals": false, "agents.enabled": false };
  session.threadId ??= (await call("thread/start", { cwd: start.cwd, config })).thread.id;
  const ended = new Promise((resolve) => (session.endTurn = resolve));
  const input = [{ type: "text", text }];
  session.turnId = (await call("turn/start", { threadId: session.threadId, input })).turn.id;
  return Promise.race([ended, gone]);
}

function send(name, message) {
  if (!sessions.has(name)) sessions.set(name, { name, threadId: null, waiting: [] });
  const session = sessions.get(name);
  session.waiting.push(message);
  session.working ??= work(session);
}

async function work(session) {
  while (session.waiting.length) {
    const { id, text } = session.waiting.shift();
    const detail = await runTurn(session, text).catch((error) => error.message);
    tell("outcome", { id, status: detail === "completed" ? "answered" : "failed", detail });
  }
  session.working = null;
}

async function stop(name) {
  const session = sessions.get(name);
  for (const { id } of session.waiting.splice(0)) tell("outcome", { id, status: "undelivered" });
  // Codex refuses an interrupt in a turn's first moment, so ask until it takes one.
  const interrupt = ({ threadId, turnId }) => call("turn/interrupt", { threadId, turnId });
  while (session.working && !(await interrupt(session).catch(() => false))) await sleep(50);
  // A command outlives the interrupt of its turn.
  await call("thread/backgroundTerminals/clean", { threadId: session.threadId });
}

const clientInfo = { name: "example", version: "1" };
await call("initialize", { clientInfo, capabilities: { experimentalApi: true } });
write({ method: "initialized" });
const unsupported = { "client.crash.resume": "It does not restart Codex." };
tell("ready", { version: 1, name: "examples/driver.mjs", unsupported });

for await (const line of orders) {
  const { type, session, id, text, request, approve } = JSON.parse(line);
  const decision = approve ? "accept" : "decline";
  if (type === "send") send(session, { id, text });
  if (type === "decide") write({ id: JSON.parse(request), result: { decision } });
  if (type === "stop") stop(session).catch(console.error).then(() => tell("stopped", { session }));
}
codex.stdin.end();
