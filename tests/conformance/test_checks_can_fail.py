"""Each requirement fails, for its own reason, on a server that breaks it. Each quirk can flip."""

import copy
from dataclasses import replace

import anyio
import pytest

from harness.conformance import Status
from harness.conformance.checks import CHECKS, quirks
from harness.conformance.codex import run_check
from harness.conformance.suite import Check, run_suite
from tests.conformance.broken import (
    After,
    Copies,
    Early,
    EndsCommands,
    Fault,
    Once,
    Pretend,
    ReloadsLogin,
    Repeats,
    Sub,
    accepts,
    completed,
    echo,
    layer,
    refuses,
)
from tests.conformance.cli import filtered

pytestmark = pytest.mark.slow

STEER = '"turn/steer"'
CLEAN = "backgroundTerminals/clean"
NO_CLIENT_ID = Sub(r'"clientId":"[^"]+"', '"clientId":null')
NO_INPUT = Sub(r'"input":\[\]', '"input":[{"type":"text","text":"first"}]', up=True)
OTHER_INPUT = Sub('"text":"first"', '"text":"other"', up=True)
RESUMES_ANYTHING = Sub('"thread/resume".*', '"thread/start","params":{}}', up=True)
ENDS_COMPLETED = Sub('"status":"interrupted"', '"status":"completed"')
ENDS_INTERRUPTED = Sub('"completed"', '"interrupted"', where='"turn/completed"')
NEVER_PAUSES = Sub('"paused"', '"active"', up=True)
NEVER_ASKS = Sub('"untrusted"', '"never"', up=True)
NEVER_READ_ONLY = Sub('"read-only"', '"danger-full-access"', up=True)
REVERTS_NOTHING = Sub('"thread/revert"', '"thread/read"', up=True)
DENIES_NOTHING = Sub('"deny"', '"read"', up=True)
READ_THE_SECRET = "'secret/file', 'work/open']"
NO_SECOND_GENERATION = Sub('_v2":true', '_v2":false', up=True)
NO_FIRST_GENERATION = Sub('_v2":false', '_v2":true', up=True)
OTHER_TURN_IN_REPLY = Sub('"id":"[^"]+"', '"id":"other"', where='"result":{"turn"')


def command_ended(params):
    item = {"id": "call", "command": "", "commandActions": [], "cwd": "/", "status": "failed"}
    return completed(params, type="commandExecution", **item)


def answer_ended(params):
    return completed(params, type="agentMessage", id="msg_1", text="a long answer")


# id: (what the failure must say, the faults)
BROKEN = {
    "schema.drift": ("turn/steer: the method is gone",),
    "cli.flags": ("the help does not list app-server --listen",),
    "handshake.version": ("no version", Sub(r'"userAgent":"[^"]+"', '"userAgent":"codex"')),
    "handshake.experimental": ("experimentalApi", Sub('Api":true', 'Api":false', up=True)),
    "handshake.unknown-method": ("was accepted", accepts("noSuchMethod")),
    "turn.lifecycle": ("ids in turn/completed", Copies('"turn/completed"', 2)),
    "turn.input": ("the prompt", Sub("naïve", "naive", up=True)),
    "turn.image": ("images in the prompt", Sub(r',\{"type":"image"[^}]+\}', "", up=True)),
    "turn.echo": ("the echoes", NO_CLIENT_ID),
    "turn.stream": ("the deltas", Copies('"delta":"two ', 0)),
    "turn.phase": ("the phases", Sub('"phase":"commentary"', '"phase":null')),
    "turn.usage": ("the tokens", Sub('"outputTokens":5', '"outputTokens":0')),
    "turn.history": ("the prompt", OTHER_INPUT),
    "turn.continue": ("got ['first', 'first']", NO_INPUT),
    "turn.isolation": ("the other thread's", Sub('"text":"other"', '"text":"first"', up=True)),
    "turn.failure": ("the reason is missing", Sub("the model broke", "")),
    "turn.usage-limit": ("codexErrorInfo", Sub("usageLimitExceeded", "other")),
    "turn.login-failure": ("no sign", Sub("401|[Uu]nauthorized", "500", where='"error":{')),
    "turn.review": ("the instructions", Sub("look closely", "glance", up=True)),
    "turn.compact": ("contextCompaction items", Copies('"type":"contextCompaction"', 0)),
    "steer.delivered": ("expected ['note'], got []", accepts(STEER, then=echo)),
    "steer.order": (
        "got ['C', 'B', 'A']",
        Sub('"text":"[AC]"', lambda m: m[0].translate(str.maketrans("AC", "CA")), up=True),
    ),
    "steer.batch": ("the parts", Sub(r',\{"type":"text","text":"B"\}', "", up=True)),
    "steer.echo-position": (
        "the output after the echo",
        Repeats('"delta":"without ', after='"clientId":"steer"'),
    ),
    "steer.during-command": ("the prompt", accepts(STEER, then=echo)),
    "steer.failed-turn": ("1 echoes of the steer, but 0", accepts(STEER, then=echo)),
    "refusal.idle": ("not recognised as NoActiveTurn", Sub("no active turn", "nothing")),
    "refusal.wrong-turn": ("was accepted", accepts(STEER)),
    "refusal.review": ("was accepted", accepts(STEER)),
    "refusal.compact": ("the kind of turn", Sub("compact", "review", where="NotSteerable")),
    "refusal.empty": ("was accepted", accepts(STEER)),
    "interrupt.turn": ("expected 'interrupted'", ENDS_COMPLETED),
    "interrupt.no-id": ("WrongTurn", refuses('"turnId":""', "expected active turn id x")),
    "interrupt.steer": ("1 echoes of the steer, but 0", accepts(STEER, then=echo)),
    "interrupt.review": ("WrongTurn", refuses("turn/interrupt", "expected active turn id x")),
    "interrupt.commands": ("the command ran on", Pretend(CLEAN, result={}, then=command_ended)),
    "interrupt.one-command": (
        "the command ran on",
        Pretend("backgroundTerminals/terminate", result={"terminated": True}, then=command_ended),
    ),
    "approval.accept": ("the server's requests", NEVER_ASKS),
    "approval.decline": ("the declined command ran", Sub('"decline"', '"accept"', up=True)),
    "approval.file-change": ("was not made", Sub('"accept"', '"decline"', up=True)),
    "approval.steer": ("the prompt", accepts(STEER, then=echo)),
    "approval.withdrawn": ("the withdrawn ids", Sub('"requestId":0', '"requestId":7')),
    "tool.command": ("its exit code", Sub('"exitCode":3', '"exitCode":0')),
    "tool.host": ("did not get the result", Sub('"seven"', '""', up=True)),
    "tool.guard": ("in spite of the hook", Sub('"enabled":true', '"enabled":false', up=True)),
    "resume.history": ("ThreadGone", refuses("thread/resume", "no rollout found")),
    "resume.stored-ids": ("the stored client ids", NO_CLIENT_ID),
    "resume.no-turns": ("not recognised", refuses("thread/turns/list")),
    "resume.last-turn": ("the last turn", Sub('"desc"', '"asc"', up=True)),
    "resume.running-turn": ("the turns", Sub(r',"initialTurnsPage":\{[^}]+\}', "", up=True)),
    "resume.unknown": ("not recognised as ThreadGone", Sub("no rollout found", "oops")),
    "resume.not-loaded": ("not recognised as ThreadNotLoaded", Sub("thread not found", "oops")),
    "history.revert": ("got ['first', 'second', 'third']", REVERTS_NOTHING),
    "history.inject": ("got ['first', 'second']", Pretend("thread/inject_items", result={})),
    "history.fork": ("the reported settings", NEVER_ASKS),
    "history.fork-before": ("the prompt", Sub(',"beforeTurnId":"[^"]+"', "", up=True)),
    "history.delete": ("was accepted", Pretend("thread/delete", result={})),
    "history.archive": ("the loaded threads", Pretend("thread/archive", result={})),
    "history.instructions": ("got ['user']", Sub('"developer"', '"user"', up=True)),
    "history.fork-goal": (
        "the copy's goal",
        Sub('"excludeTurns"', '"deferGoalContinuation":true,"excludeTurns"', up=True),
    ),
    "history.delete-source": ("not recognised", refuses("thread/delete")),
    "limit.largest-input": ("no prompt holds", Sub("éx", "é", up=True)),
    "limit.input-too-large": ("was accepted", Sub("x{1000,}", "x", up=True)),
    "limit.in-flight": ("too many", refuses("thread/read", "too many", skip=60)),
    "goal.own-turn": (
        "user messages: expected 1, got 2",
        Repeats('"item/completed".*"userMessage"', after='"turn/started"'),
    ),
    "goal.activate": ("the objective is not", Sub("count the stars", "other", up=True)),
    "goal.complete": ("the announced statuses", Sub('"complete"', '"active"')),
    "goal.budget": ("the announced statuses", Sub(',"tokenBudget":1', "", up=True)),
    "goal.failure": ("the announced statuses", Sub('"blocked"', '"active"')),
    "goal.steer": ("expected ['note'], got []", accepts(STEER, then=echo)),
    "goal.start-joins": ("the turn in the reply", OTHER_TURN_IN_REPLY),
    "goal.pause": ("a further turn started", NEVER_PAUSES),
    "goal.clear": ("a further turn started", Pretend("goal/clear", result={"cleared": True})),
    "goal.stop-between-turns": (
        "a turn runs on",
        NEVER_PAUSES,
        Pretend("turn/interrupt", result={}),
    ),
    "goal.probe": ("a further turn started", NEVER_PAUSES, refuses(STEER, "no active turn")),
    "goal.unloaded": ("a further turn started", NEVER_PAUSES),
    "goal.resume": ("the announced statuses", Copies('"thread/goal/updated"', 0)),
    "goal.refusals": ("not recognised", Sub("feature is disabled", "oops")),
    "background.listed": ("the commands", Sub(r'"nextCursor":"\d+"', '"nextCursor":null')),
    "background.terminate": (
        "the commands that are left",
        Pretend("backgroundTerminals/terminate", result={"terminated": True}),
    ),
    "background.ends": ("its exit code", Sub('"exitCode":0', '"exitCode":1')),
    "settings.turn": ("the sandbox", Sub('"readOnly"', '"dangerFullAccess"', up=True)),
    "settings.resume": ("the server's requests", NEVER_ASKS),
    "settings.resubscribe": (
        "the model: expected 'other'",
        Pretend("thread/unsubscribe", result={"status": "unsubscribed"}),
    ),
    "settings.config-read": ("the settings", Sub('"model":"today"', '"model":"scripted"')),
    "settings.ephemeral": ("its file", Sub('"ephemeral":true', '"ephemeral":false', up=True)),
    "settings.reported": ("the reported model", Sub('"model":"scripted"', '"model":"other"')),
    "settings.review": ("the review wrote a file", NEVER_READ_ONLY),
    "settings.per-thread": ("got [(False, True)", Sub("Use pnpm", "Other", up=True)),
    "settings.config": (
        "the server is still offered",
        Pretend("thread/unsubscribe", skip=1, result={"status": "unsubscribed"}),
    ),
    "settings.folder": ("the new folder", Sub('/moved"', '"', up=True)),
    "turn.output-schema": ("the schemas", Sub('"integer"', '"string"', up=True)),
    "approval.once": ("got []", Sub('"accept"', '"acceptForSession"', up=True)),
    "usage.total": ("the distinct totals", Sub('"totalTokens":30', '"totalTokens":15')),
    "turn.retry": ("willRetry", Sub('"willRetry":true', '"willRetry":false')),
    "login.api-key": (
        "got ['old-key', 'old-key']",
        Pretend("account/login/start", result={"type": "apiKey"}),
    ),
    "permissions.deny": (
        "got ['outside/a.key', 'outside/file', 'outside/later', 'outside/later.key'",
        Sub('"[^"]+":"deny",?', "", up=True),
    ),
    "permissions.allow-list": (
        "got ['outside/file', 'secret/file', 'tools/file'",
        Sub('":minimal"', '":root"', up=True),
    ),
    "permissions.per-thread": ("expected ['b/file'], got ['a/file']", Sub('/b":', '/a":', up=True)),
    "permissions.nested": ("the read entry was written", Sub('"read"', '"write"', up=True)),
    "permissions.extends": (READ_THE_SECRET, Sub('"theirs"', '":workspace"', up=True)),
    "permissions.network": ("got ['work/network'", Sub('ed":false', 'ed":true', up=True)),
    "permissions.image": ("hidden images in the prompt: expected 0, got 1", DENIES_NOTHING),
    "permissions.patch": ("got ['secret/shell', 'secret/tool'", Sub('"deny"', '"write"', up=True)),
    "permissions.escalation": (READ_THE_SECRET, DENIES_NOTHING),
    "permissions.rules": ("got ['outside/file'", Sub(',"[^"]+":"deny"', "", up=True)),
    "permissions.environment": ("got ['inherited'", Sub('"PATH"', '"*"', up=True)),
    "permissions.parent": (
        "got ['work/open', 'work/state/key']",
        Sub('"[^"]+/state":"write",', "", up=True),
    ),
    "permissions.reported": ("the profiles", Sub('"id":"check"', '"id":"other"')),
    "permissions.mcp": ("got [True, True]", Sub('"enabled":false', '"enabled":true', up=True)),
    "permissions.resume": (
        READ_THE_SECRET,
        Pretend("thread/unsubscribe", result={"status": "unsubscribed"}),
    ),
    "permissions.fork": (
        READ_THE_SECRET,
        Sub('"permissions":"check"', '"sandbox":"read-only"', up=True),
    ),
    "permissions.review": (READ_THE_SECRET, DENIES_NOTHING),
    "permissions.goal": (READ_THE_SECRET, DENIES_NOTHING),
    "permissions.second-generation": ("tools are still there", NO_SECOND_GENERATION),
}
for v in ("v1", "v2"):
    BROKEN |= {
        f"subagent.named-{v}": (
            "parentThreadId",
            Sub('"parentThreadId":"[^"]+"', '"parentThreadId":null'),
        ),
        f"subagent.root-{v}": ("sessionId", Sub('"sessionId":"[^"]+"', '"sessionId":"other"')),
        f"subagent.listed-{v}": ("the descendants", Sub('"ancestorThreadId":"[^"]+"', "", up=True)),
        f"subagent.approval-{v}": ("the server's requests", NEVER_ASKS),
        f"subagent.usage-{v}": ("the child's total", Sub('"totalTokens":15', '"totalTokens":30')),
        f"subagent.stop-{v}": ("the command ran on", Pretend(CLEAN, result={}, then=command_ended)),
        f"subagent.woken-{v}": ("the child wrote a file", NEVER_READ_ONLY),
        f"permissions.subagent-{v}": (READ_THE_SECRET, DENIES_NOTHING),
        f"subagent.restart-{v}": (
            "the child's turns",
            Repeats('"turn/started"', after='"thread/goal/cleared"'),
        ),
    }

# The pinned Codex has every quirk but quirk.login-uncoded, so these faults are cures.
MENDED = {
    "quirk.steer-discarded": Early(STEER, echo),
    "quirk.steer-repeated": accepts(STEER, skip=1),
    "quirk.answer-cut-off": Early(STEER, answer_ended),
    "quirk.failed-turn-echo": accepts(STEER),
    "quirk.login-uncoded": Sub('"codexErrorInfo":"other"', '"codexErrorInfo":"unauthorized"'),
    "quirk.start-steers": refuses('"turn/start"', skip=1),
    "quirk.review-two-ids": Sub(r'"id":"[^"]+"', '"id":"one"', where="turn/started|reviewThreadId"),
    "quirk.compact-kills-turn": refuses("thread/compact/start"),
    "quirk.second-interrupt": refuses("turn/interrupt", skip=1),
    "quirk.command-outlives": EndsCommands(),
    "quirk.unused-thread-lost": RESUMES_ANYTHING,
    "quirk.thread-locked": RESUMES_ANYTHING,
    "quirk.bad-line-ignored": Sub(r"\\ud800", "?", up=True),
    "quirk.goal-outlives": Pretend("goal/get", skip=1, result={"goal": None}),
    "quirk.child-outlives-v1": After("turn/interrupt", ENDS_INTERRUPTED),
    "quirk.child-outlives-v2": After("turn/interrupt", ENDS_INTERRUPTED),
    "quirk.settings-stick": Sub('"excludeTurns"', '"model":"scripted","excludeTurns"', up=True),
    "quirk.resume-ignored": Sub('"input"', '"model":"other","input"', where="second", up=True),
    "quirk.usage-repeated": Once(r'"total":\{"totalTokens":\d+'),
    "quirk.login-file-ignored": ReloadsLogin(),
    "quirk.login-fails-calls": Pretend("account/login/start", result={"type": "apiKey"}),
    "quirk.subagent-reads-images": NO_FIRST_GENERATION,
    "quirk.subagent-any-thread": NO_FIRST_GENERATION,
    "quirk.sandbox-lifts-denials": Sub(',"sandbox":"read-only"', "", up=True),
    "quirk.read-in-denied": DENIES_NOTHING,
    "quirk.fork-drops-profile": refuses("thread/fork"),
    "quirk.escalation-loses-folder": DENIES_NOTHING,
    "quirk.denial-makes-file": Sub('"[^"]+":"deny"', "", up=True),
    "quirk.workspace-settings-ignored": Sub('"networkAccess":false', '"networkAccess":true'),
}

# id: (a fault that makes every try hit, one that makes none hit)
RACES = {
    "quirk.steer-unseen": (accepts(STEER, then=echo), refuses(STEER, "no active turn")),
    "quirk.early-interrupt": (
        refuses("turn/interrupt", "no active turn"),
        Pretend("turn/interrupt", result={}),
    ),
    "quirk.flood-dropped": (Copies('"id":"raw-', 0), Fault()),
}

BY_ID = {check.id: check for check in CHECKS}


def run_all(faults_by_id, target, folder=None):
    """One batch, several at a time as in a real run, keeps the whole proof quick."""

    async def run(check):
        tested = target
        if check.id == "schema.drift":
            schema = copy.copy(target.schema)
            schema.frames = {k: v for k, v in schema.frames.items() if k[1] != "turn/steer"}
            tested = replace(target, schema=schema)
        if check.id == "cli.flags":
            renamed = filtered(folder / "codex", target.binary, "s/--listen/--bind/")
            tested = replace(target, binary=renamed)
        return await run_check(check, tested, None, layer(*faults_by_id[check.id]))

    async def main():
        checks = [BY_ID[id] for id in faults_by_id]
        return await run_suite("broken", checks, run, baseline=(), on_result=lambda _: None)

    return {result.id: result for result in anyio.run(main).results}


@pytest.fixture(scope="module")
def results(target, tmp_path_factory):
    return run_all(
        {id: case[1:] for id, case in BROKEN.items()} | {id: [cure] for id, cure in MENDED.items()},
        target,
        tmp_path_factory.mktemp("broken"),
    )


def test_every_check_has_a_broken_server():
    assert sorted([*BROKEN, *MENDED, *RACES]) == sorted(check.id for check in CHECKS)


@pytest.mark.parametrize("id", BROKEN)
def test_a_requirement_fails_on_a_server_that_breaks_it(id, results):
    assert results[id].status is Status.FAILED
    assert BROKEN[id][0] in results[id].detail


@pytest.mark.parametrize("id", MENDED)
def test_a_quirk_is_absent_from_a_server_that_mends_it(id, results):
    assert results[id].status is Status.ABSENT, results[id].detail


def test_the_quirk_that_the_pinned_codex_lacks_is_found_on_a_server_that_has_it(target):
    id, uncoded = "quirk.login-uncoded", Sub(r'\{"httpConnectionFailed":\{[^}]+\}\}', '"other"')
    assert run_all({id: [uncoded]}, target)[id].status is Status.PRESENT


@pytest.mark.parametrize(("case", "status", "hits"), [(0, "present", 3), (1, "not-seen", 0)])
def test_a_race_is_counted_and_never_called_absent(case, status, hits, target, monkeypatch):
    monkeypatch.setattr(quirks, "TRIES", dict.fromkeys(quirks.TRIES, 3))
    found = run_all({id: [faults[case]] for id, faults in RACES.items()}, target)
    assert {id: (r.status, r.detail) for id, r in found.items()} == dict.fromkeys(
        RACES, (status, f"a race: {hits} of 3")
    )


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        (
            Sub('"delta":"OK"', '"delta":7'),
            "its own schema, the server sent a malformed item/agentMessage/delta: $.params.delta",
        ),
        (
            Sub("thread/status/changed", "thread/mood"),
            "thread/mood, which is no ServerNotification",
        ),
        (Copies('"result":{"turn"', 2), "which no open request has"),
    ],
)
def test_a_frame_that_breaks_the_schema_fails_whichever_check_meets_it(fault, says, target):
    result = run_all({"turn.echo": [fault]}, target)["turn.echo"]
    assert result.status is Status.FAILED
    assert says in result.detail


def as_version(version):
    return Sub(r"/\d+\.\d+\.\d+", f"/{version}", where="userAgent")


def test_an_old_version_excuses_no_failure(target):
    id = "goal.start-joins"
    result = run_all({id: [as_version("0.144.4"), OTHER_TURN_IN_REPLY]}, target)[id]
    assert result.status is Status.FAILED


def test_a_quirk_that_cannot_be_probed_fails(target):
    id = "quirk.steer-repeated"
    assert run_all({id: [refuses(STEER)]}, target)[id].status is Status.FAILED


def test_a_server_that_falls_silent_fails_with_what_was_awaited(target):
    async def impatient(codex):
        codex.target = replace(target, wait_s=0.1)  # The connection keeps its own deadline.
        await codex.run("first")

    silent = layer(Copies('"turn/started"', 0))
    result = anyio.run(run_check, Check("any", "", impatient), target, None, silent)
    assert (result.status, result.detail) == (Status.FAILED, "waited 0.1 s for turn/started")
