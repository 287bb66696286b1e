"""What `submit` settles by itself: bad input, duplicates and commands."""

import base64
from pathlib import Path

import anyio
import pytest

from harness import CodexRuntime, ConfigError, Harness, HarnessClosed, Route, Tool
from harness.intake.limits import MAX_IMAGE_BYTES
from tests.puppet import puppeted
from tests.watching import picture, virtual_time

LIMIT = CodexRuntime.max_input_chars


@pytest.mark.parametrize(
    ("text", "options", "code", "cause"),
    [
        pytest.param("x" * (LIMIT + 1), {}, "too_large", "1,048,576", id="long"),
        pytest.param("x" * LIMIT, {"sender": "ana"}, "too_large", "1,048,576", id="long label"),
        (" \n", {}, "empty", "no text and no image"),
        pytest.param("a\ud83d", {}, "unencodable", "text", id="surrogate"),
        ("a", {"sender": "\udc00"}, "unencodable", "sender"),
        ("a", {"route": Route(to=42)}, "invalid", "route's to"),
        ("a", {"images": [b"%PDF-1.7"]}, "bad_image", "image 1 is not a PNG"),
        ("a", {"images": [picture(), picture()[:-30]]}, "bad_image", "image 2"),
        ("a", {"images": [Path("missing.png")]}, "bad_image", "missing.png"),
        ("a", {"images": [__file__]}, "bad_image", "never read as a path"),
        ("a", {"images": ["https://example.com/a.png"]}, "bad_image", "data URL"),
        ("a", {"images": [bytes(MAX_IMAGE_BYTES + 1)]}, "too_large", "bytes"),
        ("a", {"images": [picture()] * 17}, "too_large", "16"),
    ],
)
@virtual_time
async def test_bad_content_is_rejected_with_its_cause(text, options, code, cause):
    async with puppeted() as r:
        receipt = await r.say(text, **options)
        assert (receipt.state, receipt.code) == ("rejected", code)
        assert cause in receipt.reason
        assert (await r.agent.receipt("s", receipt.id)).reason == receipt.reason
        assert (await r.agent.status("s")).state == "idle"


@pytest.mark.parametrize(
    "arguments",
    [
        {"session": ""},
        {"session": 42},
        {"message_id": "x" * 513},
        {"text": b"bytes"},
        {"mode": "stear"},
        {"priority": "urgent"},
        {"route": {"channel": "slack"}},
        {"images": picture()},
        {"images": None},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
@virtual_time
async def test_a_wrong_argument_raises_and_names_itself(arguments):
    async with puppeted() as r:
        with pytest.raises(ConfigError, match=next(iter(arguments))):
            await r.say(**{"text": "a"} | arguments)


@pytest.mark.anyio
async def test_messages_keep_their_order_and_their_ids_while_images_load():
    url = "data:image/jpeg;base64," + base64.b64encode(picture()).decode()
    async with puppeted() as r:
        await r.say("start")
        await r.codex.turn()

        async def send(text, images, *, task_status):
            task_status.started()
            await r.say(text, images=images, message_id=text, mode="followup")

        async with anyio.create_task_group() as tasks:
            for text, images in (("A", [url]), ("A", [url]), ("B", [])):
                await tasks.start(send, text, images)
        assert [m.id for m in (await r.agent.status("s")).waiting] == ["A", "B"]
        await r.say("/stop")
        r.codex.crash()


@virtual_time
async def test_a_repeated_id_gives_the_first_receipt_within_its_session_only():
    async with puppeted() as r:
        first = await r.say("A", message_id="1")
        assert await r.say("other text", message_id="1") is first
        await (await r.codex.turn()).answer("Once.")
        await r.settled(first)
        assert (await r.say("/stop", message_id="1")).reply == "Once."
        assert (await r.say("A", "elsewhere", message_id="1")).state == "queued"
        assert await r.agent.sessions() == ["elsewhere", "s"]


@pytest.mark.parametrize(
    ("text", "options"),
    [("/etc/hosts", {}), ("/deploy now", {}), ("/stop", {"commands": False})],
)
@virtual_time
async def test_what_is_no_command_is_text(text, options):
    async with puppeted() as r:
        await r.say(text, **options)
        assert (await r.codex.turn()).request.texts == [text]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("/queue collect cap:many", "'many'"),
        ("/compact it", "takes no options"),
        ("/steer", "needs the text"),
        ("/cancel", "needs the id"),
        ("/cancel 404", "'404'"),
        ("/approve", "no request is open"),
        ("/deny 404", "'404'"),
    ],
)
@virtual_time
async def test_a_bad_command_is_named_and_changes_nothing(text, named):
    async with puppeted() as r:
        await r.say("start")
        await r.codex.turn()
        await anyio.sleep(1)
        before, receipt = await r.agent.status("s"), await r.say(text)
        assert (receipt.state, await r.agent.status("s")) == ("handled", before)
    assert receipt.reply.startswith("Nothing changed") and named in receipt.reply


@virtual_time
async def test_review_and_compact_commands_wait_their_turn_and_steer_on_idle_is_a_message():
    async with puppeted() as r:
        a = await r.say("/steer A")
        turn = await r.codex.turn()
        await r.say("/review the tests")
        await r.say("/compact")
        await anyio.sleep(5)
        assert not r.codex.all("review/start") + r.codex.all("thread/compact/start")
        await turn.answer()
        review = await r.codex.expect("review/start")
        assert len((await r.agent.status("s")).waiting) == 1
    assert (turn.request.texts, a.via) == (["A"], "start")
    assert review.params["target"]["instructions"] == "the tests"


@virtual_time
async def test_only_a_waiting_message_can_be_cancelled():
    async with puppeted() as r:
        a, b, c = [await r.say(text, mode="followup") for text in "ABC"]
        assert not await r.agent.cancel("s", a.id)
        assert await r.agent.cancel("s", b.id)
        assert (await r.say(f"/cancel {c.id}")).reply == f"Cancelled {c.id}."
        assert [b.state, c.state] == ["cancelled"] * 2


@virtual_time
async def test_authorize_decides_on_commands_and_one_that_hangs_or_raises_refuses():
    async def authorize(message, command):
        if message.sender == "slow":
            await anyio.sleep_forever()
        return {"admin": True, "guest": command == "status"}[message.sender]

    async with puppeted(authorize=authorize) as r:
        await r.say("start")
        for sender in ("guest", "slow", "unknown"):
            assert "not allowed" in (await r.say("/stop", sender=sender)).reply
        assert "Running" in (await r.say("/status", sender="guest")).reply
        assert "Stopping" in (await r.say("/stop", sender="admin")).reply


@virtual_time
async def test_without_a_state_directory_closing_gives_every_message_its_outcome():
    async with puppeted() as r:
        running, waiting = await r.say("A"), await r.say("B", mode="followup")
        await r.codex.turn()
    late = await r.say("C")
    assert [(m.state, m.code) for m in (running, waiting, late)] == [
        ("interrupted", "shutdown"),
        ("rejected", "shutdown"),
        ("rejected", "shutdown"),
    ]


@virtual_time
async def test_a_harness_that_is_not_open_says_so():
    with pytest.raises(HarnessClosed, match="async with"):
        await Harness(CodexRuntime()).submit("s", "A")


@pytest.mark.parametrize(
    "options",
    [
        {"runtime": "codex"},
        {"tools": [Tool("twin", "", {}, None)] * 2},
        {"tools": [print]},
        {"max_concurrent": 0},
        {"max_concurrent": "8"},
        {"run_timeout_s": None},
        {"queue": {"mode": "collect"}},
        {"channels": {"slack": "collect"}},
        {"lanes": {"cron": "2"}},
        {"state_dir": ""},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_wrong_setting_is_refused_at_once_and_named(options):
    with pytest.raises(ConfigError, match=next(iter(options)).removesuffix("s")):
        Harness(**{"runtime": CodexRuntime()} | options)


@pytest.mark.parametrize(
    "options",
    [
        {"sandbox": "workspaceWrite"},
        {"approval_policy": "always"},
        {"on_notification": anyio.sleep},
    ],
)
def test_a_wrong_setting_of_codex_is_refused_at_once_and_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        CodexRuntime(**options)


@virtual_time
async def test_the_other_methods_name_a_wrong_argument_too():
    async with puppeted() as r:
        for named, call in {
            "message_id": lambda: r.agent.cancel("s", 5),
            "ended_at": lambda: r.agent.report("s", "x", ended_at="noon"),
            "run_id": lambda: r.agent.report("s", "x", run_id=5),
            "after": lambda: r.agent.events(after="3").__aenter__(),
        }.items():
            with pytest.raises(ConfigError, match=named):
                await call()
