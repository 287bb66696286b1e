"""What happens inside the model of Codex. It holds the ground truth: each thread's history, how
much of it each model call had in view, and which commands are alive."""

import math
from typing import NamedTuple

_UNTIL_POKED = None
_COMMAND_YIELD_S = 10


class Input(NamedTuple):
    client_id: str | None
    texts: list[str]


NO_INPUT = Input(None, [])


class Thread:
    def __init__(self, id, parent=None, generation=None):
        self.id, self.parent, self.generation = id, parent, generation
        self.root = parent.root if parent else self
        self.depth = parent.depth + 1 if parent else 0
        self.descendants = []
        self.server = self.turn = self.goal = None
        self.listed_at = 0
        """From when `thread/list` shows it."""
        self.stored = False
        self.tokens = 0
        self.subscribers = []
        self.hooked = False
        self.history = []
        """The inputs that every later prompt holds."""
        self.turns = []
        self.commands = []

    def describe(self, server):
        """As that server sees it. A subagent shows as idle until its turn is announced."""
        status, session = "idle", self.root.id
        if self.server is not server:
            status, session = "notLoaded", self.id
        elif self.turn and (self.turn.started or self.turn.starter != "parent"):
            status = "active"
        family = {"sessionId": session, "parentThreadId": self.parent and self.parent.id}
        return {"id": self.id, "status": {"type": status}, **family}

    def revert(self, index):
        """The turns stay here for the judge, but no later prompt or listing has them."""
        for turn in self.turns[index:]:
            turn.reverted = True

    def notify(self, method, **params):
        self.tell({"method": method, "params": {"threadId": self.id, **params}})

    def tell(self, frame):
        for wire in self.subscribers:
            wire.write(frame)


class Command:
    """A process. It does not care what becomes of the turn that started it."""

    def __init__(self, world, turn, item, listed_after_s, lasts_s=None):
        self.id, self.turn, self.item = item["id"], turn, item
        self.began = world.agenda.now
        self.listed, self.orphaned = not listed_after_s, False
        turn.thread.commands.append(self)
        world.watch.acts(turn, "starts a command")
        if listed_after_s:
            world.agenda.after(listed_after_s, self._list)
        lasts_s = lasts_s or world.weather.pick(0, 0.05, 0.4, 1, 3, 8, 600)
        world.agenda.after(lasts_s, self.end, "completed")

    def orphan(self):
        self.listed, self.orphaned = False, True

    def end(self, status):
        if self in self.turn.thread.commands:
            self.turn.thread.commands.remove(self)
            if not self.orphaned:
                self.turn.complete(self.item | {"status": status})
                self.turn.finish_tool(self.id)

    def _list(self):
        self.listed = not self.orphaned


class Turn:
    """Its course is a generator, which yields how long to wait before it goes on."""

    def __init__(self, world, thread, kind, opening, starter="us", mandate=None, delay_s=None):
        """`starter` is `us`, an `other` client, a `goal` or a subagent's `parent`."""
        self.id = world.new_id("turn")
        self.started_id = world.new_id("turn") if kind == "review" else self.id
        self.thread, self.kind, self.opening = thread, kind, opening
        self.starter, self.ours = starter, starter == "us"
        self.mandate = mandate or world.watch.mandate_for(thread, starter)
        self.heard_at = math.inf
        """When its announcement reaches the harness."""
        self.left = False
        """The harness unsubscribed while it was going."""
        self.crossed = False
        """It is another client's, and was heard between a run's start and that run's own turn.
        Or it is that own turn."""
        self.status, self.error, self.ended_at = "inProgress", None, None
        self.started = self.interrupted = self.reverted = False
        self.items = []
        """What a client can list, each where it ended. A crash can leave it behind the history."""
        self.snapshot = {}
        """The same for a client that resumes: each where it began, with the tools that run."""
        self.in_view = 0
        """How much of the history was in the last prompt that the model produced output for."""
        self.answers = {}
        """Each whole answer, and how much of the history it had in view."""
        self.review_streams_s = world.weather.pick(0, 0.1) if kind == "review" else None
        self._world, self._weather, self._server = world, world.weather, thread.server
        self._buffer, self._tools = [], set()
        self._can_be_cut = False
        self._waits = 0
        self._course = getattr(self, f"_{kind}")()
        thread.turn = self
        if self.ours:
            world.judge.turn_begins(self)
        else:
            world.note("codex", f"{self.id} of {thread.id} is begun by {starter}")
        self._wait(delay_s or self._weather.lag())

    def describe(self):
        return {"id": self.id, "status": self.status, "error": self.error}

    def stored(self):
        """A review is listed as two turns, and under its own id only once it has ended."""
        if self.kind != "review":
            return [self.describe() | {"items": self.items}]
        running = self.status == "inProgress"
        inner = {"id": self.started_id, "status": self.status if running else "interrupted"}
        return [inner] if running else [inner, self.describe() | {"items": self.items}]

    def steer(self, given):
        self._buffer.append(given)
        if self._can_be_cut:
            self._wait(self._weather.lag())

    def interrupt(self):
        self.interrupted = True
        self._world.agenda.after(self._weather.lag(), self._abort)

    def end(self, status, error=None):
        """Buffered steers go without a word, and commands run on."""
        self.status, self.error, self.thread.turn = status, error, None
        self.ended_at = self._world.agenda.now
        self._world.note("codex", f"{self.id} {status}")
        self._server.withdraw(self.thread)
        self._world.subagents.turn_ends(self)
        self._world.goals.turn_ends(self)
        self._world.watch.turn_ends(self)
        self._server.announce_status(self.thread, "idle")
        self.thread.notify("turn/completed", turn=self.describe())
        if status == "completed":
            self._world.goals.go_on(self.thread, after=self)

    def complete(self, item):
        self.snapshot[item["id"]] = item
        self.items.append(item)
        self.thread.notify("item/completed", turnId=self.id, item=item)

    def finish_tool(self, id):
        if id in self._tools:
            self._tools.remove(id)
            if not self._tools:
                self._wait(self._weather.lag())

    def _abort(self):
        if self.thread.turn is not self:
            return
        if self.kind == "review":
            self._leave_review("Review was interrupted.")
        for command in self.thread.commands:
            if not command.listed and "remote" not in self._weather and self._weather.chance(0.5):
                command.orphan()
        self.end("interrupted")

    def _wait(self, delay_s):
        self._waits += 1
        if delay_s is not _UNTIL_POKED:
            self._world.agenda.after(delay_s, self._go_on, self._waits)

    def _go_on(self, wait):
        if wait == self._waits and self.thread.turn is self and self._server.tempt_fate():
            self._wait(next(self._course, _UNTIL_POKED))

    def begin_item(self, type, **fields):
        item = {"type": type, "id": self._world.new_id("item"), **fields}
        if item.get("status") == "inProgress":
            self.snapshot[item["id"]] = item
        self.thread.notify("item/started", turnId=self.id, item=item)
        return item

    def announce(self):
        if self.started:
            return
        self.started = self.thread.stored = True
        self.thread.turns.append(self)
        self._server.announce_status(self.thread, "active")
        self.thread.notify("turn/started", turn={"id": self.started_id})
        arrivals = (wire.caught_up_at for wire in self.thread.subscribers)
        self.heard_at = min(arrivals, default=math.inf)

    # The three kinds of turn

    def _turn(self):
        self.announce()
        yield self._weather.lag()
        if self.opening.texts:
            yield from self._record(self.opening)
        again = True
        while again or self._buffer:
            yield from self._record_steers()
            if error := self._model_error():
                yield self._weather.pick(0.01, 0.3, 2)
                yield from self._record_steers()
                return self.end("failed", error)
            again = yield from self._world.call_model(self)
        # Codex has decided to finish, and still takes steers.
        yield self._weather.pick(0, 0.002, 0.05, 0.3)
        yield from self._record_steers()
        return self.end("completed")

    def _review(self):
        self.complete(self.begin_item("enteredReviewMode", review="changes"))
        yield self._weather.lag()
        self.announce()
        self.complete(self.begin_item("userMessage"))
        yield self._weather.pick(0.05, 1, 4)
        if error := self._model_error():
            self._leave_review("Review was interrupted.")
            return self.end("failed", error)
        self.begin_item("agentMessage", text="")
        yield self.review_streams_s
        self._leave_review(self.new_answer(0))
        return self.end("completed")

    def _leave_review(self, text):
        self.complete(self.begin_item("exitedReviewMode", review=text))
        self.complete(self.begin_item("agentMessage", text=text))

    def _compact(self):
        self.announce()
        item = self.begin_item("contextCompaction")
        yield self._weather.pick(0.05, 1, 4)
        if error := self._model_error():
            return self.end("failed", error)
        self.complete(item)
        return self.end("completed")

    # Their steps

    def _record_steers(self):
        while self._buffer:
            yield from self._record(self._buffer.pop(0))

    def _record(self, given):
        item = self.begin_item("userMessage", clientId=given.client_id)
        if "roles" in self._weather:  # Only then is it ever read back, to be put back.
            item["content"] = [{"type": "text", "text": text} for text in given.texts]
        crashes = self._weather.strikes("crash_in_echo")
        reached = self._weather.pick("nothing", "history", "list") if crashes else "list"
        if reached != "nothing":
            self.thread.history.append(given)
            self._world.judge.entered(self.thread, given, listed=reached == "list")
        if not crashes:
            return self.complete(item)
        if reached == "list":
            self.items.append(item)
        self._server.crash()
        yield _UNTIL_POKED
        return None

    def _model_error(self):
        if self._weather.strikes("model_error"):
            return {"message": "the model broke", "codexErrorInfo": "other"}
        if self._weather.strikes("usage_limit"):
            login = {"httpConnectionFailed": {"httpStatusCode": 401}}
            info = self._weather.pick("usageLimitExceeded", login)
            return {"message": "the account is blocked", "codexErrorInfo": info}
        return None

    def new_answer(self, in_view):
        text = self._world.new_id("aside" if self.thread.parent else "answer")
        self.answers[text] = in_view
        return text

    def call_model(self):
        """Return whether the model must be called again."""
        weather, in_view = self._weather, len(self.thread.history)
        self._world.watch.acts(self, "calls the model")
        self._can_be_cut = cuts = self._world.instant_interrupt
        yield 10_000 if weather.strikes("model_hangs") else weather.pick(0.01, 0.2, 0.7, 2)
        if cuts and self._buffer:
            self._can_be_cut = False
            return True
        if self._world.goals.model_answers(self):
            self._can_be_cut = False
            return True
        self.in_view = in_view
        uses_tools, text = weather.chance(0.7 if self.thread.parent else 0.3), None
        if not uses_tools or weather.chance(0.3):
            phase = ("commentary" if uses_tools else "final_answer") if self._world.phases else None
            item = self.begin_item("agentMessage", text="", phase=phase)
            self.thread.notify("item/agentMessage/delta", turnId=self.id, itemId="", delta="a")
            yield weather.pick(0, 0.1, 0.6)
            if cuts and self._buffer:
                self._can_be_cut = False
                return True
            text = self._world.new_id("remark") if uses_tools else self.new_answer(in_view)
            self.complete(item | {"text": text})
        self._can_be_cut = False
        if uses_tools and not (yield from self._blocked()):
            yield from self._use_tools()
        elif uses_tools and text and not self._world.phases:
            # A blocked call leaves no item, so nothing on the wire tells this from an answer.
            self.answers[text] = in_view
        return uses_tools

    def _blocked(self):
        verdicts = []

        def hear(blocked):
            verdicts.append(blocked)
            self._wait(0)

        if self.thread.hooked:
            self._world.host.ask_guard(self.thread.id, hear)
            yield _UNTIL_POKED
        return any(verdicts)

    def _use_tools(self):
        if self._world.subagents.model_spawns(self):
            yield from self._world.subagents.spawn(self)
            return
        last = self.shell if self.thread.parent else self._host_tool
        for _ in range(self._weather.pick(1, 1, 1, 2)):
            self._weather.pick(self.shell, self.shell, self.ask_first, last)()
        yield _COMMAND_YIELD_S
        while self._tools - {command.id for command in self.thread.commands}:
            yield _COMMAND_YIELD_S
        self._tools.clear()

    def shell(self, lasts_s=None, listed_after_s=None):
        item = self.begin_item(
            "commandExecution", command="make", processId="1", status="inProgress"
        )
        self._tools.add(item["id"])
        if listed_after_s is None:
            listed_after_s = self._weather.pick(0, 0.01, 0.2, 1)
        return Command(self._world, self, item, listed_after_s, lasts_s)

    def ask_first(self, lasts_s=None):
        command = self._world.new_id("risky")
        item = self.begin_item("commandExecution", command=command, status="inProgress")

        def hear(result):
            if result.get("decision") == "accept":
                self._world.judge.command_allowed(command)
                Command(self._world, self, item, 0, lasts_s)
            else:
                self.complete(item | {"status": "declined"})
                self.finish_tool(item["id"])

        self._ask("item/commandExecution/requestApproval", item, hear, command=command)

    def _host_tool(self):
        call = {"tool": "work", "arguments": {"turn": self.id}}
        item = self.begin_item("dynamicToolCall", status="inProgress", **call)

        def hear(result):
            self.complete(item | {"status": "completed" if result.get("success") else "failed"})
            self.finish_tool(item["id"])

        self._ask("item/tool/call", item, hear, callId=item["id"], **call)

    def _ask(self, method, item, hear, **params):
        self._tools.add(item["id"])
        params |= {"threadId": self.thread.id, "turnId": self.id, "itemId": item["id"]}
        self._server.ask(self.thread, method, params, hear)
