"""Pi's history is read from its file once it is too large to be asked for in one frame."""

import os
import signal

import pytest

from harness.runtimes.pi import link
from protocol.connection import Connection
from tests.agents import hold, pi_on
from tests.watching import scripted_harness

pytestmark = [pytest.mark.agents, pytest.mark.anyio]


async def test_a_recovery_judges_each_message_by_the_file(monkeypatch):
    asked, request = [], Connection.request

    def noted(self, method, *arguments, **options):
        asked.append(method)
        return request(self, method, *arguments, **options)

    monkeypatch.setattr(Connection, "request", noted)
    monkeypatch.setattr(link, "_MAX_ASKED_BYTES", 0)
    async with scripted_harness(pi_on, "Noted.", hold) as r:
        await r.settled(await r.say("<earlier>"))
        work = await r.say("<work>")
        await r.hold.reached()
        await r.reach(work, "seen")
        await r.reach(note := await r.say("<note>"), "sent")
        os.kill(r.agent.runtime._state.processes.link_of("s").connection.pid, signal.SIGKILL)
        assert await r.settled(work, note) == ["failed", "answered"]
    assert [r.model.prompts[-1].count(t) for t in ("<earlier>", "<work>", "<note>")] == [1, 1, 1]
    assert "switch_session" in asked and "get_entries" not in asked
