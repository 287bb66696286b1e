"""Runs that make posts, and ways to look at what a consumer is handed."""

import anyio

from harness import Route
from harness.events import ApprovalRequested
from harness.runtimes import End, Ending
from tests.sessions.toy import COMPLETED, begin

A = Route(channel="chat", to="a")
B = Route(channel="chat", to="b")
DAY_S = 86_400


async def ask(run):
    begin(run)
    decision = await run.ask(ApprovalRequested(kind="command", summary="Run it?", detail="rm x"))
    run.reply(decision.outcome)
    return COMPLETED


async def draw(run):
    begin(run)
    run.attach("cat.png", "image/png", b"picture")
    run.reply("Drawn.")
    return COMPLETED


def gathering(fails=False):
    """Takes in all that is sent during its first second."""

    async def play(run):
        begin(run)
        await anyio.sleep(1)
        steer = await run.take()
        if steer:
            run.entered(steer.id)
            run.seen()
        if fails:
            return Ending(End.FAILED, "the model broke")
        run.reply("All done.")
        return COMPLETED

    return play


async def nothing_comes(posts, for_s=10):
    """In virtual time."""
    with anyio.move_on_after(for_s) as waited:
        await anext(posts)
    return waited.cancelled_caught


async def everything(posts):
    """Acknowledge posts until no more come, in virtual time."""
    taken = []
    with anyio.move_on_after(30):
        async for post in posts:
            taken.append(post)
            await post.ack()
    return taken


async def fates(agent, message_id, session="s"):
    return [(each.state, each.reason) for each in await agent.posts(session, message_id)]
