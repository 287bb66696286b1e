"""Writes the stores in `state/`. It must run on 0.2.0: see ../README.md.

Each has an archive with the state directory, the user's repository and Codex's rollouts, and a JSON
file with what the release read from it last. All three hold the same sessions.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
from contextlib import asynccontextmanager
from pathlib import Path
from unittest import mock

import anyio
import msgspec

from harness import CodexRuntime, File, Harness, Profile, QueueSettings, Role, Route, Tool
from harness.cluster.routing import Router
from harness.connectors.memory import KnownMessage, Memory
from harness.gateway import tokens
from harness.gateway.named_tokens import NamedTokens
from harness.gateway.rights import Rights
from harness.gateway.shared_tokens import SharedTokens
from harness.testing import Call, Fail, Gate, ScriptedModel, shell
from tests.postgres import program, run, throwaway_server
from tests.watching import loop_on, picture

STATE = Path(__file__).parent / "state"
PLACE = Path("/tmp/midturn-0.2.0")
REPOSITORY = PLACE / "repository"
CHAT = Route(channel="chat", to="room")
RIGHTS = [
    Rights(name="team", roles=("guest",), prefix="team:"),
    Rights(name="reader", read_only=True),
]
SETTLED = {"talked": ["posted", "given-up", "waits", "failed"], "code": ["first", "second"]}


def make_repository():
    REPOSITORY.mkdir(parents=True)
    (REPOSITORY / "README").write_text("A project.\n")
    (REPOSITORY / ".gitignore").write_text("*.log\n")
    author = "-c user.name=Test -c user.email=test@example.com -c core.logAllRefUpdates=false"
    for command in ("init -q --template= -b main", "add .", "commit -q -m Begin"):
        subprocess.run(["git", *author.split(), *command.split()], cwd=REPOSITORY, check=True)


@asynccontextmanager
async def host(model, home, **options):
    """Sessions run on the loop, except those of the profile `code`."""

    async def look_up(_):
        return "It is 21 degrees."

    (PLACE / home).mkdir()
    for name in ("config.toml", ".env"):
        shutil.copy(model.home / name, PLACE / home)
    (PLACE / "instructions").write_text("You write code.")
    codex = CodexRuntime(
        home=PLACE / home,
        cwd=REPOSITORY,
        sandbox="danger-full-access",
        approval_policy="never",
        config={"model_instructions_file": str(PLACE / "instructions")},
    )
    async with Harness(
        loop_on(model),
        state_dir=PLACE / "state",
        queue=QueueSettings(debounce_ms=60_000),  # So that no steer is sent meanwhile.
        tools=[Tool("look_up", "Looks up the weather.", {"type": "object"}, look_up)],
        profiles={"code": Profile(runtime=codex, cwd=REPOSITORY, worktree=True)},
        roles={"owner": Role(steers=["guest"]), "guest": Role()},
        default_role="owner",
        drain_s=0,
        **options,
    ) as agent:
        yield agent


async def ask(agent, model, session, message_id, text, *responses, **options):
    model.add(*responses)
    receipt = await agent.submit(session, text, message_id=message_id, **options)
    await receipt.wait()


async def occupy(agent, model, session, *first_responses):
    """Start a run whose last model call never answers."""
    gate = Gate()
    model.add(*first_responses, gate)
    await agent.submit(session, "Start working", message_id="start")
    await gate.reached()


async def converse(agent, model):
    """Leaves a post in each state, and an outbox with a prefix."""
    options = {"sender": "ana", "route": CHAT}
    async with agent.outbox("chat", channel="chat") as posts, agent.outbox("t", prefix="team:"):
        script = Call("look_up"), "Warm enough."
        await ask(agent, model, "talked", "posted", "Is it warm?", *script, **options)
        await (await anext(posts)).ack()
        await ask(agent, model, "talked", "given-up", "Is it dry?", "Dry enough.", **options)
        await (await anext(posts)).give_up("the bot was kicked")
        await ask(agent, model, "talked", "waits", "Is it calm?", "Calm enough.", **options)
        await (await anext(posts)).advance(1)
    await ask(agent, model, "talked", "failed", "Is it bright?", Fail(400), **options)
    await ask(agent, model, "team:a", "hello", "Hello", "Hello, team.", role="guest")


async def write_code(agent, model):
    """Two runs of Codex in a worktree, of which the second can be undone."""
    await agent.configure("code", profile="code", effort="low")
    script = shell("echo one > one.txt; echo built > build.log"), "Wrote one."
    await ask(agent, model, "code", "first", "Write one", *script)
    await ask(
        agent, model, "code", "second", "Write two", shell("echo two > two.txt"), "Wrote two."
    )


async def leave_work(agent, model):
    """Runs in flight on both runtimes, and messages that wait behind them."""
    await occupy(agent, model, "busy", Call("look_up"))
    waiting = {
        "steer": {"mode": "steer"},
        "file": {"files": [File("notes.txt", b"Buy milk.\n")], "sender": "ben", "route": CHAT},
        "image": {"images": [picture()], "role": "guest"},
        "schema": {"output_schema": {"type": "object", "required": ["ok"]}},
        "edited": {},
    }
    for name, options in waiting.items():
        await agent.submit("busy", name, message_id=name, **{"mode": "followup"} | options)
    await agent.edit("busy", "edited", "edited later")

    await agent.configure("busy-code", profile="code")
    await occupy(agent, model, "busy-code", shell("echo half > half.txt"))
    await agent.submit("busy-code", "Then this", message_id="next", mode="followup")


async def fill(agent, model, name):
    await converse(agent, model)
    await write_code(agent, model)
    await agent.notes("book").put("Größe", b"\x00\xff")
    memory = Memory(agent, "telegram")
    await memory.cursors.put("17", "updates")
    await memory.messages.put(KnownMessage("talked", "ana"), "room", "1")
    await leave_work(agent, model)
    await write_what_it_reads(agent, name)


async def write_what_it_reads(agent, name):
    await agent.submit("marker", "/queue", message_id="end")
    found = {"store_id": agent.store_id, "events": [], "sessions": {}}
    async with agent.events(after=0) as events:
        async for event in events:
            if event.seq:
                found["events"].append(event)
            if event.type == "receipt" and event.id == "end":
                break
    for session, ids in SETTLED.items():
        found["sessions"][session] = {
            "history": await agent.history(session),
            "usage": await agent.usage(session),
            "posts": {id: await agent.posts(session, id) for id in ids},
        }
    found["diff"] = await agent.diff("code")
    (STATE / f"{name}.json").write_bytes(msgspec.json.encode(found) + b"\n")


def known_secrets():
    return mock.patch("secrets.token_urlsafe", return_value="example")


async def on_sqlite(name):
    async with ScriptedModel() as model, host(model, "codex") as agent:
        with known_secrets():
            tokens.generate(PLACE / "state")
            for rights in RIGHTS:
                NamedTokens(PLACE / "state" / "tokens").create(rights)
        await fill(agent, model, name)
        if name == "killed":
            os.kill(os.getpid(), signal.SIGKILL)


async def on_postgres(url):
    """Both hosts are killed while the second waits for the first to answer three calls."""
    with (
        mock.patch("socket.gethostname", return_value="host"),
        mock.patch.object(Router, "serve", lambda *_: anyio.sleep_forever()),
    ):
        async with ScriptedModel() as model, host(model, "codex", store=url) as first:
            with known_secrets():
                shared = SharedTokens(first.notes)
                await shared.own(anew=False)
                for rights in RIGHTS:
                    await shared.create(rights)
            await fill(first, model, "postgres")
            async with (
                first.duty("telegram"),
                host(model, "other-codex", store=url) as second,
                anyio.create_task_group() as tasks,
            ):
                tasks.start_soon(second.submit, "busy", "Never acknowledged")
                tasks.start_soon(second.status, "busy")
                tasks.start_soon(second.cancel, "busy-code", "next")
                while run(url, "SELECT count(*) FROM midturn.calls") != [(3,)]:
                    await anyio.sleep(0.05)
                os.kill(os.getpid(), signal.SIGKILL)


def without_owner(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def make(name, *arguments):
    shutil.rmtree(PLACE, ignore_errors=True)
    make_repository()
    status = subprocess.run([sys.executable, __file__, name, *arguments]).returncode
    assert status == (0 if name == "closed" else -signal.SIGKILL), name
    folders = ["state", "repository"]
    if name != "postgres":  # There, a conversation must travel through the database.
        folders.append("codex/sessions")
    with tarfile.open(STATE / f"{name}.tar.gz", "w:gz") as archive:
        for folder in folders:
            archive.add(PLACE / folder, folder, filter=without_owner)
    shutil.rmtree(PLACE)


def dump(url):
    """Plain statements, with none of psql's own commands, so that any client can load it."""
    command = [program("pg_dump"), "--inserts", "--no-owner", "--no-privileges", url]
    text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    (STATE / "postgres.sql").write_text(re.sub(r"(?m)^\\(un)?restrict .*\n", "", text))


match sys.argv[1:]:
    case ["postgres", url]:
        anyio.run(on_postgres, url)
    case [name]:
        anyio.run(on_sqlite, name)
    case []:
        STATE.mkdir(exist_ok=True)
        make("closed")
        make("killed")
        with throwaway_server() as server, server.database() as url:
            make("postgres", url)
            dump(url)
