"""What routes that hang cost a healthy one, through a webhook on real sockets."""

import asyncio
import base64
import json
import logging
import re
import resource
import statistics
import time

from benchmarks.common import Row, ask, harness_on_standin, in_parallel, isolated

SECRET = "whsec_" + base64.b64encode(bytes(32)).decode()
SAMPLES = 21


async def healthy_delay_s(hung_routes):
    """From a message to its reply at the receiver: the median, and the longest."""
    from harness import Route
    from harness.connectors.webhook import Webhook

    logging.getLogger("midturn").setLevel(logging.ERROR)
    # The receiver's end of each connection is in this process too.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65_536), hard))
    arrived = asyncio.Queue()

    async def receive(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        size = int(re.search(rb"(?i)content-length: (\d+)", head)[1])
        if json.loads(await reader.readexactly(size))["data"]["session"] == "healthy":
            arrived.put_nowait(time.perf_counter())
            writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        await reader.read()
        writer.close()

    server = await asyncio.start_server(receive, "127.0.0.1", backlog=4096)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    async with (
        server,
        harness_on_standin(durable=True) as (agent, _),
        Webhook("bench", url, SECRET).open(agent),
    ):
        await in_parallel(lambda n: ask(agent, f"s{n}", route=Route(to=str(n))), hung_routes, 4)
        delays = []
        for _ in range(SAMPLES):
            began = time.perf_counter()
            await ask(agent, "healthy")
            delays.append(await arrived.get() - began)
    return statistics.median(delays), max(delays)


def hung():
    counts = 0, 200, 2000
    (alone, _), *_, (crowded, longest) = results = [isolated(healthy_delay_s, n) for n in counts]
    yield Row(
        "A healthy route's reply through a webhook, beside 0, 200 and 2,000 routes that hang",
        ", ".join(f"{median * 1000:.1f}" for median, _ in results)
        + f" ms; at most {longest * 1000:.0f} ms beside 2,000",
        f"{crowded / alone:.1f} times",
        "2 times",
        crowded <= 2 * alone,
    )
