"""The people in the sessions, and a gateway that sends a message again until it gets a receipt."""

import base64
from collections import Counter
from contextlib import suppress

from harness import HarnessClosed, Mode, Route, State, UnknownRequest
from harness.store.sqlite import queries
from tests.simulation.codex import MAX_INPUT_CHARS, POISON
from tests.simulation.judge import Letter
from tests.simulation.roles import ROLES

_ROUTES = (None, Route(channel="web", to="a"), Route(channel="web", to="b"), Route(channel="sms"))
_PIXEL = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")
_MODES = tuple(Mode)
_HIGH_CAP = 20


class Users:
    def __init__(self, world, random, count):
        self.left = count
        self._world, self._random, self._pick = world, random, world.weather.pick
        self._judge = world.judge
        self._begun = False
        self._unconfirmed = {}
        self._reconfigured = Counter()
        self._reconfiguring = Counter()
        pick, crowd = self._pick, "crowd" in world.weather
        self._sessions = [f"s{n}" for n in range(140 if crowd else pick(1, 1, 2, 4))]
        self._burst = len(self._sessions) if crowd else 0
        self._routes = _ROUTES[: pick(1, 2, 4)]
        self._own_mode = pick(0, 0, 0.2, 1)
        self._gaps_s = pick((0, 0, 0.01, 0.1, 0.6), (0, 0.002, 0.05, 0.3, 0.7, 2), (0, 0.1, 1, 6))
        rare = {
            self._stop: 4,
            self._cancel: 2,
            self._command: 5,
            self._review: 2,
            self._compact: 2,
            self._report: 5,
            self._odd_message: 4,
            self._repeat: 2,
            self._clear_lane: 0.3,
        }
        if "junk" in world.weather:
            rare[self._odd_message] = 60
        if "goals" in world.weather:
            rare[self._goal] = 6
        self._starts_work = bool({"goals", "subagents", "neighbour"} & world.weather.names)
        if self._starts_work:
            rare[self._stop] = 8
            rare[self._pause] = 4
        self._idle_s = 0
        self._acts = [self._message, *rare]
        self._weights = [100, *(weight * pick(0, 1, 1, 3) for weight in rare.values())]

    def host_is_up(self):
        if not self._begun:
            self._begun = True
            self._world.agenda.after(0, self._act)
        self._send_unconfirmed()

    def _send_unconfirmed(self):
        for letter in self._unconfirmed.values():
            self._world.host.start_soon(self._submit, letter)

    def consider(self, request):
        delay_s = self._pick(0, 0.2, 1, 4, None)
        if delay_s is not None:
            self._world.agenda.after(delay_s, self._call, self._decide, request)

    def may_stop_now(self, thread):
        """For the moments that are too short for a stop at a random time to meet."""
        session = self._judge.session_of(thread.root)
        if session and self.left > 0 and self._world.weather.chance(0.1):
            self._call(self._stop_and_check, session, False)

    def resume_paused(self):
        for session, chat in self._judge.chats.items():
            if chat.paused:
                chat.paused = False
                self._send(self._letter(session, "command", "/resume"))

    @property
    def done(self):
        return self.left <= 0 and not self._unconfirmed

    def _act(self):
        world = self._world
        while self._burst:
            self._burst -= 1
            self._message(self._sessions[self._burst])
        if world.host.agent and world.weather.strikes("restart"):
            world.host.restart()
        if world.host.agent:
            self._random.choices(self._acts, self._weights)[0](self._pick(*self._sessions))
        if self.left > 0:
            world.agenda.after(self._pick(*self._gaps_s) + self._idle_s, self._act)
            self._idle_s = 0
        else:
            world.weather.clear()

    # The acts

    def _message(self, session, tail="", bad=False, **options):
        if self._random.random() < self._own_mode:
            options["mode"] = self._pick(*_MODES)
        letter = self._letter(session, "chat", "<{}> " + tail, **options)
        letter.bad = bad
        self._send(letter)

    def _odd_message(self, session):
        match self._pick("image", "long", "long", "poison", "too long", "surrogate"):
            case "image":
                self._message(session, images=[_PIXEL])
            case "long":
                for _ in range(3):
                    self._message(session, "x" * (MAX_INPUT_CHARS * 2 // 5))
            case "poison":
                self._message(session, "x" * 200 + POISON, bad=True)
            case "too long":
                self._message(session, "x" * MAX_INPUT_CHARS, bad=True)
            case "surrogate":
                self._message(session, "\ud800", bad=True)

    def _command(self, session):
        cap, drop = self._pick(2, _HIGH_CAP), self._pick("old", "new")
        options = f"{self._pick(*_MODES)} cap:{cap} drop:{drop}"
        text = self._pick(
            *("/steer <{}>", "/steer <{}>", f"/queue {options}", "/queue reset", "/queue cap:0"),
            *("/new", "/status", "/resume", "/review", "/compact", "/deny"),
        )
        kind = "chat" if text.startswith("/steer") else "command"
        self._send(self._letter(session, kind, text))

    def _goal(self, session):
        words = self._pick("reach {}", "reach {}", "resume", "resume", "pause", "clear")
        self._send(self._letter(session, "command", f"/goal {words}"))

    def _pause(self, _):
        """Everyone looks away, so that goals and subagents are left to themselves."""
        self._idle_s = self._pick(3, 10, 30)

    def _review(self, session):
        self._send(self._letter(session, "review", "look closely"))

    def _compact(self, session):
        self._send(self._letter(session, "compact", ""))

    def _report(self, session):
        self._send(self._letter(session, "result", "<{}> found"))

    def _repeat(self, _):
        """A chat platform delivers an old message again."""
        letters = list(self._judge.letters.values())[-10:]
        if letters and (letter := self._pick(*letters)).receipt:
            self._world.host.start_soon(self._submit, letter)

    def _stop(self, session):
        background = self._starts_work and self._pick(True, False, False)
        if self._pick(True, False):
            self._send(self._letter(session, "command", "/stop all" if background else "/stop"))
        else:
            self._call(self._stop_and_check, session, background)
        if {"subagents", "host_crash"} <= self._world.weather.names and self._pick(True, False):
            self._world.host.crash_at_a_next_commit()
        if self._starts_work and self._pick(True, False, False):
            self._pause(session)

    def _cancel(self, session):
        if self._judge.unsettled:
            letter = self._pick(*self._judge.unsettled.values())
            self._call(self._withdraw, letter)

    def _clear_lane(self, _):
        async def clear_lane(agent):
            for session in self._sessions:
                self._judge.stops(session)
            await agent.clear_lane("main")

        self._call(clear_lane)

    # Calling the harness

    def _call(self, function, *arguments):
        async def call():
            if agent := self._world.host.agent:
                self._world.note("user", function.__name__)
                with suppress(HarnessClosed):
                    await function(agent, *arguments)

        if self._world.host.agent:
            self._world.host.start_soon(call)

    async def _stop_and_check(self, agent, session, background):
        judge, watch = self._judge, self._world.watch
        judge.stops(session)
        turn, now = next(reversed(judge.chats[session].turns), None), self._world.agenda.now
        asked = watch.stop_is_asked(session, background)
        report = await agent.stop(session, background=background)
        judge.stop_returns(report, turn, now)
        # A host that shuts down under a stop leaves the rest of it to the next.
        if self._world.host.agent is agent:
            watch.stop_returns(session, asked, report, background)

    async def _withdraw(self, agent, letter):
        self._judge.stops(letter.session)
        await agent.cancel(letter.session, letter.id)

    async def _decide(self, agent, request):
        if self._pick(True, True, False):
            await self._approve(agent, request)
        else:
            with suppress(UnknownRequest):
                await agent.deny(request.session, request.request_id)

    async def _approve(self, agent, request):
        self._judge.approved.add(request.detail)
        with suppress(UnknownRequest):
            await agent.approve(request.session, request.request_id)

    def _letter(self, session, kind, text, **options):
        self.left -= 1
        token = self._world.new_id("m").replace("-", "")
        id = f"result:{token}" if kind == "result" else token
        letter = Letter(id, session, kind, text.format(token), self._pick(*self._routes), options)
        if "roles" in self._world.weather:
            # The checks on stops take every stop to reach everything, as only a lead's does.
            letter.role = "lead" if text.startswith(("/stop", "/new")) else self._pick(*ROLES)
        return letter

    def _send(self, letter):
        self._unconfirmed[letter.id] = letter
        if self._world.host.agent:
            self._world.host.start_soon(self._submit, letter)

    async def _submit(self, letter):
        host, session = self._world.host, letter.session
        if not (agent := host.agent):
            return
        if not (letter.receipt or queries.receipt(host.disk, session, letter.id)):
            letter.mode = await self._mode(agent, letter)
            self._judge.arrives(letter)
        self._world.note("user", letter)
        may_interrupt = letter.kind == "chat" and letter.mode in (None, Mode.INTERRUPT)
        if may_interrupt or letter.text in ("/stop", "/stop all", "/new"):
            self._judge.stops(session)
        reconfigures = letter.text.startswith("/queue")
        if reconfigures:
            self._reconfigured[session] += 1
            self._judge.chats[session].highest_cap = _HIGH_CAP
        self._reconfiguring[session] += reconfigures
        try:
            receipt = await self._hand_in(agent, letter)
        finally:
            self._reconfiguring[session] -= reconfigures
        turned_away = receipt.state is State.REJECTED and receipt.code == "shutdown"
        if host.agent is agent and not turned_away:
            self._unconfirmed.pop(letter.id, None)

    async def _mode(self, agent, letter):
        if letter.kind != "chat" or letter.text.startswith("/"):
            return None
        if "mode" in letter.options:
            return letter.options["mode"]
        if letter.session not in self._reconfigured:
            return self._world.host.queue.mode
        if self._reconfiguring[letter.session]:
            return None
        before = self._reconfigured[letter.session]
        with suppress(HarnessClosed):
            mode = (await agent.status(letter.session)).settings.mode
            if self._reconfigured[letter.session] == before:
                return mode
        return None

    def _hand_in(self, agent, letter):
        session, text, route = letter.session, letter.text, letter.route
        options = {"role": letter.role} | letter.options
        match letter.kind:
            case "review":
                return agent.review(session, text, route=route, message_id=letter.id, **options)
            case "compact":
                return agent.compact(session, message_id=letter.id, **options)
            case "result":
                run_id, now = letter.id.removeprefix("result:"), self._world.agenda.now
                return agent.report(
                    session, text, run_id=run_id, ended_at=now, route=route, **options
                )
        return agent.submit(session, text, route=route, message_id=letter.id, **options)
