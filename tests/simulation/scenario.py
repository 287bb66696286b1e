"""A world that follows a script, for a race that a seed meets only by luck.

The host, Codex and the judge are those of any seed. But no hazard strikes by itself, nobody sends
anything unasked, and a model call lasts until the script lets it answer. The seed still draws the
order of tasks and each small delay.

A script waits only for what any correct harness must do, such as to send a pause, so that it goes
on holding when the code changes. Once it has returned, every turn answers, and the judge makes its
last checks.
"""

import functools
from random import Random
from unittest.mock import patch

import msgspec

from harness import QueueSettings
from tests.simulation.users import Users
from tests.simulation.world import World, simulate

_POLL_S = 0.005
_PATIENCE_S = 200
_FOR_EVER_S = 100_000


class BrokenPromise(Exception):
    """One of the judge's checks has failed. A script that cannot go on raises something else."""


def play(script, seed, only, *, slots=8):
    """`only` names the traits to use, and the hazards that the script brings about."""
    result = simulate(seed, only.split(","), functools.partial(Scene, script, slots))
    if result.check:
        print(*result.lines(), sep="\n")
    assert result.check != "exception", result.failure
    if result.check:
        raise BrokenPromise(f"{result.check}: {result.failure}")


class _Cast(Users):
    """Users who do only what they are told."""

    done = False

    def host_is_up(self):
        self._send_unconfirmed()

    def consider(self, request):
        self._call(self._approve, request)

    def say(self, session, text, kind, **options):
        letter = self._letter(session, kind, text, **options)
        letter.route = None
        self._send(letter)
        return letter

    def stop(self, session, on_return):
        async def stop(agent):
            await self._stop_and_check(agent, session, False)
            on_return()

        self._call(stop)


class Scene(World):
    def __init__(self, script, slots, seed, only, disk):
        super().__init__(seed, only, disk)
        self.weather.clear()
        self.users = _Cast(self, Random(seed), 0)
        self.host.queue = QueueSettings(debounce_ms=0)
        self.host.max_concurrent = slots
        self._script = script
        self._thinking, self._may_answer = set(), set()
        self._holds = None
        self._held = []

    def play(self, tasks):
        super().play(tasks)
        tasks.start_soon(self._follow_script)

    async def _follow_script(self):
        await self.until(lambda: self.host.agent)
        await self._script(self)
        self.users.done = True

    async def sleep(self, seconds):
        await self.agenda.sleep(seconds)

    async def until(self, condition):
        deadline = self.agenda.now + _PATIENCE_S
        while not (found := condition()):
            if self.agenda.now > deadline:
                raise TimeoutError("what the script waits for does not happen")
            await self.sleep(_POLL_S)
        return found

    # Users

    def say(self, text="<{}>", session="s", kind="chat", **options):
        if text.startswith("/"):
            kind = "command"
        return self.users.say(session, text, kind, **options)

    async def begin_turn(self, text="<{}>", session="s"):
        """Send a message or set a goal, and return its turn, once the harness has heard of it."""
        self.say(text, session)
        return await self.next_turn(session)

    async def used_thread(self, session="s"):
        """Return the session's thread, which is idle and loaded after one turn."""
        turn = await self.begin_turn(session=session)
        await self.answer(turn)
        await self.until(lambda: not self.run_of(session))
        return turn.thread

    def ask_to_stop(self, session="s"):
        """Return a condition: that `agent.stop` has returned, and has been judged."""
        returned = []
        self.users.stop(session, lambda: returned.append(True))
        return lambda: returned

    async def stop(self, session="s"):
        await self.until(self.ask_to_stop(session))

    def run_of(self, session="s"):
        return self.judge.chats[session].run

    # The model

    def call_model(self, turn):
        self.watch.acts(turn, "calls the model")
        in_view = len(turn.thread.history)
        self._thinking.add(turn)
        while not (turn in self._may_answer or self.users.done):
            yield 10 * _POLL_S
        if self.users.done and turn.thread.goal:
            self.goals.model_completes_it(turn)
        turn.in_view = in_view
        item = turn.begin_item("agentMessage", text="")
        turn.complete(item | {"text": turn.new_answer(in_view)})
        return False

    async def next_turn(self, session="s"):
        """Wait until a turn on the session's own thread calls the model, and has been heard of."""

        def find():
            for thread in self.codex.threads.values():
                turn = thread.turn
                heard = turn in self._thinking and turn.heard_at < self.agenda.now
                if heard and self.judge.session_of(thread) == session:
                    return turn
            return None

        return await self.until(find)

    async def answer(self, turn):
        """Return once the turn has ended, in whichever way."""
        self._may_answer.add(turn)
        await self.until(lambda: turn.status != "inProgress")

    def run_command(self, turn, listed_after_s=0):
        """It runs until it is ended."""
        turn.in_view = len(turn.thread.history)
        return turn.shell(_FOR_EVER_S, listed_after_s)

    def ask_to_run_command(self, turn):
        """The users approve it."""
        turn.ask_first(_FOR_EVER_S)

    async def spawn(self, turn):
        """Return the subagent's turn, once that calls the model."""
        turn.in_view = len(turn.thread.history)
        child, item = self.subagents.start_child(turn)
        turn.complete(item)
        await self.until(lambda: child in self._thinking)
        return child

    async def their_turn(self, thread):
        """Another client starts a turn. Return it once it calls the model."""
        turn = thread.server.start_their_turn(thread)
        await self.until(lambda: turn in self._thinking)
        return turn

    # The connection

    def set_latency(self, seconds):
        """From now on, each frame and each half of a commit takes this long."""
        self.weather.lags = (seconds,)

    def reaches_codex(self, wire, frame):
        if self._held or (self._holds and self._holds(msgspec.json.decode(frame))):
            self._held.append((wire, frame))
        else:
            super().reaches_codex(wire, frame)

    def hold_from(self, method, **params):
        """The next such request stays on its way, and so does all that is sent after it."""

        def matches(frame):
            return frame.get("method") == method and params.items() <= frame["params"].items()

        self._holds = matches

    async def until_held(self):
        await self.until(lambda: self._held)

    def drop_first_held(self, *, overloaded):
        """It has no effect. It gets no reply either, unless Codex says that it is overloaded."""
        wire, frame = self._held.pop(0)
        if overloaded:
            error = {"code": -32001, "message": "Server overloaded; retry later."}
            wire.write({"id": msgspec.json.decode(frame)["id"], "error": error})

    def lose_reply_to_first_held(self):
        """It takes effect."""
        with patch.object(self.weather, "strikes", lambda hazard: hazard == "lost_reply"):
            super().reaches_codex(*self._held.pop(0))

    def release(self):
        held, self._held, self._holds = self._held, [], None
        for wire, frame in held:
            super().reaches_codex(wire, frame)

    def cut(self):
        """What is held is lost. The next connection gets no answer until `come_back`."""
        self.codex.wire.cut()
        self._keep_away()

    def kill_host(self):
        """What is held is lost. The next host gets no answer until `come_back`."""
        self.host.crash()
        self._keep_away()

    def kill_codex(self):
        """What is held is lost. The next Codex gives no answer until `come_back`."""
        self.codex.server.crash()
        self._keep_away()

    def _keep_away(self):
        self._held, self._holds = [], lambda _: True

    async def come_back(self, hold_from=None):
        """End an absence, and return once a host is up and connected."""
        await self.until(lambda: any(b'"initialize"' in frame for _, frame in self._held))
        self._held = [each for each in self._held if each[0] is self.codex.wire]
        self.release()
        if hold_from:
            self.hold_from(hold_from)
        await self.until(lambda: self.host.agent)
