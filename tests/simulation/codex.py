"""A model of `codex app-server`: its processes, its stored threads and its methods."""

import itertools
from typing import NamedTuple

import msgspec

from protocol import ConnectionClosed
from tests.simulation.turns import Input, Thread, Turn
from tests.simulation.wire import LATER, Refusal, Wire

MAX_INPUT_CHARS = 6000
"""Stands for the real limit, which would make each large message cost a megabyte."""
MAX_UNANSWERED = 100
POISON = "(refused)"
"""Marks content that passes the harness's checks and fails Codex's."""


class Copy(NamedTuple):
    """A fork that is still being filled.

    No session here returns to a thread that it has left. So once the fork is used, it takes its
    source's place, as the same `Thread` under a new id.
    """

    source: Thread
    turns: int
    put_back: list[str]


class Codex:
    """What outlives a process: the installation, and the threads on its disk."""

    def __init__(self, world):
        self.threads = {}
        self.copies = {}
        self.server = self.wire = None
        self._world = world
        self._failed_launches = 0

    def connect(self):
        world = self._world
        if not self._failed_launches and self.server and world.weather.strikes("failed_launch"):
            self._failed_launches = world.weather.pick(1, 1, 2, 6)
        if self._failed_launches:
            self._failed_launches -= 1
            raise ConnectionClosed("Codex did not start")
        if not ("remote" in world.weather and self.server and self.server.alive):
            self.server = Server(world, self.threads)
        self.wire = Wire(world, self.server)
        self.server.wires.append(self.wire)
        return self.wire


class Server:
    def __init__(self, world, threads):
        self.alive = True
        self.wires = []
        self._world, self._weather = world, world.weather
        self._threads = threads
        self._request_ids = itertools.count()
        self._asked = {}

    # The process

    def crash(self):
        self._world.note("codex", "crashes")
        self._exit(orphans="remote" not in self._weather)

    def hang_up(self, wire):
        self.wires.remove(wire)
        if "remote" not in self._weather:
            self._world.agenda.after(self._weather.pick(0, 0.1, 0.1, 1), self._exit)

    def _exit(self, orphans=False):
        if not self.alive:
            return
        self.alive = False
        for wire in self.wires:
            wire.cut()
        for thread in self._threads.values():
            if thread.server is self:
                thread.server, thread.subscribers = None, []
                if thread.turn:
                    thread.turn.end("interrupted")
                for command in list(thread.commands):
                    command.orphan() if orphans else command.end("failed")

    def tempt_fate(self):
        """Called between any two things that Codex does. False if the process has died."""
        weather = self._weather
        if weather.strikes("codex_crash"):
            self.crash()
        elif weather.strikes("host_crash"):
            self._world.host.crash()
        elif self.wires and weather.strikes("silence"):
            self.wires[-1].fall_silent()
        elif self.wires and weather.strikes("disconnect"):
            self.wires[-1].cut()
        elif weather.strikes("outsider"):
            self._world.agenda.after(weather.lag(), self._compact_for_another_client)
        elif weather.strikes("neighbour"):
            self._world.agenda.after(weather.pick(0, 0.1, 1, 3), self._start_for_another_client)
        return self.alive

    def _open_to_others(self):
        """Never during our compaction: its reply names no turn, so nobody could tell two apart."""
        loaded = (t for t in self._threads.values() if t.server is self and t.turns)
        return [t for t in loaded if not (t.parent or self._world.judge.compacting(t))]

    def _start_for_another_client(self):
        if threads := [thread for thread in self._open_to_others() if not thread.turn]:
            self.start_their_turn(self._weather.pick(*threads))

    def start_their_turn(self, thread):
        self._world.note("codex", f"another client starts a turn on {thread.id}")
        return Turn(self._world, thread, "turn", Input("theirs", ["hello"]), "other")

    def _compact_for_another_client(self):
        if threads := self._open_to_others():
            self.start_their_compaction(self._weather.pick(*threads))

    def start_their_compaction(self, thread):
        self._world.note("codex", f"another client compacts {thread.id}")
        if thread.turn:
            thread.turn.end("interrupted")
        return Turn(self._world, thread, "compact", None, "other")

    # What every client hears, subscribed or not

    @property
    def clients(self):
        return [wire for wire in self.wires if wire.initialized]

    def announce_status(self, thread, status):
        self._broadcast("thread/status/changed", threadId=thread.id, status={"type": status})

    def _broadcast(self, method, **params):
        for wire in self.clients:
            wire.write({"method": method, "params": params})

    # Requests to the client

    def ask(self, thread, method, params, on_answer):
        frame = {"id": next(self._request_ids), "method": method, "params": params}
        self._asked[frame["id"]] = thread, frame, on_answer
        thread.tell(frame)

    def withdraw(self, thread):
        for request_id in [id for id, asked in self._asked.items() if asked[0] is thread]:
            del self._asked[request_id]
            thread.notify("serverRequest/resolved", requestId=request_id)

    # Requests from the client

    def hear(self, wire, line):
        replaced = "remote" in self._weather and wire is not self._world.codex.wire
        if (replaced and "late_request" not in self._weather) or not self.alive:
            return
        if not self.tempt_fate():
            return
        self._world.note("->", line)
        try:
            frame = msgspec.json.decode(line)
        except msgspec.DecodeError:
            return
        if "method" not in frame:
            if asked := self._asked.pop(frame["id"], None):
                asked[0].notify("serverRequest/resolved", requestId=frame["id"])
                asked[2](frame.get("result") or {})
            return
        wire.unanswered -= 1
        if wire.unanswered >= MAX_UNANSWERED:
            self._world.judge.broken("flood", "Codex got more requests at once than it answers")
        elif "id" in frame:
            self._serve(wire, frame["id"], frame["method"], frame["params"])

    def _serve(self, wire, request_id, method, params):
        # A host that cannot shake hands at all does not start, and has nothing to be judged on.
        strikes = self._weather.strikes if self._world.host.agent else lambda _: False

        def reply(**body):
            if strikes("lost_reply"):
                self._world.note("codex", f"loses the reply to {request_id}")
            else:
                wire.write({"id": request_id, **body})

        if strikes("lost_request"):
            return self._world.note("codex", f"loses request {request_id}")
        try:
            if strikes("overload"):
                raise Refusal("Server overloaded; retry later.", -32001)
            if (params or {}).get("threadId") in self._world.codex.copies:
                result = self._serve_copy(method, params)
                if result is not None:
                    return reply(result=result)
            name = "_on_" + method.replace("/", "_").lower()
            parts = (self, self._world.goals, self._world.subagents)
            handler = next((getattr(part, name) for part in parts if hasattr(part, name)), None)
            if handler is None:
                raise Refusal(f"Invalid request: unknown variant `{method}`")
            result = handler(params, wire, reply)
        except Refusal as refusal:
            return reply(error=refusal.error)
        return None if result is LATER else reply(result=result)

    def _loaded(self, params):
        thread = self._threads.get(params["threadId"])
        if thread is None or thread.server is not self:
            raise Refusal(f"thread not found: {params['threadId']}")
        return thread

    def _on_initialize(self, params, wire, _):
        wire.initialized = True
        return {"userAgent": "midturn/0.167.0 (simulated)"}

    def _on_hooks_list(self, params, *_):
        hook = {
            "command": "guard",
            "enabled": self._loaded(params).hooked,
            "trustStatus": "trusted",
        }
        return {"data": [{"hooks": [hook]}]}

    def _on_thread_loaded_list(self, params, *_):
        loaded = (id for id, thread in self._threads.items() if thread.server is self)
        ids = sorted(id for id in loaded if id > (params.get("cursor") or ""))
        page = ids[: params.get("limit")]
        return {"data": page, "nextCursor": page[-1] if len(page) < len(ids) else None}

    def _on_thread_start(self, params, wire, reply):
        thread = Thread(self._world.new_id("thread"))
        self._threads[thread.id] = thread
        reply(result=self._load(thread, params, wire))
        self._broadcast("thread/started", thread=thread.describe(self))
        return LATER

    def _on_thread_resume(self, params, wire, reply):
        thread = self._threads.get(params["threadId"])
        if thread is None or not thread.stored:
            raise Refusal(f"no rollout found for thread id {params['threadId']}")
        if thread.server not in (None, self):
            raise Refusal(f"thread {thread.id} already has an active writer")
        result = self._load(thread, params, wire)
        if wanted := params.get("initialTurnsPage"):
            result["initialTurnsPage"] = page = _page(thread, wanted)
            running = thread.turn and thread.turn.started and thread.turn.kind == "turn"
            if running and wanted["itemsView"] == "full":
                page["data"][0]["items"] = list(thread.turn.snapshot.values())
        reply(result=result)
        for asker, frame, _ in self._asked.values():
            if asker is thread:
                wire.write(frame)
        self._world.goals.resumed(thread)
        return LATER

    def _load(self, thread, params, wire):
        thread.server = self
        thread.subscribers = [*(each for each in thread.subscribers if each is not wire), wire]
        thread.hooked = "state" in params.get("config", {}).get("hooks", ())
        result = self._on_thread_read({"threadId": thread.id})
        if "permissions" in params:
            result["activePermissionProfile"] = {"id": params["permissions"]}
        return result

    def _on_thread_read(self, params, *_):
        thread = self._threads.get(params["threadId"])
        if not (thread and thread.stored):
            thread = self._loaded(params)
        return {"thread": thread.describe(self)}

    def _on_config_read(self, params, wire, _):
        return {"config": {}}

    def _on_thread_unsubscribe(self, params, wire, _):
        thread = self._loaded(params)
        thread.subscribers = [each for each in thread.subscribers if each is not wire]
        if thread.turn:
            thread.turn.left = True
        return {"status": "unsubscribed"}

    def _on_thread_turns_list(self, params, *_):
        thread = self._loaded(params)
        if not thread.turns:
            raise Refusal(f"thread {thread.id} is not materialized yet")
        return _page(thread, params)

    def _on_thread_items_list(self, params, *_):
        thread = self._threads.get(params["threadId"])
        if thread is None or not thread.turns:
            raise Refusal("thread/items/list is not supported yet", -32601)
        turns = [each for each in _stored_turns(thread) if each["id"] == params["turnId"]]
        items = [{"item": item} for turn in turns for item in turn.get("items", ())]
        return _newest_first(items, params)

    def _on_thread_revert(self, params, *_):
        thread = self._loaded(params)
        _cut(thread, _index_of(params["beforeTurnId"], thread))
        return {}

    def _on_thread_inject_items(self, params, *_):
        self._world.judge.put_back(self._loaded(params), _user_texts(params["items"]))
        return {}

    def _on_thread_fork(self, params, *_):
        source, id = self._threads[params["threadId"]], self._world.new_id("thread")
        self._world.codex.copies[id] = Copy(source, _index_of(params["beforeTurnId"], source), [])
        result = {"thread": Thread(id).describe(None)}
        if "permissions" in params:
            result["activePermissionProfile"] = {"id": params["permissions"]}
        return result

    def _serve_copy(self, method, params):
        """Returns `None` for a request that shows that the session has moved to the copy."""
        copies, id = self._world.codex.copies, params["threadId"]
        thread, turns, put_back = copies[id]
        match method:
            case "thread/inject_items":
                put_back += _user_texts(params["items"])
                return {}
            case "thread/turns/list":
                kept = {turn.id for turn in thread.turns[:turns]}
                stored = [each for each in _stored_turns(thread) if each["id"] in kept]
                return _newest_first(stored, params)
            case "thread/unsubscribe" | "thread/delete":
                return {}
        del copies[id]
        thread.goal, thread.subscribers = None, []
        _cut(thread, turns)
        self._world.judge.put_back(thread, put_back)
        self._world.judge.renamed(thread.id, id)
        self._threads[id] = self._threads.pop(thread.id)
        thread.id = id
        return None

    def _on_turn_start(self, params, *_):
        thread, given = self._loaded(params), _input(params)
        if turn := thread.turn:
            self._world.judge.turn_collides(thread)
            if turn.kind != "turn":
                text = f"failed to submit: ActiveTurnNotSteerable {{ turn_kind: {turn.kind} }}"
                raise Refusal(text, -32603)
            turn.steer(given)
        else:
            turn = Turn(self._world, thread, "turn", given)
        return {"turn": turn.describe()}

    def _on_review_start(self, params, *_):
        given = Input(None, [params["target"].get("instructions", "")])
        return {"turn": self._replace_turn(params, "review", given).describe()}

    def _on_thread_compact_start(self, params, *_):
        self._replace_turn(params, "compact", None)
        return {}

    def _replace_turn(self, params, kind, given):
        thread = self._loaded(params)
        if thread.turn:
            self._world.judge.turn_collides(thread)
            thread.turn.end("interrupted")
        return Turn(self._world, thread, kind, given)

    def _on_turn_steer(self, params, *_):
        turn, given = self._loaded(params).turn, _input(params)
        if not (turn and (turn.started or turn.starter == "goal")):
            raise Refusal("no active turn to steer")
        _expect(turn.id, params["expectedTurnId"])
        if turn.kind != "turn":
            data = {"codexErrorInfo": {"activeTurnNotSteerable": {"turnKind": turn.kind}}}
            raise Refusal(f"cannot steer a {turn.kind} turn", data=data)
        if not given.texts:
            raise Refusal("input must not be empty")
        turn.steer(given)
        return {"turnId": turn.id}

    def _on_turn_interrupt(self, params, _, reply):
        thread = self._loaded(params)
        if not params["turnId"]:
            if thread.turn:
                thread.turn.interrupt()
            return {}
        if any(t.interrupted and t.started_id == params["turnId"] for t in thread.turns[-3:]):
            return LATER
        turn = thread.turn
        if not (turn and turn.started):
            raise Refusal("no active turn to interrupt")
        _expect(turn.started_id, params["turnId"])
        turn.interrupt()
        self._world.agenda.after(self._weather.lag(), lambda: reply(result={}))
        return LATER

    def _on_thread_backgroundterminals_list(self, params, *_):
        commands = self._loaded(params).commands
        return {"data": [{"itemId": c.id, "processId": c.id} for c in commands if c.listed]}

    def _on_thread_backgroundterminals_clean(self, params, *_):
        for command in list(self._loaded(params).commands):
            if command.listed and params.get("processId", command.id) == command.id:
                command.end("failed")
        return {}

    _on_thread_backgroundterminals_terminate = _on_thread_backgroundterminals_clean


def _index_of(turn_id, thread):
    """A review is listed under two ids, and either names it."""
    for index, turn in enumerate(thread.turns):
        if turn_id in (turn.id, turn.started_id) and not turn.reverted:
            return index
    raise Refusal("turn not found")


def _cut(thread, turns):
    if thread.turn:
        thread.turn.end("interrupted")
    thread.revert(turns)


def _user_texts(items):
    messages = (item for item in items if item.get("role") == "user")
    return [part["text"] for item in messages for part in item["content"]]


def _page(thread, params):
    turns = _stored_turns(thread)
    if params["itemsView"] != "full":
        turns = [turn | {"items": [], "itemsView": "notLoaded"} for turn in turns]
    return _newest_first(turns, params)


def _stored_turns(thread):
    return [each for turn in thread.turns if not turn.reverted for each in turn.stored()]


def _newest_first(entries, params):
    end = int(params.get("cursor", len(entries)))
    start = max(0, end - params["limit"])
    return {"data": entries[start:end][::-1], "nextCursor": str(start) if start else None}


def _expect(active, named):
    if active != named:
        raise Refusal(f"expected active turn id `{named}` but found `{active}`")


def _input(params):
    texts = [part["text"] for part in params["input"] if part["type"] == "text"]
    if sum(map(len, texts)) > MAX_INPUT_CHARS or any(text.endswith(POISON) for text in texts):
        raise Refusal("Input is too large.", -32602, {"input_error_code": "input_too_large"})
    return Input(params.get("clientUserMessageId"), texts)
