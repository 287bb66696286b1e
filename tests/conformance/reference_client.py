"""A small client of Codex with its driver, which shares no code with Midturn.

With no argument it steers, and is right. Its arguments switch on other honest designs (`queues`,
`refuses`) and faults, each of which stands in an `on(...)` below.
"""

import asyncio
import itertools
import json
import os
import sys
from contextlib import suppress


def on(switch):
    return switch in sys.argv[1:]


def tell(type, **members):
    print(json.dumps({"type": type, **members}), flush=True)


class Refused(Exception):
    pass


class Codex:
    def __init__(self, start):
        self.binary, self.cwd = start["codex"], start["cwd"]
        self.sessions, self.by_thread, self.asked, self.approvals = {}, {}, {}, {}
        self.ids = itertools.count()
        self.starting = asyncio.Lock()
        self.process = self.reader = None

    async def ensure_running(self):
        async with self.starting:
            if self.process:
                return
            pipe, limit = asyncio.subprocess.PIPE, 2**16 if on("short-lines") else 2**30
            self.process = await asyncio.create_subprocess_exec(
                self.binary, "app-server", stdin=pipe, stdout=pipe, limit=limit
            )
            self.reader = asyncio.create_task(self.read())
            info, abilities = {"name": "reference", "version": "1"}, {"experimentalApi": True}
            await self.call("initialize", clientInfo=info, capabilities=abilities)
            self.write(method="initialized")

    def write(self, **frame):
        self.process.stdin.write(json.dumps(frame).encode() + b"\n")

    async def call(self, method, **params):
        if not self.process:
            raise Refused("Codex has gone")
        id = next(self.ids)
        self.asked[id] = asyncio.Future()
        self.write(id=id, method=method, params=params)
        reply = await self.asked[id]
        if "error" in reply:
            raise Refused(json.dumps(reply["error"]))
        return reply["result"]

    async def read(self):
        with suppress(ValueError):
            async for line in self.process.stdout:
                text = line.decode()
                await self.take(json.loads(text.splitlines()[0] if on("splits-lines") else text))
        if on("dies-with-codex"):
            print("a long log\n" * 1000 + "Codex has gone", file=sys.stderr, flush=True)
            os._exit(1)
        self.process = None
        while self.asked:
            self.asked.popitem()[1].set_result({"error": "Codex has gone"})
        for session in self.sessions.values():
            session.inbox.put_nowait(("crash", None))

    async def take(self, frame):
        if "method" not in frame:
            self.asked.pop(frame["id"]).set_result(frame)
            return
        if on("dies-of-news") and frame["method"].startswith("thread/sample/"):
            raise ValueError(frame["method"])
        params = frame.get("params", {})
        session = self.by_thread.get(params.get("threadId"))
        if "id" in frame:
            await self.ask(session, frame["id"])
        elif session or on("ignores-thread-ids"):
            (session or self.sessions["a"]).inbox.put_nowait((frame["method"], params))

    async def ask(self, session, id):
        if on("approves-all"):
            self.write(id=id, result={"decision": "accept"})
            return
        self.approvals[str(id)] = id, asyncio.Event()
        tell("approval", session=session.name, request=str(id))
        if on("reader-waits"):
            await self.approvals[str(id)][1].wait()

    def decide(self, request, approve):
        id, decided = self.approvals[request]
        accept = approve or on("ignores-denial")
        self.write(id=id, result={"decision": "accept" if accept else "decline"})
        decided.set()


class Session:
    """Handles its orders and its thread's notifications one at a time."""

    def __init__(self, codex, name):
        self.codex, self.name = codex, name
        self.inbox = asyncio.Queue()
        self.waiting, self.open = [], []
        self.thread = self.turn = None
        self.loaded = self.started = self.refused = self.stopping = False
        self.task = asyncio.create_task(self.run())

    async def run(self):
        while True:
            method, params = await self.inbox.get()
            with suppress(Refused):
                await self.handle(method, params)
            await self.deliver()

    def call(self, method, **params):
        return self.codex.call(method, **{"threadId": self.thread, **params})

    async def handle(self, method, params):
        match method:
            case "send":
                self.waiting.append(params)
            case "stop":
                await self.stop()
            case "crash":
                self.crashed()
            case "turn/started":
                self.turn, self.started = params["turn"]["id"], True
                if self.stopping and not on("interrupts-early"):
                    await self.call("turn/interrupt", turnId=self.turn)
            case "item/started" if params["item"]["type"] != "userMessage":
                for message in self.open:
                    message["seen"] = message.get("echoed")
            case "item/completed":
                self.item_completed(params["item"])
            case "turn/completed":
                await self.turn_completed(params["turn"]["status"])

    def item_completed(self, item):
        for message in self.open:
            if item.get("clientId") == message["id"]:
                message["echoed"] = True
        if item["type"] == "agentMessage":
            for _ in range(2 if on("replies-twice") else 1):
                tell("reply", session="a" if on("one-room") else self.name, text=item["text"])

    async def turn_completed(self, status):
        self.turn, self.started, self.refused = None, False, False
        ended, self.open = self.open, []
        well = status == "completed" or on("ignores-status")
        for message in ended:
            if not (message.get("echoed") or on("trusts-acknowledgement")):
                tell("outcome", id=message["id"], status="undelivered")
            elif not well:
                tell("outcome", id=message["id"], status="failed")
            elif message.get("seen") or on("trusts-echo") or on("ignores-status"):
                tell("outcome", id=message["id"], status="answered")
            elif on("disowns-unseen"):
                tell("outcome", id=message["id"], status="undelivered")
            elif on("resends-unseen"):
                self.waiting.append(message)
            else:
                self.open.append(message)
        if self.open:
            self.turn = (await self.call("turn/start", input=[]))["turn"]["id"]
        elif self.stopping:
            await self.finish_stop()

    async def deliver(self):
        while self.waiting and not self.stopping:
            if self.turn and (self.refused or on("queues")):
                return
            message = self.waiting.pop(0)
            params = {
                "input": [{"type": "text", "text": message["text"]}],
                "clientUserMessageId": message["id"],
            }
            if self.turn:
                await self.steer(message, params)
                continue
            try:
                await self.load()
                self.turn = (await self.call("turn/start", **params))["turn"]["id"]
                self.open.append(message)
            except Refused as error:
                tell("outcome", id=message["id"], status="undelivered", detail=str(error))

    async def steer(self, message, params):
        if on("refuses"):
            tell("outcome", id=message["id"], status="undelivered")
            return
        try:
            for _ in range(2 if on("steers-twice") else 1):
                await self.call("turn/steer", expectedTurnId=self.turn, **params)
            self.open.append(message)
        except Refused as error:
            if on("drops-late") and "no active turn" in str(error):
                tell("outcome", id=message["id"], status="answered")
            elif on("drops-refused") and "review" in str(error):
                tell("outcome", id=message["id"], status="failed")
            else:
                self.refused = True
                self.waiting.insert(0, message)

    async def load(self):
        await self.codex.ensure_running()
        if not self.thread or on("no-history") or (on("no-resume") and not self.loaded):
            config = {"features.goals": not on("no-goals")}
            started = await self.codex.call("thread/start", cwd=self.codex.cwd, config=config)
            self.thread = started["thread"]["id"]
        elif not self.loaded:
            await self.call("thread/resume", excludeTurns=True)
        self.codex.by_thread[self.thread], self.loaded = self, True

    async def stop(self):
        self.stopping = True
        if not on("leaves-goal"):
            with suppress(Refused):
                await self.call("thread/goal/set", status="paused")
        if not self.turn:
            await self.finish_stop()
        elif self.started or on("interrupts-early"):
            try:
                await self.call("turn/interrupt", turnId=self.turn)
            except Refused:
                if on("interrupts-early"):
                    await self.finish_stop()

    async def finish_stop(self):
        threads = [self.thread]
        if not on("leaves-subagents"):
            children = await self.codex.call("thread/list", ancestorThreadId=self.thread)
            for child in children["data"]:
                threads.append(child["id"])
                await self.call("turn/interrupt", threadId=child["id"], turnId="")
        if not on("leaves-commands"):
            for thread in threads:
                await self.call("thread/backgroundTerminals/clean", threadId=thread)
        self.stopping = False
        tell("stopped", session=self.name)

    def crashed(self):
        ended, self.open = self.open, []
        self.turn, self.loaded, self.started = None, False, False
        if on("resends-after-crash"):
            self.waiting += ended
        elif not on("silent-after-crash"):
            for message in ended:
                tell("outcome", id=message["id"], status="failed")


async def main():
    codex = Codex(json.loads(sys.stdin.readline()))
    unsupported = {"client.crash": "It does not restart Codex."} if on("modest") else {}
    tell("ready", version=1, name="reference 1", unsupported=unsupported)
    while line := await asyncio.to_thread(sys.stdin.readline):
        order = json.loads(line)
        if order["type"] == "decide":
            codex.decide(order["request"], order["approve"])
            continue
        name = order["session"]
        if name not in codex.sessions:
            codex.sessions[name] = Session(codex, name)
        codex.sessions[name].inbox.put_nowait((order["type"], order))


asyncio.run(main())
