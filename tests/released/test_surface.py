"""Whatever a program could name in a release is still there, and is called as it was."""

from pathlib import Path

import pytest

from tests.released import surface

RELEASES = sorted(file.parent.name for file in Path(__file__).parent.glob("*/surface.txt"))
# Changes that users gain from. Each has an upgrade step in CHANGELOG.md.
ANNOUNCED = {"harness.Harness.outbox(): *limit = 100 is gone or changed"}
SIGNATURE = ["a", "b = 1", "*c = 2", "*d = 3"]


@pytest.mark.parametrize("release", RELEASES)
def test_nothing_that_was_released_is_lost_renamed_reordered_or_given_another_default(release):
    released = surface.from_text((Path(__file__).parent / release / "surface.txt").read_text())
    assert {"harness.Harness()", "midturn serve ()", "GET /healthz"} <= released.keys()
    assert set(surface.breaks(released, surface.describe())) <= ANNOUNCED


@pytest.mark.parametrize(
    ("today", "complaint"),
    [
        (["a", "b = 1", "e = 0", "*c = 2", "*f = 0", "*d = 3", "*..."], None),
        (["a = 0", "b = 1", "*c = 2", "*d = 3"], None),
        (["a", "b = 1", "*c = 2"], "*d = 3 is gone or changed"),
        (["z", "b = 1", "*c = 2", "*d = 3"], "a is gone or changed"),
        (["a", "b = 9", "*c = 2", "*d = 3"], "b = 1 is gone or changed"),
        (["a", "*b = 1", "*c = 2", "*d = 3"], "b = 1 is gone or changed"),
        (["a", "e = 0", "b = 1", "*c = 2", "*d = 3"], "the order has changed"),
        (["a", "b = 1", "*d = 3", "*c = 2"], "the order has changed"),
        ([*SIGNATURE, "*e"], "*e is new and required"),
    ],
)
def test_a_signature_may_only_grow(today, complaint):
    found = list(surface.breaks({"f()": SIGNATURE}, {"f()": today}))
    assert found == ([f"f(): {complaint}"] if complaint else [])


def test_a_lost_name_or_member_is_a_break():
    released = {"enum E": ["A = 'a'"], "GET /old": []}
    today = {"enum E": ["A = 'b'", "B = 'a'"], "GET /new": []}
    assert list(surface.breaks(released, today)) == ["enum E: A = 'a' is gone", "GET /old is gone"]
