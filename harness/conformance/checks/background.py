"""Commands that the model leaves running when its turn ends."""

from harness.conformance.suite import Checks, expect, same
from harness.conformance.under_test import CodexUnderTest, Json
from harness.testing import shell

checks = Checks[CodexUnderTest]()


def _command(name: str) -> str:
    """It runs until the file `name` is removed."""
    return f"while [ -e {name} ]; do sleep 0.05; done"


async def _leave_running(codex: CodexUnderTest, *names: str) -> None:
    for name in names:
        codex.file(name).touch()
    await codex.run("first", [shell(_command(name), yield_time_ms=250) for name in names])


async def _running(codex: CodexUnderTest) -> list[Json]:
    """Read one command a page."""
    found: list[Json] = []
    cursor = None
    while True:
        page = await codex.call("thread/backgroundTerminals/list", limit=1, cursor=cursor)
        found += page["data"]
        cursor = page.get("nextCursor")
        if not cursor:
            return found


@checks.add("background.listed")
async def listed(codex: CodexUnderTest) -> None:
    """Commands that outlive a completed turn are listed in pages, with their text and folder."""
    await _leave_running(codex, "a", "b")
    found = sorted((each["command"], each["cwd"]) for each in await _running(codex))
    same("the commands", found, [(_command(name), str(codex.model.cwd)) for name in "ab"])


@checks.add("background.terminate")
async def terminate(codex: CodexUnderTest) -> None:
    """Terminating one such command completes its item, and leaves the others running."""
    await _leave_running(codex, "a", "b")
    ended, kept = await _running(codex)
    await codex.call("thread/backgroundTerminals/terminate", processId=ended["processId"])
    left = [each["itemId"] for each in await _running(codex)]
    same("the commands that are left", left, [kept["itemId"]])
    items = await codex.until(lambda: codex.items("commandExecution"), "the command's end")
    same("the completed items", [item["id"] for item in items], [ended["itemId"]])


@checks.add("background.ends")
async def ends(codex: CodexUnderTest) -> None:
    """One that ends by itself completes its item, leaves the list, and starts no turn."""
    await _leave_running(codex, "a")
    expect(not codex.items("commandExecution"), "its item completed while it ran")
    codex.file("a").unlink()
    items = await codex.until(lambda: codex.items("commandExecution"), "the command's end")
    same("its exit code", items[0].get("exitCode"), 0)
    await codex.settle()
    same("the commands that are left", await _running(codex), [])
    same("turns", len(codex.all("turn/started")), 1)
