"""A connector runs on one host at a time, and moves with what it remembers."""

import pytest

from harness import StartupError
from harness.connectors import ChatConnector
from tests.cluster.hosts import cluster_on, wire_to
from tests.connectors.paper import Paper

pytestmark = [pytest.mark.anyio, pytest.mark.postgres]


async def test_a_connector_moves_with_its_cursor_when_its_host_is_cut_off(database):
    here, there = Paper(), Paper()
    async with wire_to(database) as wire, cluster_on(database, "one", "two") as cluster:
        lost, other = await cluster.start(store=wire.url, lease_s=4), await cluster.start()
        async with ChatConnector(here, users=["ann"]).open(lost.agent):
            assert await here.ask("hello") == "one"
            await here.inbox.move_cursor("17", "sync")
            async with ChatConnector(there, users=["ann"]).open(other.agent):
                assert await here.ask("again") == "two"
                assert there.inbox is None
                wire.cut()
                await there.until(lambda: there.inbox)
                assert (here.inbox, await there.inbox.cursor("sync")) == (None, "17")
                there._ids = here._ids
                await there.write("anyone?", room="dm2")
                await there.until(lambda: there.texts("dm2") == ["OK"])
                wire.mend()


async def test_a_room_that_has_moved_is_known_to_the_next_host(database):
    here, there = Paper(), Paper()
    async with cluster_on(database, "one", "two") as cluster:
        first, second = await cluster.start(), await cluster.start()
        async with ChatConnector(here, users=["ann"]).open(first.agent):
            await here.ask("hello", room="dm1")
            await here.inbox.move_room("dm1", "dm2")
        async with ChatConnector(there, users=["ann"]).open(second.agent):
            await there.write("again", room="dm2")
            await there.until(lambda: there.texts("dm2") == ["two"])
            assert await second.agent.sessions() == ["paper:dm1:"]


async def test_a_host_that_only_stands_by_refuses_a_bad_token_too(database):
    def refuse(method, room, text):
        raise StartupError("bad token")

    async with cluster_on(database) as cluster:
        first, second = await cluster.start(), await cluster.start()
        async with first.agent.duty("midturn.connector.paper"):
            with pytest.raises(StartupError, match="paper: bad token"):
                async with ChatConnector(Paper(refuse), users=["ann"]).open(second.agent):
                    pass
