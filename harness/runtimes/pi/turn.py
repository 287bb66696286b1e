"""One of Pi's runs, from `prompt` to `agent_settled`.

No steer stays in Pi's own queue past the run. An abort would move it into the history unseen, and
one that came too late would wait there for the next prompt.
"""

import math
from typing import Any

import anyio

from harness.events import ApprovalRequested, Question
from harness.queue.facts import Entered, Seen
from harness.queue.model import Delivery, End, Ending, Fallback, RunKind
from harness.runtimes.child.calls import RunCalls
from harness.runtimes.child.history import label_of
from harness.runtimes.child.link import CONTINUE, Turn, decode, failure, image_block
from harness.runtimes.contract import REVIEW, InvalidDelivery, Run, SteerRefused
from harness.runtimes.pi import messages
from harness.runtimes.pi.tracker import RunTracker
from protocol.connection import Connection
from protocol.errors import InvalidRequest, RpcError
from protocol.tasks import background

_HANDLED = "an extension of Pi's took the message, and the model was not given it"
_NO_IMAGES = "Pi's model takes no images"


class PiTurn(Turn):
    def __init__(self, run: Run, connection: Connection, *, takes_images: bool) -> None:
        super().__init__(run)
        self.is_open = True
        self._connection = connection
        self._takes_images = takes_images
        self._tracker = RunTracker(run.pending())
        self._settled = anyio.Event()

    async def play(self) -> Ending:
        try:
            if self.run.kind is RunKind.COMPACT:
                return await self._compact()
            # An extension may ask a person something before Pi answers.
            await self._give("prompt", self._opening(), timeout_s=math.inf)
        except InvalidDelivery as error:
            return Ending(End.INVALID, str(error))
        except RpcError as error:
            if self._tracker.stopping:
                return Ending(End.INTERRUPTED)
            return failure(error.message)
        async with background() as tasks:
            tasks.start_soon(self._raise_when_lost)
            await self._settled.wait()
        await self._take_steers_back()
        assert self._tracker.ending
        return self._tracker.ending

    async def cancel(self) -> None:
        self._tracker.stopping = True
        await self._take_steers_back()
        await self._connection.request("abort")

    def close(self, *, completed: bool) -> None:
        self._tracker.finish(completed=completed)
        self.tell(self._tracker.take_facts())
        self.is_open = False

    def hear(self, event: messages.Event) -> None:
        self._tracker.hear(event)
        self.tell(self._tracker.take_facts())
        if self._tracker.ending:
            self._takes_steers = False
            self._settled.set()

    async def _send_steer(self, delivery: Delivery) -> None:
        self._tracker.deliveries.append(delivery.id)
        try:
            await self._give("steer", self._message(delivery))
        except RpcError as error:
            raise SteerRefused(Fallback.REFUSED) from error

    async def _give(
        self, command: str, message: dict[str, Any], timeout_s: float | None = None
    ) -> None:
        try:
            reply = await self._connection.request(command, message, timeout_s=timeout_s)
        except InvalidRequest as error:
            raise InvalidDelivery(str(error)) from error
        if decode(reply, messages.Taken, f"answer to {command}").disposition == "handled":
            raise InvalidDelivery(_HANDLED)

    async def _take_steers_back(self) -> None:
        await self.end_steering()
        await self._connection.request("clear_queue")

    async def _raise_when_lost(self) -> None:
        raise await self._connection.wait_closed()

    async def _compact(self) -> Ending:
        await self._connection.request("compact", timeout_s=math.inf)
        self.tell([*map(Entered, self.run.pending()), Seen()])
        return Ending(End.COMPLETED)

    def _opening(self) -> dict[str, Any]:
        if self.run.input is None:
            return {"message": CONTINUE}
        if self.run.kind is RunKind.REVIEW:
            return self._message(self.run.input, REVIEW)
        return self._message(self.run.input)

    def _message(self, delivery: Delivery, *preface: str) -> dict[str, Any]:
        """Pi takes one text, so the parts are joined."""
        images = [image_block(image) for part in delivery.parts for image in part.images]
        if images and not self._takes_images:
            raise InvalidDelivery(_NO_IMAGES)  # Pi would drop them without a word.
        text = "\n\n".join([*preface, *(part.text for part in delivery.parts)])
        return {"message": f"{label_of(delivery.id)}\n{text}", "images": images}


async def hold_dialog(kind: str, dialog: dict[str, Any], calls: RunCalls) -> dict[str, Any]:
    """Put an extension's dialog to the session."""
    title = str(dialog.get("title", ""))
    if kind == "confirm":
        detail = str(dialog.get("message", ""))
        request = ApprovalRequested(kind="permissions", summary=title, detail=detail)
        return {"confirmed": (await calls.ask(request)).outcome == "approved"}
    question = Question("answer", title, tuple(map(str, dialog.get("options") or ())))
    decision = await calls.ask(
        ApprovalRequested(kind="question", summary=title, questions=(question,))
    )
    answers = decision.answers.get(question.id)
    # An extension that guards a tool may take any answer but "No" for a yes.
    if not answers or (question.options and answers[0] not in question.options):
        return {"cancelled": True}
    return {"value": answers[0]}
