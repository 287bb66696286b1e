"""Words a miss: what differed, both values, and what to do about it."""

from dataclasses import dataclass

from protocol.cassettes.compare import Difference, show
from protocol.cassettes.errors import ReplayMismatch
from protocol.cassettes.frames import Frame
from protocol.cassettes.steps import Step
from protocol.cassettes.wording import messages_in

_OTHERS_NAMED = 4


@dataclass(frozen=True)
class Misses:
    cassette: str
    record_with: str

    def differs(self, step: Step, found: list[Difference], advice: str | None) -> ReplayMismatch:
        first, *others = found
        more = {}
        if others:
            more["also in"] = ", ".join(_bare(one.field) for one in others[:_OTHERS_NAMED])
        if advice:
            more["note"] = advice
        what = f"{_bare(first.field)} differs in {_name(step.frame, step.method)}"
        return self._miss(what, *first.shown(), step.line, more)

    def other_method(self, step: Step, sent: Frame, method: str) -> ReplayMismatch:
        both = _gist(step.frame, step.method), _gist(sent, method)
        return self._miss("method differs", *both, step.line, {})

    def other_count(self, step: Step, sent: Frame) -> ReplayMismatch:
        what = f"the number of messages differs in {_name(step.frame, step.method)}"
        return self._miss(what, _counted(step.frame), _counted(sent), step.line, {})

    def unsent(self, step: Step, instead: str) -> ReplayMismatch:
        what = f"{_name(step.frame, step.method)} was not sent"
        if not step.from_client:
            what = f"{_name(step.frame, step.method)} was not waited for"
        return self._miss(what, _gist(step.frame, step.method), instead, step.line, {})

    def unrecorded(self, sent: Frame, method: str) -> ReplayMismatch:
        what = f"{_name(sent, method)} was not recorded"
        return self._miss(what, "nothing more", _gist(sent, method), None, {})

    def connects_again(self, recorded: int) -> ReplayMismatch:
        what = "the number of connections differs"
        return self._miss(what, str(recorded), str(recorded + 1), None, {})

    def _miss(
        self, what: str, recorded: str, actual: str, line: int | None, more: dict[str, str]
    ) -> ReplayMismatch:
        place = self.cassette
        if line:
            place += f", line {line}"
        rows = {"recorded": recorded, "actual": actual, **more, "cassette": place}
        lines = [f"  {name + ':':<10}{text}" for name, text in rows.items()]
        return ReplayMismatch("\n".join([what, *lines, f"To record again: {self.record_with}"]))


def _bare(name: str) -> str:
    return show(name)[1:].removesuffix('"')


def _name(frame: Frame, method: str) -> str:
    if "method" in frame:
        return _bare(method)
    return f"the reply to {_bare(method)}"


def _counted(frame: Frame) -> str:
    messages = messages_in(frame)
    return f"{len(messages)}: {show(messages)}"


def _gist(frame: Frame, method: str) -> str:
    """Its messages, if it has any."""
    body = messages_in(frame) or frame.get("params", frame.get("result", frame.get("error")))
    return f"{_name(frame, method)} {show(body)}"
