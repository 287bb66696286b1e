"""Two people write to one agent. The second message steers the run that the first began."""

import anyio

from harness import CodexRuntime, Harness


async def main() -> None:
    runtime = CodexRuntime(cwd=".", sandbox="read-only")
    async with Harness(runtime) as agent, agent.events("chat-42") as events:
        task = await agent.submit("chat-42", "Explain this folder", sender="ana")
        async for event in events:
            if event.type in ("tool.started", "run.ended"):
                break
        note = await agent.submit("chat-42", "In one sentence, please", sender="ben")
        for receipt in (await task.wait(), await note.wait()):
            print(receipt.state, receipt.via, receipt.reply or receipt.reason)


anyio.run(main)
