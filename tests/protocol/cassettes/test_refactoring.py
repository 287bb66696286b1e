"""A gateway's test is recorded once on the real Codex. Then the gateway or the test is changed."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import anyio
import pytest

from harness import CodexRuntime, File, QueueSettings, Route, Tool
from harness.testing import Call, ScriptedModel
from protocol.cassettes import Player, ReplayMismatch
from protocol.cassettes.matching import LEVELS
from tests.watching import WAIT_S, watching

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

NOTES = "Staging only!", "And skip the docs."


@pytest.fixture
def anyio_backend():
    return "asyncio"


@dataclass(frozen=True)
class Gateway:
    """Two rooms. In one, two notes steer a deployment; in the other, a file is looked at."""

    rooms: tuple = ("ops", "dev")
    at_once: bool = False
    session: str = "{room}"
    message_id: str | None = None
    cwd: str | None = None
    state_dir: Path | None = None
    pause_s: float = 0
    debounce_ms: int = 0
    checks_login: int = 1
    tools: tuple = ("deploy", "rollback")
    about: str = "Does it."
    model: str | None = None
    sender: str = "ben"
    text: str = "{text}"
    result: str = "Done."
    notes: tuple = NOTES

    async def run(self, **options):
        steered = anyio.Event()

        async def work(_):
            await steered.wait()
            return self.result

        async def say(room, sender, text, **more):
            await anyio.sleep(self.pause_s)
            more |= {"sender": sender, "route": Route(to=room)}
            if self.message_id:
                more["message_id"] = f"{self.message_id}-{len(text)}"
            text = self.text.format(text=text)
            return await chat.say(text, self.session.format(room=room), **more)

        async def ops():
            first = await say("ops", "ana", "Deploy the site.")
            await chat.event("tool.started")
            for text in self.notes:
                await chat.reach(await say("ops", self.sender, text), "sent")
            steered.set()
            replies["ops"] = (await first.wait()).reply

        async def dev():
            asked = await say("dev", "cy", "Why is CI red?", files=[File("ci.log", b"E501")])
            replies["dev"] = (await asked.wait()).reply

        replies, talks = {}, {"ops": ops, "dev": dev}
        runtime = CodexRuntime(model=self.model, **{"cwd": self.cwd} | options)
        async with watching(
            runtime,
            tools=[Tool(name, self.about, {"type": "object"}, work) for name in self.tools],
            queue=QueueSettings(debounce_ms=self.debounce_ms),
            state_dir=self.state_dir,
        ) as chat:
            for _ in range(self.checks_login):
                await runtime.request("account/read", {})
            async with anyio.create_task_group() as tasks:
                for room in self.rooms:
                    if self.at_once:
                        tasks.start_soon(talks[room])
                    else:
                        await talks[room]()
        assert replies == {"ops": "Deployed to staging.", "dev": "A line is too long."}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    async def record():
        script = Call("deploy"), "Deployed to staging.", "A line is too long."
        async with ScriptedModel(*script) as model:
            await Gateway().run(home=model.home, cwd=model.cwd, record=path)

    path = tmp_path_factory.mktemp("gateway") / "gateway.jsonl"
    anyio.run(record)
    return path


INNOCENT = {
    "nothing": {},
    "sessions renamed": {"session": "slack:{room}"},
    "own message ids": {"message_id": "chat"},
    "another folder": {"cwd": "/srv/elsewhere"},
    "a slower chat": {"pause_s": 0.2},
    "a longer quiet window": {"debounce_ms": 100},
    "rooms in another order": {"rooms": ("dev", "ops")},
    "rooms at once": {"at_once": True},
    "tools in another order": {"tools": ("rollback", "deploy")},
    "no check of the login": {"checks_login": 0},
    "a second check of the login": {"checks_login": 2},
}
ON_REQUEST = {
    "a new tool": ({"tools": ("deploy", "rollback", "logs")}, "messages"),
    "a tool described anew": ({"about": "Carries it out."}, "messages"),
    "another model": ({"model": "big"}, "messages"),
    "a sender renamed": ({"sender": "benjamin"}, "shape"),
    "a prefix": ({"text": "A user writes: {text}", "rooms": ("dev", "ops")}, "shape"),
    "a tool's result reworded": ({"result": "It is live."}, "shape"),
}
FAULTS = {"lost": NOTES[1:], "doubled": (NOTES[0], *NOTES), "reordered": NOTES[::-1]}


@pytest.mark.parametrize("change", INNOCENT)
async def test_what_the_model_never_sees_breaks_no_replay(recorded, change):
    await Gateway(**INNOCENT[change]).run(replay=Player(recorded, patience_s=WAIT_S))


async def test_nor_does_a_state_directory(recorded, tmp_path):
    await Gateway(state_dir=tmp_path / "the state").run(replay=Player(recorded, patience_s=WAIT_S))


@pytest.mark.parametrize("change", ON_REQUEST)
async def test_what_it_sees_passes_at_the_level_that_the_miss_names(recorded, change):
    changes, match = ON_REQUEST[change]
    with pytest.raises(ReplayMismatch, match=f'match="{match}" lets this pass'):
        await Gateway(**changes).run(replay=Player(recorded, patience_s=WAIT_S))
    await Gateway(**changes).run(replay=Player(recorded, patience_s=WAIT_S, match=match))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("match", LEVELS)
async def test_a_gateway_that_mishandles_a_message_fails(recorded, match, fault):
    gateway = Gateway(notes=FAULTS[fault])
    if match == "shape":
        gateway = replace(gateway, text="A user writes: {text}")
    with pytest.raises(ReplayMismatch, match=r"^params.input\[0\].text differs in turn/steer"):
        await gateway.run(replay=Player(recorded, patience_s=WAIT_S, match=match))


def test_the_recording_names_no_folder(recorded):
    text = recorded.read_text()
    assert "/<files>/ci.log" in text
    assert f"{tempfile.gettempdir()}/" not in text
    assert "midturn-files" not in text
