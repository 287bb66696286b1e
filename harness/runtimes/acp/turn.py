"""One `session/prompt`, with its steers and its requests for permission.

A second prompt is never sent while one is open: agents join, queue or cancel on that.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from harness.events import TextDelta
from harness.queue.facts import Replied
from harness.queue.model import Delivery, End, Ending, Fallback, RunKind
from harness.runtimes.acp import messages
from harness.runtimes.acp.tracker import PromptTracker
from harness.runtimes.child.calls import RunCalls
from harness.runtimes.child.history import label_of
from harness.runtimes.child.link import CONTINUE, Turn, decode, failure, image_block
from harness.runtimes.contract import REVIEW, InvalidDelivery, Run, SteerRefused
from protocol.connection import Connection
from protocol.errors import InvalidRequest, ProtocolViolation, RpcError

NOT_PERMITTED = {"outcome": {"outcome": "cancelled"}}

_NO_IMAGES = "the agent takes no images"


class Offers(NamedTuple):
    """What the agent has declared."""

    steering: bool
    images: bool
    compaction: Callable[[], bool]
    """It lists its commands at a time of its own."""


class AcpTurn(Turn):
    def __init__(self, run: Run, connection: Connection, session_id: str, offers: Offers) -> None:
        super().__init__(run)
        self.is_open = True
        self._connection = connection
        self._session = {"sessionId": session_id}
        self._offers = offers
        self._tracker = PromptTracker(run.pending())

    async def play(self) -> Ending:
        run = self.run
        if run.kind is RunKind.COMPACT and not self._offers.compaction():
            return Ending(End.FAILED, "the agent offers no compact command")
        if run.input and not self._can_take(run.input):
            return Ending(End.INVALID, _NO_IMAGES)
        if not self._offers.steering:
            self._tracker.offer_steering()  # So that a steer falls back at once.
            self._report()
        try:
            params = {**self._session, "prompt": self._opening()}
            reply = await self._connection.request("session/prompt", params, timeout_s=math.inf)
            ending = self._tracker.stopped(decode(reply, messages.Stopped, "end of the turn"))
        except InvalidRequest as error:
            return Ending(End.INVALID, str(error))
        except RpcError as error:
            ending = failure(error.message)
        await self.end_steering()
        if self._connection.failure and self._tracker.steered:
            raise self._connection.failure
        self._account_for_prompt(ending)
        return ending

    async def cancel(self) -> None:
        self._tracker.stopping = True
        self._takes_steers = False
        await self._connection.notify("session/cancel", self._session)

    def close(self, *, completed: bool) -> None:
        self._tracker.finish(completed=completed)
        self._report()
        self.is_open = False

    def hear(self, update: messages.Update) -> None:
        self._tracker.hear(update)
        self._report()

    async def permit(self, request: messages.PermissionRequest, calls: RunCalls) -> Any:
        """An answer is for this call alone, so an option that says "always" is never chosen."""
        call = self._tracker.asked_about(request.tool_call)
        self._report()
        options = {option.kind: option.option_id for option in reversed(request.options)}
        choice = "reject_once"
        if "allow_once" in options:
            decision = await calls.ask(call.request())
            if decision.outcome == "withdrawn":
                return NOT_PERMITTED
            if decision.outcome == "approved":
                choice = "allow_once"
        call.declined = choice == "reject_once"
        if choice not in options:
            return NOT_PERMITTED
        return {"outcome": {"outcome": "selected", "optionId": options[choice]}}

    async def _send_steer(self, delivery: Delivery) -> None:
        if not self._offers.steering:
            raise SteerRefused(Fallback.REFUSED)
        if not self._can_take(delivery):
            raise InvalidDelivery(_NO_IMAGES)
        # Without this, a steer that comes too late starts a turn that no prompt waits on.
        meta = {"steering": {"idleBehavior": "promptRequired"}}
        params = {**self._session, "prompt": _blocks(delivery), "_meta": meta}
        self._tracker.steered = True
        self.unproven.append(delivery.id)
        try:
            reply = await self._connection.request("_session/steering", params)
            outcome = decode(reply, messages.Steered, "answer to a steer").outcome
        except (RpcError, InvalidRequest):
            outcome = "failed"
        if outcome == "injected":
            return
        if outcome not in ("promptRequired", "failed"):
            violation = ProtocolViolation(f"the agent answered a steer with {outcome!a:.40}")
            self._connection.close(violation)
            raise violation
        self.unproven.remove(delivery.id)
        if outcome == "failed":
            raise SteerRefused(Fallback.REFUSED)
        raise SteerRefused(Fallback.TURN_ENDED)

    def _opening(self) -> list[dict[str, str]]:
        run = self.run
        if run.kind is RunKind.COMPACT:
            return [_text("/compact")]
        if run.input is None:
            return [_text(CONTINUE)]
        blocks = _blocks(run.input)
        if run.kind is RunKind.REVIEW:
            blocks.insert(1, _text(REVIEW))
        return blocks

    def _account_for_prompt(self, ending: Ending) -> None:
        if self.run.kind is RunKind.COMPACT:
            if ending.status is End.COMPLETED:
                self._tracker.see_prompt()
        elif self.run.input and not self._tracker.prompt_seen:
            self.unproven.append(self.run.input.id)

    def _can_take(self, delivery: Delivery) -> bool:
        return self._offers.images or not any(part.images for part in delivery.parts)

    def _report(self) -> None:
        for fact in self._tracker.take_facts():
            if self.run.kind is RunKind.COMPACT and isinstance(fact, Replied | TextDelta):
                continue
            if isinstance(fact, Replied) and self._tracker.steered:
                self.unplaced.append(fact.text)
            else:
                self.tell([fact])


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _blocks(delivery: Delivery) -> list[dict[str, str]]:
    blocks = [_text(label_of(delivery.id))]
    for part in delivery.parts:
        if part.text:
            blocks.append(_text(part.text))
        blocks += map(image_block, part.images)
    return blocks
