"""The harness as a whole, across its sessions."""

from starlette.requests import Request
from starlette.responses import Response

from harness.agent import Harness
from harness.gateway import shapes
from harness.gateway.answers import as_json
from harness.gateway.rights import Need
from harness.gateway.routing import Operation
from harness.intake.limits import check_key
from harness.sessions.status import Load


class Service:
    def __init__(self, agent: Harness) -> None:
        self._agent = agent

    def operations(self) -> list[Operation]:
        return [
            Operation("GET", "/v1/load", self.get_load, {200: Load}, needs=Need.READ_ALL),
            Operation("POST", "/v1/lanes/{lane}/clear", self.clear_lane, {200: shapes.Cleared}),
            Operation("POST", "/v1/drain", self.drain, {200: Load}),
        ]

    async def get_load(self, request: Request) -> Response:
        """Count the runs and the waiting messages of all sessions."""
        return as_json(self._agent.load())

    async def clear_lane(self, request: Request, lane: str) -> Response:
        """Reject the lane's waiting messages. Runs go on."""
        check_key("lane", lane)
        return as_json(shapes.Cleared(await self._agent.clear_lane(lane)))

    async def drain(self, request: Request, body: shapes.Drain) -> Response:
        """Refuse new work until a restart, and wait for the rest. Answers with what is left."""
        await self._agent.drain(body.timeout_s)
        return as_json(self._agent.load())
