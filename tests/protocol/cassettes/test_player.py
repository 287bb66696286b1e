"""The rules of replay, on hand-made cassettes and virtual time."""

import anyio
import pytest

from protocol import ConnectionClosed
from protocol.cassettes import Player, ReplayMismatch
from tests.protocol.cassettes.small_cassettes import ask, news, ok, say, wire, write
from tests.watching import virtual_time

START = say(1, "turn/start", "Fix it.", clientUserMessageId="m1")
STEER = say(2, "turn/steer", "Use tabs.", clientUserMessageId="m2")
OPENING = [ok(1, turn={"id": "u"}), news("turn/started")]
ENDING = [ok(2), news("item/completed", item={"clientId": "m2"}), news("turn/completed")]
CLEAN = "thread/backgroundTerminals/clean"


@pytest.fixture
def steered(tmp_path):
    """A turn of a minute and a half, with its steer after ten seconds."""
    return write(
        tmp_path / "steered.jsonl",
        (0, "client", START),
        *((2_000, "server", frame) for frame in OPENING),
        (10_000, "client", STEER),
        *((90_000, "server", frame) for frame in ENDING),
    )


@virtual_time
async def test_a_turn_stays_open_until_its_steer_and_no_pause_is_waited_out(steered):
    player = Player(steered)
    async with player.playing(), wire(player) as codex:
        assert await codex.hear(3600) == []
        await codex.send(START)
        assert await codex.hear(0.01) == OPENING
        assert await codex.hear(14) == []
        await codex.send(STEER)
        assert await codex.hear(0.01) == ENDING


@pytest.mark.parametrize("speed", [1, 4])
@virtual_time
async def test_a_speed_keeps_the_pauses(steered, speed):
    player = Player(steered, speed=speed)
    async with player.playing(), wire(player) as codex:
        for frame, pause_s, answer in (START, 2, OPENING), (STEER, 80, ENDING):
            await codex.send(frame)
            assert await codex.hear(pause_s / speed - 0.05) == []
            assert await codex.hear(0.1) == answer


@virtual_time
async def test_request_and_message_ids_are_the_clients_own(steered):
    player = Player(steered)
    async with player.playing(), wire(player) as codex:
        await codex.send(say("a", "turn/start", "Fix it.", clientUserMessageId="m2"))
        await codex.send(say(1, "turn/steer", "Use tabs.", clientUserMessageId="mine"))
        heard = await codex.hear()
    assert [frame["id"] for frame in heard if "id" in frame] == ["a", 1]
    assert heard[3]["params"]["item"] == {"clientId": "mine"}


@pytest.mark.parametrize(
    ("frame", "field", "values"),
    [
        (
            say(2, "turn/steer", "Use spaces.", clientUserMessageId="m2"),
            "params.input[0].text",
            ('"Use tabs."', '"Use spaces."'),
        ),
        (
            ask(2, "turn/interrupt"),
            "method",
            ('turn/steer ["Use tabs."]', 'turn/interrupt {"threadId": "t"}'),
        ),
        (say(2, "turn/steer", "Use tabs."), "params.clientUserMessageId", ('"m2"', "nothing")),
        (
            say(2, "turn/steer", "Use tabs.", clientUserMessageId="m1"),
            "params.clientUserMessageId",
            ('"<a new id>"', '"m1"'),
        ),
        (
            say(2, "turn/steer", "Use tabs.", "other", clientUserMessageId="m2"),
            "params.threadId",
            ('"t"', '"other"'),
        ),
        (
            say(2, "turn/steer", "\x1b[2J\x9b", clientUserMessageId="m2"),
            "params.input[0].text",
            ('"Use tabs."', r'"\u001b[2J\x9b"'),
        ),
    ],
)
@virtual_time
async def test_a_mismatch_leads_with_the_field_and_both_values(steered, frame, field, values):
    async with wire(Player(steered, match="exact")) as codex:
        await codex.send(START)
        with pytest.raises(ReplayMismatch) as caught:
            await codex.send(frame)
    what, recorded, actual, *_, where, remedy = str(caught.value).splitlines()
    assert what.startswith(f"{field} differs")
    assert (recorded, actual) == (f"  recorded: {values[0]}", f"  actual:   {values[1]}")
    assert where == f"  cassette: {steered}, line 5"
    assert remedy == f"To record again: run it with record='{steered}' in place of replay="


@virtual_time
async def test_a_difference_deep_in_a_long_text_is_shown(tmp_path):
    text = "word " * 1000
    path = write(tmp_path / "c", (0, "client", say(1, "turn/start", f"{text}left")))
    async with wire(Player(path)) as codex:
        with pytest.raises(ReplayMismatch, match=r'word left"\n.*"\.\.\..* word right"'):
            await codex.send(say(1, "turn/start", f"{text}right"))


@virtual_time
async def test_a_frame_past_the_end_is_a_mismatch(steered):
    async with wire(Player(steered)) as codex:
        await codex.send(START, STEER)
        with pytest.raises(ReplayMismatch, match=r"not recorded\n.*nothing more\n.*One more"):
            await codex.send(say(3, "turn/start", "One more."))


@virtual_time
async def test_frames_left_unplayed_fail(steered):
    player = Player(steered)
    with pytest.raises(ReplayMismatch, match=r"not sent\n.*Use tabs.*\n.*the client left"):
        async with player.playing(), wire(player) as codex:
            await codex.send(START)


@virtual_time
async def test_a_lost_last_message_is_named_and_not_the_requests_before_it(tmp_path):
    frames = START, ask(2, "thread/unsubscribe"), say(3, "turn/start", "One more.")
    player = Player(write(tmp_path / "c.jsonl", *((0, "client", frame) for frame in frames)))
    with pytest.raises(ReplayMismatch, match=r"^turn/start was not sent\n.*One more"):
        async with player.playing(), wire(player) as codex:
            await codex.send(START)


@virtual_time
async def test_a_changed_request_that_equals_a_later_one_is_shown_as_a_change(tmp_path):
    narrow = ask(1, "thread/resume", sandbox="read-only")
    wide = ask(2, "thread/resume", sandbox="workspace-write")
    exchange = ("client", narrow), ("server", ok(1)), ("client", wide), ("server", ok(2))
    player = Player(write(tmp_path / "c.jsonl", *((0, *entry) for entry in exchange)))
    with pytest.raises(ReplayMismatch) as miss:
        async with player.playing(), wire(player) as codex:
            await codex.send(wide)
            await codex.hear(60)
    assert str(miss.value).splitlines()[:3] == [
        "params.sandbox differs in thread/resume",
        '  recorded: "read-only"',
        '  actual:   "workspace-write"',
    ]


@pytest.mark.parametrize("before_the_steer", [OPENING, OPENING[:1], []])
@virtual_time
async def test_a_client_that_waits_for_what_it_holds_up_fails_in_time(tmp_path, before_the_steer):
    opening = ((0, "server", frame) for frame in before_the_steer)
    path = write(tmp_path / "c", (0, "client", START), *opening, (1000, "client", STEER))
    async with wire(Player(path, patience_s=3)) as codex:
        await codex.send(START)
        await codex.hear(3.9)
        with pytest.raises(ReplayMismatch, match=r"not sent\n.*Use tabs.*\n.*for 4\.0 s"):
            await codex.hear(0.2)


@virtual_time
async def test_a_mismatch_cancels_the_block_and_replaces_the_error_that_it_caused(steered):
    async def stray(codex):
        with pytest.raises(ReplayMismatch):
            await codex.send(STEER)

    player = Player(steered)
    with anyio.fail_after(1), pytest.raises(ReplayMismatch, match="line 2"):
        async with player.playing(), wire(player) as codex:
            await stray(codex)
            await anyio.sleep_forever()
    player = Player(steered)
    with pytest.raises(ReplayMismatch, match="line 2"):
        async with player.playing(), wire(player) as codex:
            await stray(codex)
            raise AssertionError("no answer came")


@virtual_time
async def test_an_error_of_the_tests_own_is_not_hidden_by_unplayed_frames(steered):
    with pytest.raises(KeyError):
        async with Player(steered).playing():
            raise KeyError


@pytest.fixture
def two_threads(tmp_path):
    return write(
        tmp_path / "two.jsonl",
        (0, "client", ask(1, "thread/compact/start", "a")),
        (0, "server", ok(1)),
        (0, "client", ask(2, "thread/read", "b")),
        (0, "server", news("turn/completed", "a")),
        (0, "server", ok(2)),
    )


@virtual_time
async def test_the_order_between_threads_is_kept(two_threads):
    async with wire(Player(two_threads)) as codex:
        assert await codex.hear(60) == []
        await codex.send(ask(1, "thread/compact/start", "a"))
        assert await codex.hear() == [ok(1)]
        await codex.send(ask(2, "thread/read", "b"))
        assert await codex.hear() == [news("turn/completed", "a"), ok(2)]


@virtual_time
async def test_a_client_that_takes_its_threads_one_by_one_is_not_held_up(two_threads):
    player = Player(two_threads)
    async with player.playing(), wire(player) as codex:
        await codex.send(ask(1, "thread/compact/start", "a"))
        assert await codex.hear(2) == [ok(1), news("turn/completed", "a")]
        await codex.send(ask(2, "thread/read", "b"))
        assert await codex.hear() == [ok(2)]


@pytest.mark.parametrize("crossed", [False, True])
@virtual_time
async def test_sessions_that_began_alike_trade_threads_once_they_differ(tmp_path, crossed):
    def track(thread, number):
        call = ask(number, "item/tool/call", thread, callId=f"call of {thread}")
        middle = [("server", call), ("client", say(number + 1, "turn/steer", thread, thread))]
        return [
            ("client", {"id": number, "method": "thread/start"}),
            ("server", ok(number, thread={"id": thread})),
            *(middle[::-1] if crossed and thread == "b" else middle),
            ("client", ok(number)),
            ("server", news("item/completed", thread, id=f"call of {thread}", text=thread)),
        ]

    entries = ((0, *entry) for entry in track("a", 10) + track("b", 20))
    player = Player(write(tmp_path / "c", *entries))
    async with player.playing(), wire(player) as codex:
        await codex.send({"id": 1, "method": "thread/start"})
        started, call = await codex.hear()
        assert started == ok(1, thread={"id": "a"})
        await codex.send(say(2, "turn/steer", "b", "a"), ok(call["id"]))
        assert await codex.hear() == [news("item/completed", "a", id="call of a", text="b")]
        await codex.send({"id": 3, "method": "thread/start"})
        started, call = await codex.hear()
        assert started == ok(3, thread={"id": "b"})
        await codex.send(say(4, "turn/steer", "a", "b"), ok(call["id"]))
        assert await codex.hear() == [news("item/completed", "b", id="call of b", text="a")]


@pytest.mark.parametrize("count", [1, 2, 5])
@virtual_time
async def test_commands_may_be_cleaned_more_or_less_often_than_recorded(tmp_path, count):
    pairs = [((0, "client", ask(n, CLEAN)), (0, "server", ok(n))) for n in (1, 2)]
    ended = news("item/completed")
    player = Player(write(tmp_path / "c", *pairs[0], *pairs[1], (0, "server", ended)))
    async with player.playing(), wire(player) as codex:
        for number in range(count):
            await codex.send(ask(number, CLEAN))
            assert await codex.hear() == [ok(number), *([] if number else [ended])]


@virtual_time
async def test_a_crash_is_replayed_and_then_the_next_connection(tmp_path):
    path = write(
        tmp_path / "c",
        (0, "client", START),
        (0, "closed", "Codex exited with status -9"),
        (0, "client", ask(1, "thread/resume"), 2),
        (0, "server", ok(1), 2),
    )
    player = Player(path)
    async with wire(player) as codex:
        await codex.send(START)
        with pytest.raises(ConnectionClosed, match="status -9"):
            await codex.hear()
    async with wire(player) as codex:
        await codex.send(ask(7, "thread/resume"))
        assert await codex.hear() == [ok(7)]
    player.finish()
    with pytest.raises(ReplayMismatch, match="number of connections"):
        async with wire(player):
            pass


@virtual_time
async def test_a_method_that_was_left_out_is_refused_without_a_mismatch(tmp_path):
    player = Player(write(tmp_path / "c", ignore=["model/list"]))
    async with player.playing(), wire(player) as codex:
        await codex.send(ask(1, "model/list"))
        [reply] = await codex.hear()
    assert reply["error"]["message"] == "model/list was left out of the cassette"


@pytest.mark.parametrize("options", [{"speed": 0}, {"speed": float("nan")}, {"patience_s": -1}])
def test_a_bad_option_is_named(steered, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be above 0"):
        Player(steered, **options)
