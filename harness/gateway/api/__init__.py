"""The operations under `/v1`. Their docstrings go into the OpenAPI document."""

from harness.agent import Harness
from harness.gateway.acting import Acting
from harness.gateway.api.messages import Messages
from harness.gateway.api.outbox import Outbox
from harness.gateway.api.overview import Overview
from harness.gateway.api.reading import Reading
from harness.gateway.api.service import Service
from harness.gateway.api.sessions import Sessions
from harness.gateway.api.showing import Showing
from harness.gateway.api.work import Work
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
