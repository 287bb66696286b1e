"""The operations under `/v1`. Their docstrings go into the OpenAPI document."""

from harness.agent import Harness
from harness.gateway.api.console import ConsoleApi
from harness.gateway.api.messages import MessageApi, SubmitApi
from harness.gateway.api.outbox import OutboxApi
from harness.gateway.api.overview import LoadApi, SearchApi
from harness.gateway.api.sessions import SessionActionApi, SessionReadApi
from harness.gateway.rights import RoleChecks
from harness.gateway.routing import Operation
from harness.gateway.streams import EventStreams, Slots


def operations(agent: Harness, slots: Slots) -> list[Operation]:
    """List every operation on `agent`. `slots` limits those that stay open."""
    role_checks = RoleChecks(agent)
    streams = EventStreams(agent, slots)
    return [
        *SubmitApi(agent, slots, streams, role_checks).operations(),
        *MessageApi(agent, slots, streams, role_checks).operations(),
        *SessionActionApi(agent, role_checks).operations(),
        *SessionReadApi(agent, streams, role_checks).operations(),
        *OutboxApi(agent, slots).operations(),
        *SearchApi(agent).operations(),
        *ConsoleApi(agent).operations(),
        *LoadApi(agent).operations(),
    ]
