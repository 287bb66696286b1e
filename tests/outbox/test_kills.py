"""A gateway that splits each post in three is killed again and again, while its runs go on."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from harness import Harness, QueueSettings, Route
from tests.sessions.toy import Toy, taking

pytestmark = pytest.mark.slow

CHATS, MESSAGES, PARTS = "ab", 4, 3
KILLED_AT_STEP = (3, 4, 11)
"""At an odd one a part has gone out, and at an even one that has been noted too."""


async def gateway(folder, killed_at):
    steps = itertools.count(1)

    def step():
        if next(steps) == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)

    async def send(posts):
        async for post in posts:
            for part in range(post.progress + 1, PARTS + 1):
                with (folder / "chats").open("a") as chats:
                    print(post.route.to, post.key, part, *post.messages, file=chats)
                step()
                await post.advance(part)
                step()
            await post.ack()

    queue = QueueSettings(mode="followup", debounce_ms=0)
    agent = Harness(Toy(hi=taking(0.02)), state_dir=folder / "state", queue=queue)
    async with agent, agent.outbox("chat") as posts, anyio.create_task_group() as tasks:
        tasks.start_soon(send, posts)
        receipts = [
            await agent.submit(chat, "hi", route=Route(to=chat), message_id=str(number))
            for number in range(MESSAGES)
            for chat in CHATS
        ]
        for receipt in receipts:
            await receipt.wait()
        while (await agent.outboxes.backlogs())[0].waiting:
            await anyio.sleep(0.01)
        tasks.cancel_scope.cancel()


def test_every_message_is_told_of_in_order_and_a_kill_doubles_one_part_at_most(tmp_path):
    root = Path(__file__).parents[2]
    for killed_at in (*KILLED_AT_STEP, 0):
        command = [sys.executable, "-m", "tests.outbox.test_kills", tmp_path, str(killed_at)]
        assert subprocess.call(command, cwd=root) == (-signal.SIGKILL if killed_at else 0)
    sent = [tuple(line.split()) for line in (tmp_path / "chats").read_text().splitlines()]
    once = list(dict.fromkeys(sent))
    assert len(sent) - len(once) == sum(step % 2 for step in KILLED_AT_STEP)
    for chat in CHATS:
        told = [(id, part) for to, _, part, *ids in once if to == chat for id in ids]
        assert told == [(str(n), str(p + 1)) for n in range(MESSAGES) for p in range(PARTS)]


if __name__ == "__main__":
    anyio.run(gateway, Path(sys.argv[1]), int(sys.argv[2]))
