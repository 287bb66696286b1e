"""Reads and changes a message that has been accepted."""

from starlette.requests import Request
from starlette.responses import Response

from harness.agent import Harness
from harness.events import ReceiptChanged
from harness.gateway import shapes
from harness.gateway.acting import Acting
from harness.gateway.answers import Refusal, as_json
from harness.gateway.rights import Need, Rights
from harness.gateway.routing import MESSAGE, Operation
from harness.gateway.streams import Slots, wait_for
from harness.queue.commands import Command
from harness.queue.model import State
from harness.receipts import Receipt


class Messages:
    def __init__(self, agent: Harness, slots: Slots, acting: Acting) -> None:
        self._agent = agent
        self._slots = slots
        self._acting = acting

    def operations(self) -> list[Operation]:
        receipt, late = {200: ReceiptChanged}, [404, 409]
        return [
            Operation("GET", MESSAGE, self.get_receipt, receipt, [404, 429], Need.READ),
            Operation("DELETE", MESSAGE, self.cancel_message, receipt, late, Need.ACT),
            Operation("PATCH", MESSAGE, self.edit_message, receipt, late, Need.ACT),
            Operation("POST", f"{MESSAGE}/promote", self.promote_message, receipt, late, Need.ACT),
        ]

    async def get_receipt(
        self, request: Request, session: str, message_id: str, query: shapes.Wait
    ) -> Response:
        """Read a message's receipt."""
        receipt = await find_receipt(self._agent, session, message_id)
        if query.wait_s and not receipt.state.final:
            with self._slots.hold():
                await wait_for(receipt, query.wait_s, request.receive)
        return as_json(receipt.snapshot())

    async def cancel_message(
        self, request: Request, caller: Rights, session: str, message_id: str
    ) -> Response:
        """Withdraw a message that still waits."""
        receipt = await find_receipt(self._agent, session, message_id)
        self._acting.require_reach(caller, receipt, Command.CANCEL)
        await self._agent.cancel(session, message_id)
        return _answer(receipt, done=receipt.state is State.CANCELLED)

    async def edit_message(
        self, request: Request, caller: Rights, session: str, message_id: str, body: shapes.Edit
    ) -> Response:
        """Change the text of a message that still waits, in its place."""
        receipt = await find_receipt(self._agent, session, message_id)
        self._acting.require_own(caller, receipt)
        return _answer(receipt, done=await self._agent.edit(session, message_id, body.text))

    async def promote_message(
        self, request: Request, caller: Rights, session: str, message_id: str
    ) -> Response:
        """Send a waiting message now: as a steer, or else as the next run."""
        receipt = await find_receipt(self._agent, session, message_id)
        self._acting.require_reach(caller, receipt, Command.STEER)
        return _answer(receipt, done=await self._agent.promote(session, message_id))


async def find_receipt(agent: Harness, session: str, message_id: str) -> Receipt:
    receipt = await agent.receipt(session, message_id)
    if receipt is None:
        raise Refusal("not_found", f"this session has no message {message_id!r:.60}")
    return receipt


def _answer(receipt: Receipt, *, done: bool) -> Response:
    if done:
        return as_json(receipt.snapshot())
    now = str(receipt.state)
    if receipt.state is State.QUEUED:
        now = "on its way to the runtime"
    text = f"the message no longer waits: it is {now}"
    raise Refusal("not_waiting", text, receipt=receipt.snapshot())
