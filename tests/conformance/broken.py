"""Servers that are wrong on purpose: the real binary, behind a layer that rewrites its frames."""

import json
import re
from contextlib import asynccontextmanager


class Fault:
    """Each hook takes a frame's text, and returns the frames to pass on in its place."""

    def up(self, frame):
        return [frame]

    def down(self, frame):
        return [frame]


class Sub(Fault):
    """Replace a pattern in the server's frames or, with `up`, in the client's."""

    def __init__(self, pattern, replacement, *, where="", up=False):
        def rewrite(frame):
            return [re.sub(pattern, replacement, frame) if re.search(where, frame) else frame]

        setattr(self, "up" if up else "down", rewrite)


class Copies(Fault):
    """Drop or repeat the server's frames that match."""

    def __init__(self, pattern, count):
        self.down = lambda frame: [frame] * (count if re.search(pattern, frame) else 1)


class Pretend(Fault):
    """Answer matching requests, after the first `skip`, without the server acting on them."""

    def __init__(self, pattern, *, skip=0, then=lambda params: [], **reply):
        self.pattern, self.skip, self.then, self.reply = pattern, skip, then, reply
        self.taken = {}

    def up(self, frame):
        if not re.search(self.pattern, frame):
            return [frame]
        self.skip -= 1
        if self.skip >= 0:
            return [frame]
        request = json.loads(frame)
        self.taken[request["id"]] = request["params"]
        return [json.dumps({"id": request["id"], "method": "thread/loaded/list", "params": {}})]

    def down(self, frame):
        reply = json.loads(frame)
        if "method" in reply or reply["id"] not in self.taken:
            return [frame]
        more = self.then(self.taken.pop(reply["id"]))
        return [json.dumps(each) for each in [{"id": reply["id"], **self.reply}, *more]]


class Early(Fault):
    """Send a notification as soon as the client has sent a matching request."""

    def __init__(self, pattern, make):
        self.pattern, self.make, self.due = pattern, make, []

    def up(self, frame):
        if re.search(self.pattern, frame):
            self.due += map(json.dumps, self.make(json.loads(frame)["params"]))
        return [frame]

    def down(self, frame):
        due, self.due = self.due, []
        return [*due, frame]


class Repeats(Fault):
    """Send a frame of the server's again, after a later one."""

    def __init__(self, pattern, *, after):
        self.pattern, self.after, self.kept = pattern, after, []

    def down(self, frame):
        if re.search(self.pattern, frame):
            self.kept.append(frame)
        return [frame, *self.kept] if re.search(self.after, frame) else [frame]


class Once(Fault):
    """Drop a frame of the server's if the text that matches has been sent before."""

    def __init__(self, pattern):
        self.pattern, self.sent = pattern, set()

    def down(self, frame):
        found = set(re.findall(self.pattern, frame))
        if found & self.sent:
            return []
        self.sent |= found
        return [frame]


class After(Fault):
    """Apply a fault to the server's frames, once the client has sent a matching request."""

    def __init__(self, pattern, fault):
        self.pattern, self.fault = pattern, fault

    def up(self, frame):
        if re.search(self.pattern, frame):
            self.down = self.fault.down
        return [frame]


class EndsCommands(Fault):
    """End a turn's commands with its interrupt, and report the turn's end only after theirs."""

    def __init__(self):
        self.held, self.ended = [], False

    def up(self, frame):
        if "turn/interrupt" not in frame:
            return [frame]
        params = {"threadId": json.loads(frame)["params"]["threadId"]}
        clean = {"id": "own", "method": "thread/backgroundTerminals/clean", "params": params}
        return [frame, json.dumps(clean)]

    def down(self, frame):
        self.ended |= "item/completed" in frame and "commandExecution" in frame
        if '"id":"own"' in frame:
            return []
        self.held.append(frame)
        if not self.ended and any("turn/completed" in each for each in self.held):
            return []
        held, self.held = self.held, []
        return held


class ReloadsLogin(Fault):
    """Take up the key in the changed file when asked about the account."""

    def up(self, frame):
        login = '"account/login/start","params":{"type":"apiKey","apiKey":"new-key"}'
        return [frame.replace('"account/read","params":{}', login)]

    def down(self, frame):
        return [frame.replace('"result":{"type":"apiKey"}', '"result":{"requiresOpenaiAuth":true}')]


def accepts(pattern, **options):
    return Pretend(pattern, result={"turnId": "any"}, **options)


def refuses(pattern, message="no", **options):
    return Pretend(pattern, error={"code": -32600, "message": message}, **options)


def completed(params, **item):
    turn = params.get("expectedTurnId", "any")
    params = {"threadId": params["threadId"], "turnId": turn, "completedAtMs": 0, "item": item}
    return [{"method": "item/completed", "params": params}]


def echo(params):
    client_id = params["clientUserMessageId"]
    return completed(params, type="userMessage", id="echo", clientId=client_id, content=[])


class _Rewriter:
    def __init__(self, inner, faults):
        self.inner, self.faults = inner, faults

    def through(self, hook, lines):
        frames = [line.decode() for line in lines]
        for fault in self.faults:
            frames = [new for frame in frames for new in getattr(fault, hook)(frame)]
        return [frame.encode() for frame in frames]

    async def send(self, frame):
        await self.inner.send(b"\n".join(self.through("up", frame.split(b"\n"))))

    async def receive(self):
        while not (frames := self.through("down", await self.inner.receive())):
            pass
        return frames


def layer(*faults):
    @asynccontextmanager
    async def wrap(opener):
        async with opener as inner:
            yield _Rewriter(inner, faults)

    return wrap
