"""What a consumer of `agent.outbox` is handed, and when."""

import pytest

from harness import Harness, Route
from tests.sessions.toy import Toy


@pytest.mark.anyio
async def test_a_reply_is_posted_and_can_be_looked_up(tmp_path):
    async with Harness(Toy(), state_dir=tmp_path) as agent, agent.outbox("chat") as posts:
        await agent.submit("s", "hi", route=Route(to="a"), message_id="m")
        post = await anext(posts)
        assert (post.kind, post.text, post.messages) == ("reply", "Done.", ("m",))
        assert await post.advance(1)
        assert await post.retry(0.01)
        again = await anext(posts)
        assert (again.key, again.tries, again.progress) == (post.key, 1, 1)
        await again.ack()
        assert [each.state for each in await agent.posts("s", "m")] == ["posted"]
