"""A tool that opens a request on the loop."""

from harness import Tool
from harness.cli.scripted_trial import ask
from harness.testing import Call

ASK = Call("ask")


def ask_tool(when=None, **fields):
    """With the event `when`, it runs until that is set, and asks then."""
    request = {"kind": "command", "summary": "Run a command", "detail": "make deploy"} | fields

    async def run(_):
        if when:
            await when.wait()
        return (await ask(**request)).outcome

    return Tool("ask", "Asks.", {"type": "object"}, run)
