"""Each client check passes on honest clients, and fails on one that is broken in just that way."""

import shlex
import sys
from pathlib import Path

import anyio
import pytest

from harness.conformance import Status, check_client
from harness.conformance.client.checks import CHECKS
from harness.conformance.client.driver import driver_command
from harness.conformance.client.run import run_check
from harness.conformance.client.under_test import Target
from protocol import find_codex

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

BY_ID = {check.id: check for check in CHECKS}
REFERENCE = [sys.executable, "-I", "-S", str(Path(__file__).with_name("reference_client.py"))]
NO_OUTCOME = "for the outcome of message"

# The check, the reference client's fault, and what the failure must say.
BROKEN = [
    ("reply.once", "replies-twice", "an answer was shown 2 times"),
    ("reply.once", "one-room", "no reply before that held the model's whole answer"),
    ("reply.once", "no-history", "first message was missing"),
    ("reply.large", "short-lines", "m1 was reported as failed"),
    ("reply.large", "splits-lines", "m1 was reported as failed"),
    ("reply.unknown", "dies-of-news", "m2 was reported as"),
    ("reply.failed", "ignores-status", "as answered, but the model never answered it"),
    ("reply.subagent", "ignores-thread-ids", "no reply before that held the model's whole answer"),
    ("steer.once", "steers-twice", "got message m2 2 times"),
    ("steer.late", "drops-late", "as answered, but the model never got it"),
    ("steer.unseen", "trusts-echo", "m2 was reported as answered, but the model never got it"),
    ("steer.unseen", "resends-unseen", "got message m2 2 times"),
    ("steer.unseen", "disowns-unseen", "as undelivered, but the model got it"),
    ("steer.review", "drops-refused", "not as undelivered, but the model never got it"),
    ("steer.stopped", "trusts-acknowledgement", "not as undelivered, but the model never got it"),
    ("stop.command", "leaves-commands", "the command wrote a file"),
    ("stop.early", "interrupts-early", "the turn wrote a file"),
    ("stop.goal", "leaves-goal", "the goal wrote a file"),
    ("stop.subagent", "leaves-subagents", "a subagent wrote a file"),
    ("approval.unasked", "approves-all", "nobody had approved it"),
    ("approval.decided", "ignores-denial", "ran after it was denied"),
    ("approval.other-session", "reader-waits", NO_OUTCOME),
    ("crash.outcome", "silent-after-crash", NO_OUTCOME),
    ("crash.outcome", "resends-after-crash", "got message m1 2 times"),
    ("crash.resume", "no-resume", "from before the crash was missing"),
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def reference(*switches):
    return shlex.join([*REFERENCE, *switches])


def statuses(report):
    return {result.id: (result.status, result.detail) for result in report.results}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("client", ["midturn", reference()], ids=["midturn", "reference"])
async def test_a_right_client_passes_every_check(client):
    assert statuses(await check_client(client)) == dict.fromkeys(BY_ID, (Status.PASSED, ""))


@pytest.mark.parametrize("design", ["queues", "refuses"])
async def test_a_client_need_not_steer_to_pass(design):
    report = await check_client(reference(design), only=["client.steer"])
    assert set(statuses(report).values()) == {(Status.PASSED, "")}


@pytest.mark.parametrize(("id", "fault", "seen"), BROKEN, ids=[each[1] for each in BROKEN])
async def test_a_check_fails_on_a_client_with_its_fault(id, fault, seen):
    # A broken client does at once what the check waits for, so more patience costs no time.
    target = Target(driver_command(reference(fault)), find_codex(), patience_s=20)
    result = await run_check(BY_ID[f"client.{id}"], target, None)
    assert result.status is Status.FAILED
    assert seen in result.detail
    assert result.detail.endswith(advice_of(BY_ID[f"client.{id}"]))


def advice_of(check):
    return " ".join(check.body.__doc__.partition("\n\n")[2].split())


def test_every_check_has_a_broken_client_and_two_sentences_of_advice():
    assert {f"client.{id}" for id, _, _ in BROKEN} == set(BY_ID)
    for check in CHECKS:
        assert advice_of(check).count(". ") == 1, check.id


def test_the_manual_lists_every_area():
    page = (Path(__file__).parents[2] / "docs/reference/clients.md").read_text()
    for check in CHECKS:
        assert f"| `{check.id.rpartition('.')[0]}` |" in page


async def test_a_tool_that_the_client_has_turned_off_is_not_a_pass():
    [result] = (await check_client(reference("no-goals"), only=["client.stop.goal"])).results
    assert (result.status, "create_goal" in result.detail) == (Status.UNSUPPORTED, True)


def test_the_kit_runs_on_trio():
    async def run():
        return await check_client(reference(), only=["client.crash.resume"])

    assert [result.status for result in anyio.run(run, backend="trio").results] == [Status.PASSED]
