"""People write in rooms of a real Synapse, while `midturn serve` is killed and Synapse restarted.

Then the rooms are read back. The mode is `followup`, so each message is owed a post of its own.
It needs MIDTURN_TEST_SYNAPSE, as docs/reference/connectors.md says.

python -m tests.trials.matrix [--seed N] [--messages N] [--rooms N] [--kills N]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import anyio

from harness.testing import Pause, ScriptedModel
from tests.connectors.matrix.synapse import Synapse, quoted_by, register, thread_of
from tests.trials.command_line import parser_of, report_and_exit
from tests.watching import WAIT_S, texts

CONFIG = """\
state_dir = "state"
queue = {{ mode = "followup", debounce_ms = 0, cap = 1000 }}
codex = {{ home = "{model.home}", cwd = "{model.cwd}" }}

[connectors.matrix]
homeserver = "{synapse.url}"
users = {users}
progress_s = 3600
"""
PER_SECOND = 3


class Written(NamedTuple):
    id: str
    text: str
    room: str
    thread: str | None


class Server:
    def __init__(self, folder, token):
        self._folder = folder
        self._environment = os.environ | {"MIDTURN_MATRIX_TOKEN": token}
        self._command = [Path(sys.executable).with_name("midturn"), "serve", "--port", "0"]
        self._command += ["--config", folder / "midturn.toml"]

    async def start(self):
        with (self._folder / "serve.log").open("a") as log:
            self._process = await anyio.open_process(
                self._command, env=self._environment, stderr=log, stdin=subprocess.DEVNULL
            )
        with anyio.fail_after(WAIT_S):
            async for output in self._process.stdout:
                if b"Serving" in output:
                    return
        raise RuntimeError((self._folder / "serve.log").read_text())

    async def kill(self):
        with suppress(ProcessLookupError), anyio.CancelScope(shield=True):
            self._process.kill()
            await self._process.aclose()


class Crowd:
    """Every other room is a group, where a mention opens a thread. The rest are direct chats."""

    def __init__(self, people, bot, rng):
        self._people, self._bot, self._rng = people, bot, rng
        self.members, self.written = {}, []

    async def gather(self, rooms):
        host = self._people[0]
        for number in range(rooms):
            members = [host]
            if number % 2:
                members = self._people
            room = await host.room(*members[1:])
            await host.invite(room, self._bot)
            await host.until_joined(room, self._bot)
            self.members[room] = members

    async def write(self, messages):
        rng = self._rng
        for number in range(messages):
            await anyio.sleep(rng.expovariate(PER_SECOND))
            room, text = rng.choice(list(self.members)), f"m{number}"
            person = rng.choice(self.members[room])
            threads = [each.thread for each in self.written if each.room == room]
            if len(self.members[room]) == 1:
                id, thread = await person.say(room, text), None
            elif threads and rng.random() < 0.85:
                thread = rng.choice(threads)
                id = await person.say(room, text, thread=thread)
            else:
                id = thread = await person.say(room, text, mention=self._bot)
            self.written.append(Written(id, text, room, thread))

    async def until_written(self, count):
        while len(self.written) < count:
            await anyio.sleep(0.02)

    async def posts(self):
        return [
            post for room in self.members for post in await self._people[0].read(room, self._bot)
        ]


async def trial(synapse, seed, messages, rooms, kills):
    """Return the faults found, and a tally of what happened."""
    rng, pauses, moments = (random.Random(seed + each) for each in range(3))

    def respond(prompt):
        return [Pause(pauses.uniform(0, 0.5)), f"Answer to {texts(prompt)[-1]}"]

    async def restart_synapse():
        await crowd.until_written(messages // 2)
        await anyio.to_thread.run_sync(synapse.stop)
        await anyio.to_thread.run_sync(synapse.start)

    async with ScriptedModel(default=respond) as model, synapse.client() as http:
        bot, *people = [await register(http, name) for name in ("bot", "ann", "ben", "cat")]
        folder, users = model.home.parent, json.dumps([person.id for person in people])
        config = CONFIG.format(model=model, synapse=synapse, users=users)
        (folder / "midturn.toml").write_text(config)
        server, crowd = Server(folder, bot.token), Crowd(people, bot, rng)
        try:
            await server.start()
            await crowd.gather(rooms)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(crowd.write, messages)
                tasks.start_soon(restart_synapse)
                for kill in range(kills):
                    await crowd.until_written(messages * (kill + 0.5) / kills)
                    # A kill is to meet work, so the model must have been asked since the last.
                    with anyio.move_on_after(5):
                        await model.prompt(len(model.prompts))
                    await anyio.sleep(moments.uniform(0, 1.5))
                    await server.kill()
                    await server.start()
            await _until_quiet(crowd)
            return judge(crowd.written, await crowd.posts())
        finally:
            await server.kill()


async def _until_quiet(crowd):
    """Until all have a post, or none has come for a long while. Then a little, for any double."""
    count = 0
    with anyio.move_on_after(WAIT_S) as patience:
        while count < len(crowd.written):
            before, count = count, len(await crowd.posts())
            if count > before:
                patience.deadline = anyio.current_time() + WAIT_S
            await anyio.sleep(1)
    await anyio.sleep(3)


def judge(written, posts):
    """The model's answer names its message. A reason quotes it."""
    answers = {f"Answer to {message.text}": message for message in written}
    by_id = {message.id: message for message in written}
    faults, tally, settled = [], Counter(), defaultdict(list)
    for post in posts:
        body, place = post["content"]["body"], (post["room_id"], thread_of(post))
        message = answers.get(body) or by_id.get(quoted_by(post))
        if message is None:
            tally[f"about no message: {body}"] += 1
            continue
        tally[body.partition(" to m")[0]] += 1
        settled[place].append(message)
        if place != (message.room, message.thread):
            faults.append(f"{message.text} is answered in the wrong place")
    counts = Counter(message for line in settled.values() for message in line)
    faults += [f"{each.text} has {counts[each]} posts" for each in written if counts[each] != 1]
    for line in settled.values():
        if line != sorted(line, key=written.index):
            faults.append(f"out of order: {[message.text for message in line]}")
    return faults, tally


if __name__ == "__main__":
    parser = parser_of(__doc__, seed=1, messages=300, rooms=10, kills=10)
    sizes = vars(parser.parse_args()).values()
    with tempfile.TemporaryDirectory() as folder, Synapse(folder).running() as synapse:
        faults, tally = anyio.run(trial, synapse, *sizes)
    report_and_exit(faults, tally)
