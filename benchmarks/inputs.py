"""What inputs that are small, and stand for something large, cost in memory and in the store."""

import asyncio
import io
import resource

from benchmarks.common import MIB, Row, ask, cap_memory, harness_on_standin, isolated, watch_peak

AT_ONCE = 10
SIDE = 8000
EDIT_CHARS = 5000
IMAGES = {
    "WebP": ("WEBP", SIDE, {"lossless": True}),
    "the largest WebP that is decoded": ("WEBP", 2000, {"lossless": True}),
    "PNG": ("PNG", SIDE, {}),
    "JPEG": ("JPEG", SIDE, {}),
    "progressive JPEG": ("JPEG", SIDE, {"progressive": True}),
    "GIF": ("GIF", SIDE, {"disposal": 2}),
}


async def plain_image(kind, side, options):
    import PIL.Image

    PIL.Image.new("RGB", (side, side), "red").save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


async def images_cost(pictures):
    """Each is sent whole and cut short, `AT_ONCE` times."""

    async def refused(session, data):
        assert (await agent.submit(session, "", images=[data])).code == "bad_image"

    cap_memory()
    async with harness_on_standin(durable=True) as (agent, _):
        await ask(agent, "warm-up")
        rise = watch_peak()
        async with asyncio.TaskGroup() as tasks:
            for number, data in enumerate(pictures * AT_ONCE):
                tasks.create_task(ask(agent, f"s{number}", images=[data]))
                tasks.create_task(refused(f"t{number}", data[:-30]))
        return rise()


async def host_and_check_cost(data):
    """The rise in the host, and the peak of the largest child process, which checked an image."""
    return await images_cost([data]), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024


def images():
    pictures = {name: isolated(plain_image, *recipe) for name, recipe in IMAGES.items()}
    costs, checks = {}, {}
    for name, data in pictures.items():
        costs[name], checks[name] = isolated(host_and_check_cost, data)
    yield Row(
        f"{AT_ONCE} images of {SIDE} by {SIDE} at once, and {AT_ONCE} damaged ones",
        "; ".join(f"{name} {size / MIB:.0f}" for name, size in costs.items()),
        f"at most {max(costs.values()) / MIB:.0f} MiB more",
        "100 MiB",
        max(costs.values()) < 100 * MIB,
    )
    yield Row(
        "The process that checks one of those",
        "; ".join(f"{name} {size / MIB:.0f}" for name, size in checks.items()),
        f"at most {max(checks.values()) / MIB:.0f} MiB",
        "512 MiB",
        max(checks.values()) < 512 * MIB,
    )


async def diffs_cost(edits):
    cap_memory()
    async with harness_on_standin(durable=True) as (agent, _):
        await ask(agent, "s", f"edit {edits} {EDIT_CHARS}")
        sizes = []
        async with agent.events("s", after=0) as events:
            while (event := await anext(events)).type != "run.ended":
                if event.type == "diff":
                    sizes.append(len(event.diff))
        assert sizes[-1] == edits * EDIT_CHARS
        return sum(sizes)


def diffs():
    small, large = (isolated(diffs_cost, edits) for edits in (100, 200))
    yield Row(
        "Stored `diff` events of 100 and 200 edits of 5 KB in one turn",
        f"{small / 1e6:.1f} and {large / 1e6:.1f} MB",
        f"{large / small:.1f} times",
        "2.4",
        large <= 2.4 * small,
    )
