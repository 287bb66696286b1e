"""What each level of strictness lets pass, and what none does."""

import itertools

import pytest

from protocol.cassettes import Player, ReplayMismatch
from protocol.cassettes.matching import LEVELS
from tests.protocol.cassettes.small_cassettes import ask, news, ok, say, wire, write
from tests.watching import virtual_time

TOOLS = [{"name": "a", "description": "Adds."}, {"name": "b", "description": "Builds."}]
SETTINGS = {"sandbox": "read-only", "cwd": "/<work>", "model": "m", "dynamicTools": TOOLS}
TEXTS = "Fix the parser.", "Use tabs in it.", "Be brief."


def cassette(folder, *frames):
    return write(folder / "c.jsonl", *((0, "client", frame) for frame in frames))


async def play(path, match, *frames):
    player = Player(path, match=match)
    async with player.playing(), wire(player) as codex:
        await codex.send(*frames)


def start(**changes):
    return {"id": 1, "method": "thread/start", "params": SETTINGS | changes}


def hello(name):
    return {"id": 1, "method": "initialize", "params": {"clientInfo": {"name": name}}}


def capable(**more):
    return ask(1, "initialize", capabilities={"experimentalApi": True, **more})


def result(text, success=True):
    return ok(7, success=success, contentItems=[{"type": "inputText", "text": text}])


def labelled(sender, text):
    return f'[midturn message {{"sender":"{sender}"}}]\n{text}'


def turn(text):
    return say(1, "turn/start", text)


def with_image(url):
    return ask(1, "turn/start", input=[{"type": "image", "url": url}])


# The recorded frame, the one that is sent, and the first level that lets it pass.
CHANGES = {
    "request id": (start(), start() | {"id": "x"}, "exact"),
    "opt-outs": (capable(), capable(optOutNotificationMethods=["thread/started"]), "exact"),
    "order of tools": (start(), start(dynamicTools=TOOLS[::-1]), "prompt"),
    "client's name": (hello("old"), hello("new"), "prompt"),
    "no folder": (start(), start(cwd=None), "prompt"),
    "unset setting": (start(), start(effort=None), "prompt"),
    "client's details": (start(), start(serviceName="x") | {"jsonrpc": "2.0"}, "prompt"),
    "test's name": (turn("/<tmp>/test_a0/x"), turn("/<tmp>/test_b1/x"), "prompt"),
    "model": (start(), start(model="other"), "messages"),
    "one more tool": (start(), start(dynamicTools=[*TOOLS, {"name": "c"}]), "messages"),
    "instructions": (start(), start(developerInstructions="Be kind."), "messages"),
    "wording": (turn("Fix it."), turn("Please mend it!"), "shape"),
    "all the words": (turn("Fix it."), turn("Repariere das."), "shape"),
    "sender": (turn(labelled("ana", "Hi")), turn(labelled("anna", "Hi")), "shape"),
    "tool's text": (result("3"), result("three"), "shape"),
    "sandbox": (start(), start(sandbox="danger-full-access"), None),
    "approval policy": (start(), start(approvalPolicy="never"), None),
    "decision": (ok(7, decision="decline"), ok(7, decision="accept"), None),
    "tool's failure": (result("3"), result("3", success=False), None),
    "image": (with_image("data:a"), with_image("data:b"), None),
    "unknown field": (start(), start(novel=1), None),
}


@pytest.mark.parametrize("name", CHANGES)
@virtual_time
async def test_a_change_passes_from_its_level_on_and_a_miss_names_that_level(tmp_path, name):
    recorded, sent, level = CHANGES[name]
    path = cassette(tmp_path, recorded)
    strict = list(itertools.takewhile(lambda match: match != level, LEVELS))
    for match in strict:
        with pytest.raises(ReplayMismatch) as miss:
            await play(path, match, sent)
        assert (f'match="{level}" lets this pass' in str(miss.value)) == bool(level)
        assert ("lets this pass" in str(miss.value)) == bool(level)
    for match in LEVELS[len(strict) :]:
        await play(path, match, sent)


def one_by_one(texts):
    return [say(n, "turn/steer", text) for n, text in enumerate(texts)]


def in_a_batch(texts):
    return [ask(1, "turn/steer", input=[{"type": "text", "text": text} for text in texts])]


def as_results(texts):
    sections = [f'[midturn result {{"run_id":"r"}}]\n{text}' for text in texts]
    return [say(1, "turn/steer", "\n\n".join(["[midturn subagent results]", *sections]))]


def as_goals(texts):
    return [ask(n, "thread/goal/set", objective=text) for n, text in enumerate(texts)]


def to_acp(texts):
    blocks = [{"type": "text", "text": text} for text in ("[midturn delivery 0a]", *texts)]
    return [ask(1, "_session/steering", prompt=blocks)]


def to_pi(texts):
    return [ask(1, "steer", message="[midturn delivery 0a]\n" + "\n\n".join(texts))]


def from_senders(texts):
    """All say the same, so only their labels tell the messages apart."""
    return one_by_one([labelled(text.replace(" ", "_"), "Yes.") for text in texts])


WAYS = [one_by_one, in_a_batch, as_results, as_goals, to_acp, to_pi, from_senders]
WRONG_ORDERS = [
    order
    for count in range(5)
    for order in itertools.product(range(len(TEXTS)), repeat=count)
    if order != (0, 1, 2)
]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("match", LEVELS)
@virtual_time
async def test_a_lost_doubled_or_reordered_message_always_fails(tmp_path, match, way):
    path = cassette(tmp_path, *way(TEXTS))
    await play(path, match, *way(TEXTS))
    for order in WRONG_ORDERS:
        with pytest.raises(ReplayMismatch) as miss:
            await play(path, match, *way([TEXTS[index] for index in order]))
        assert "lets this pass" not in str(miss.value), order


@pytest.mark.parametrize("way", [in_a_batch, to_acp, to_pi])
@virtual_time
async def test_a_batch_that_lacks_a_message_is_shown_whole_and_without_labels(tmp_path, way):
    texts = [labelled("ana", text) for text in TEXTS]
    with pytest.raises(ReplayMismatch, match=r"^the number of messages differs in") as miss:
        await play(cassette(tmp_path, *way(texts)), "prompt", *way(texts[1:]))
    assert str(miss.value).splitlines()[1:3] == [
        '  recorded: 3: ["Fix the parser.", "Use tabs in it.", "Be brief."]',
        '  actual:   2: ["Use tabs in it.", "Be brief."]',
    ]


@pytest.mark.parametrize("way", WAYS[:-1])
@virtual_time
async def test_new_wording_does_not_hide_one(tmp_path, way):
    reworded = "Please fix our parser!", "Tabs, please: use tabs.", "Please be very brief."
    path = cassette(tmp_path, *way(TEXTS))
    await play(path, "shape", *way(reworded))
    for order in WRONG_ORDERS:
        with pytest.raises(ReplayMismatch):
            await play(path, "shape", *way([reworded[index] for index in order]))


@pytest.mark.parametrize("way", [one_by_one, in_a_batch])
@virtual_time
async def test_a_text_like_no_other_cannot_stand_for_two_messages(tmp_path, way):
    path = cassette(tmp_path, *way(TEXTS))
    await play(path, "shape", *way(["Eins", "Zwei", "Drei"]))
    with pytest.raises(ReplayMismatch, match="that message has been sent already"):
        await play(path, "shape", *way(["Eins", "Eins", "Drei"]))


@pytest.mark.parametrize("match", LEVELS)
@virtual_time
async def test_a_message_in_another_sessions_thread_fails(tmp_path, match):
    path = cassette(tmp_path, say(1, "turn/start", "Fix it.", "a"), say(2, "turn/start", "Go", "b"))
    with pytest.raises(ReplayMismatch, match="more like the message on line 3"):
        await play(path, match, say(1, "turn/start", "Go", "a"))


@pytest.fixture
def questioned(tmp_path):
    exchange = [("client", turn("Go.")), ("server", ok(1)), ("client", ask(2, "thread/read"))]
    exchange += [("server", ok(2, n=1)), ("server", news("turn/completed"))]
    return write(tmp_path / "c.jsonl", *((0, *entry) for entry in exchange))


@virtual_time
async def test_a_recorded_question_holds_its_thread_for_a_second_and_may_come_late(questioned):
    player = Player(questioned)
    async with player.playing(), wire(player) as codex:
        await codex.send(turn("Go."))
        assert await codex.hear(0.9) == [ok(1)]
        assert await codex.hear(0.2) == [news("turn/completed")]
        await codex.send(ask(5, "thread/read"), ask(6, "model/list"))
        replies = {reply["id"]: reply for reply in await codex.hear()}
    assert replies[5] == ok(5, n=1)
    assert "not in the cassette. To record again: " in replies[6]["error"]["message"]


@virtual_time
async def test_a_recorded_question_may_come_early(questioned):
    player = Player(questioned)
    async with player.playing(), wire(player) as codex:
        await codex.send(ask(5, "thread/read"))
        assert await codex.hear(2) == [ok(5, n=1)]
        await codex.send(turn("Go."))


@virtual_time
async def test_only_an_exact_replay_minds_questions(questioned):
    await play(questioned, "prompt", turn("Go."))
    with pytest.raises(ReplayMismatch, match="thread/read was not sent"):
        await play(questioned, "exact", turn("Go."))
    with pytest.raises(ReplayMismatch, match="model/list"):
        await play(questioned, "exact", ask(6, "model/list"))


def test_an_unknown_level_is_refused(questioned):
    with pytest.raises(ValueError, match="one of exact, prompt, messages, shape, not 'loose'"):
        Player(questioned, match="loose")
