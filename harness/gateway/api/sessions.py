"""Acts on a session as a whole."""

from functools import partial

from msgspec.structs import asdict
from starlette.requests import Request
from starlette.responses import Response

from harness.agent import Harness
from harness.conversations import UndoReport
from harness.gateway import shapes
from harness.gateway.acting import Acting
from harness.gateway.answers import Refusal, as_json
from harness.gateway.rights import Need, Rights
from harness.gateway.routing import SESSION, Operation
from harness.queue.commands import Command
from harness.sessions.stopping import StopReport

_COMMANDS = {"approve": Command.APPROVE, "deny": Command.DENY}


class Sessions:
    def __init__(self, agent: Harness, acting: Acting) -> None:
        self._agent = agent
        self._acting = acting

    def operations(self) -> list[Operation]:
        post, done = partial(Operation, "POST"), {204: None}
        return [
            post(f"{SESSION}/stop", self.stop, {200: StopReport}, needs=Need.ACT),
            post(f"{SESSION}/approvals/{{request_id}}", self.decide, done, [404], Need.ACT),
            post(f"{SESSION}/undo", self.undo, {200: UndoReport}, needs=Need.ACT),
            post(f"{SESSION}/configure", self.configure, done, needs=Need.MANAGE),
            post(f"{SESSION}/fork", self.fork, done, needs=Need.MANAGE),
            # Not a DELETE of the session's path, of which any mistyped route would be a reading.
            post(f"{SESSION}/forget", self.forget, done, needs=Need.MANAGE),
            # A thread has no prefix: it could be anyone's.
            post(f"{SESSION}/attach", self.attach, done, needs=Need.FULL),
        ]

    async def stop(
        self,
        request: Request,
        caller: Rights,
        session: str,
        query: shapes.Stop,
        body: shapes.StopBody,
    ) -> Response:
        """Cancel what waits, pause the goal, and end the run and the subagents.

        Answers once they have really ended.
        """
        role = self._acting.role(caller, query.role or body.role, Command.STOP)
        return as_json(await self._agent.stop(session, background=query.background, role=role))

    async def undo(
        self, request: Request, caller: Rights, session: str, query: shapes.Input, body: shapes.Undo
    ) -> Response:
        """Take back an idle session's last run, in its worktree and in its conversation."""
        role = self._acting.role(caller, body.role, Command.UNDO)
        return as_json(await self._agent.undo(session, role=role))

    async def decide(
        self, request: Request, caller: Rights, session: str, request_id: str, body: shapes.Decision
    ) -> Response:
        """Approve, deny or answer an open request."""
        if (body.decision == "answer") != (body.answers is not None):
            raise Refusal("invalid", 'give `answers` with the decision "answer", and only with it')
        role = self._acting.role(caller, body.role, _COMMANDS.get(body.decision))
        by = caller.signed(body.by) or caller.name
        if body.answers is not None:
            await self._agent.answer(session, request_id, body.answers, by=by, role=role)
        elif body.decision == "approve":
            await self._agent.approve(session, request_id, by=by, role=role)
        else:
            await self._agent.deny(session, request_id, by=by, role=role)
        return Response(status_code=204)

    async def configure(self, request: Request, session: str, body: shapes.Choices) -> Response:
        """Choose the session's profile, model or effort, from its next run on."""
        await self._agent.configure(session, **asdict(body))
        return Response(status_code=204)

    async def fork(
        self, request: Request, caller: Rights, session: str, body: shapes.Fork
    ) -> Response:
        """Copy the conversation into a session that has none."""
        caller.require_session(body.new_session)
        await self._agent.fork(session, **asdict(body))
        return Response(status_code=204)

    async def forget(self, request: Request, session: str, body: shapes.Input) -> Response:
        """Stop the session, and delete all that is kept of it."""
        await self._agent.forget(session)
        return Response(status_code=204)

    async def attach(self, request: Request, session: str, body: shapes.Thread) -> Response:
        """Go on in a thread that was started elsewhere. The session must be idle."""
        await self._agent.attach(session, body.thread)
        return Response(status_code=204)
