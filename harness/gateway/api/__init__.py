"""The operations under `/v1`. Their docstrings go into the OpenAPI document."""

from harness.agent import Harness
from harness.gateway.api.console import Showing
from harness.gateway.api.messages import Messages, Work
from harness.gateway.api.outbox import Outbox
from harness.gateway.api.overview import Overview, Service
from harness.gateway.api.sessions import Reading, Sessions
from harness.gateway.rights import Acting
from harness.gateway.routing import Operation
from harness.gateway.streams import Slots


def operations(agent: Harness, slots: Slots) -> list[Operation]:
    acting = Acting(agent)
    return [
        *Work(agent, slots, acting).operations(),
        *Messages(agent, slots, acting).operations(),
        *Sessions(agent, acting).operations(),
        *Reading(agent, slots, acting).operations(),
        *Outbox(agent, slots).operations(),
        *Overview(agent).operations(),
        *Showing(agent).operations(),
        *Service(agent).operations(),
    ]
