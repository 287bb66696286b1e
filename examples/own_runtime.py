"""A runtime of your own, under the conformance checks. It keeps no history, so it fails one.

In your own tests, leave `only` out and `assert report.ok, str(report)`.
"""

from contextlib import nullcontext

import anyio
import httpx
from httpx_sse import aconnect_sse

from harness.conformance import check_runtime
from harness.runtimes import End, Ending, Run


class Forgetful:
    max_input_chars = 100_000

    def __init__(self, base_url: str) -> None:
        self.url = f"{base_url}/responses"

    def open(self, tools):
        return nullcontext()

    async def run(self, run: Run) -> Ending:
        content = [{"type": "input_text", "text": part.text} for part in run.input.parts]
        body = {"input": [{"type": "message", "role": "user", "content": content}], "stream": True}
        run.entered(run.input.id)
        async with (
            httpx.AsyncClient(timeout=60) as client,
            aconnect_sse(client, "POST", self.url, json=body) as source,
        ):
            deltas = []
            async for event in source.aiter_sse():
                if event.event == "response.output_text.delta":
                    run.seen()
                    deltas.append(event.json()["delta"])
                    run.text(deltas[-1])
        run.reply("".join(deltas))
        return Ending(End.COMPLETED)


async def main() -> None:
    only = ["runtime.answer", "runtime.stream", "runtime.history"]
    report = await check_runtime(lambda model: Forgetful(model.base_url), only=only)
    print(report)  # runtime.history: copies of each earlier input: expected [1, 1], got [0, 0]
    assert [result.id for result in report.failures] == ["runtime.history"]


anyio.run(main)
