"""A run's `diff` events are each whole, and together grow as its edits do."""

from itertools import pairwise

import pytest

from harness.events import DiffUpdated
from harness.runtimes import End, Ending
from harness.testing import shell
from tests.sessions.toy import COMPLETED, Toy, begin
from tests.watching import codex_on, patch, scripted_harness, watching

pytestmark = pytest.mark.anyio


async def published(diffs, end=End.COMPLETED):
    """Each is reported twice, as by Codex."""

    async def play(run):
        begin(run)
        for diff in diffs:
            run.emit(DiffUpdated(diff=diff))
            run.emit(DiffUpdated(diff=diff))
        if end is not End.COMPLETED:
            return Ending(end, "it broke")
        run.reply("Done.")
        return COMPLETED

    async with watching(Toy(edit=play)) as w:
        await w.say("edit")
        await w.event("run.ended")
    types = [event.type for event in w.events]
    assert "diff" not in types[types.index("reply" if w.all("reply") else "run.ended") :]
    return [event.diff for event in w.all("diff")]


def growing(edits):
    return ["x" * 5000 * done for done in range(1, edits + 1)]


async def test_every_change_of_a_small_diff_is_published_once():
    diffs = [f"{number:8000}" for number in range(300)] + [""]
    assert await published(diffs) == diffs


@pytest.mark.parametrize("end", [End.COMPLETED, End.FAILED])
@pytest.mark.parametrize("edits", [40, 101, 200])
async def test_large_diffs_grow_as_the_edits_do_and_the_last_is_whole(edits, end):
    diffs = await published(growing(edits), end)
    assert diffs[:5] == growing(5)
    assert diffs[-1] == growing(edits)[-1]
    assert sum(map(len, diffs)) <= 6 * 5000 * edits


async def test_a_large_diff_that_changes_and_does_not_grow_still_comes_now_and_then():
    diffs = await published([f"{number:80000}" for number in range(100)])
    numbers = [int(diff) for diff in diffs]
    assert numbers[-1] == 99
    assert max(b - a for a, b in pairwise(numbers)) == 10


@pytest.mark.slow
async def test_the_last_diff_on_codex_has_every_edit():
    edits = [shell(patch(f"{number}.txt", f"{number:x>20000}")) for number in range(10)]
    async with scripted_harness(codex_on, *edits) as w:
        await w.say("Edit")
        await w.event("run.ended")
    diffs = [event.diff for event in w.all("diff")]
    assert 3 < len(set(diffs)) == len(diffs) < 10
    assert all(f"+{number:x>20000}\n" in diffs[-1] for number in range(10))
