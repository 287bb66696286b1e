"""People write in rooms of a real Synapse, while `midturn serve` is killed and Synapse restarted.

They also reply to each other, talk aside and send albums. After that, one approval expires, one is
given by a reaction and one meets a kill; a newcomer is let in by a reload; and a room is upgraded.
Then the rooms and the model's prompts are read back. The mode is `followup`, so each message is
owed a post of its own. It needs MIDTURN_TEST_SYNAPSE, as CONTRIBUTING.md says.

python -m tests.trials.matrix [--seed N] [--messages N] [--rooms N] [--kills N] [--transcript FILE]
"""

import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import anyio

from harness.testing import Pause, ScriptedModel, shell
from tests.connectors.matrix.synapse import Synapse, quoted_by, register, relation, thread_of
from tests.trials.command_line import parser_of, report_and_exit
from tests.watching import WAIT_S, eventually, picture, texts

CONFIG = """\
state_dir = "state"
limits = {{ approval_timeout_s = 15 }}
queue = {{ mode = "followup", debounce_ms = 0, cap = 1000 }}
codex = {{ home = "{model.home}", cwd = "{model.cwd}", approval_policy = "on-request" }}

[connectors.matrix]
homeserver = "{synapse.url}"
users = {users}
progress_s = 3
"""
PER_SECOND = 3
STILL_OPEN = re.compile("Working…|Waiting for")


class Written(NamedTuple):
    """A message for the agent."""

    id: str
    text: str
    room: str
    thread: str | None
    quotes: tuple[str, ...] = ()
    """What others wrote that the model must read with it."""
    images: int = 0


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

    async def reload(self):
        log = self._folder / "serve.log"
        known = len(log.read_text())
        self._process.send_signal(signal.SIGHUP)
        await eventually(lambda: "Reloaded" in log.read_text()[known:])

    async def kill(self):
        with suppress(ProcessLookupError), anyio.CancelScope(shield=True):
            self._process.kill()
            await self._process.aclose()


class Crowd:
    """Every other room is a group, where a mention opens a thread. The rest are direct chats."""

    def __init__(self, people, bot, rng):
        self._people, self._bot, self._rng = people, bot, rng
        self.members, self.written = {}, []
        self.risky = set()
        """The messages for which the model asks to leave its sandbox."""
        self.sending_album = anyio.Lock()
        self._asides = defaultdict(list)
        self._numbers = count()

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
        rng, places = self._rng, list(self.members)
        for number in range(messages):
            await anyio.sleep(rng.expovariate(PER_SECOND))
            room = rng.choice(places)
            person, *others = rng.sample(self.members[room], len(self.members[room]))
            threads = [each.thread for each in self.written if each.room == room]
            thread = None
            if others and threads and rng.random() < 0.85:
                thread = rng.choice(threads)
            if thread and number % 2:
                self._asides[thread].append(f"aside {number}")
                await others[0].say(room, f"aside {number}", thread=thread, mention=others[1])
            if number % 7 == 3:
                await self._send_album(person, room, thread)
            elif others and (not threads or number % 7 == 5):
                note = await others[0].say(room, f"note {number}")
                await self.ask(person, room, quotes=[f"note {number}"], reply_to=note)
            else:
                await self.ask(person, room, thread)

    async def ask(self, person, room, thread=None, *, quotes=(), images=0, risky=False, **more):
        text = f"m{next(self._numbers)}"
        if risky:
            self.risky.add(text)
        quotes = (*self._asides.pop(thread, ()), *quotes)
        if thread is None and len(self.members[room]) > 1:
            id = thread = await person.say(room, text, mention=self._bot, **more)
        else:
            id = await person.say(room, text, thread=thread, **more)
        self.written.append(Written(id, text, room, thread, quotes, images))
        return self.written[-1]

    async def _send_album(self, person, room, thread):
        """Matrix has no albums. A client sends one event for each picture, with no pause."""
        first, second = [
            {"msgtype": "m.image", "filename": "a.png", "info": {"mimetype": "image/png"}}
            | {"url": await person.upload(picture(colour))}
            for colour in ("red", "blue")
        ]
        async with self.sending_album:
            await self.ask(person, room, thread, images=2, **first)
            await person.say(room, "a.png", thread=thread, **second)

    async def until_written(self, count):
        while len(self.written) < count:
            await anyio.sleep(0.02)

    async def read(self, room):
        """Return the messages as a client shows them, each with the bot's reactions as `signs`."""
        events, query = [], {"dir": "f", "limit": 1000}
        while True:
            page = await self._people[0].call("GET", f"rooms/{room}/messages", **query)
            events += page["chunk"]
            if not page.get("end"):
                break
            query["from"] = page["end"]
        messages = {}
        for event in events:
            target = messages.get(relation(event).get("event_id"))
            if event["type"] == "m.reaction" and target:
                mine = event["sender"] == self._bot.id
                target["signs" if mine else "reactions"].append(relation(event)["key"])
            elif relation(event).get("rel_type") == "m.replace":
                target["content"]["body"] = event["content"]["m.new_content"]["body"]
            elif event["type"] == "m.room.message":
                added = {"signs": [], "reactions": [], "first": event["content"]["body"]}
                messages[event["event_id"]] = event | added
        return list(messages.values())

    async def until_post(self, message, words):
        """Return the bot's post in the thread of `message` that has had `words` in it."""
        with anyio.fail_after(2 * WAIT_S):
            while True:
                for each in await self.read(message.room):
                    is_there = (each["sender"], thread_of(each)) == (self._bot.id, message.thread)
                    if is_there and words in each["first"] + each["content"]["body"]:
                        return each
                await anyio.sleep(0.5)

    async def faults_in_rooms(self):
        shown = [each for room in self.members for each in await self.read(room)]
        posts = [each for each in shown if each["sender"] == self._bot.id]
        faults, tally = judge(self.written, posts)
        return faults + judge_signs(self.written, shown, posts), tally


async def trial(synapse, seed, messages, rooms, kills, transcript=None):
    """Return the faults found, and a tally of what happened. `rooms` is 2 at least."""
    rng, pauses, moments = (random.Random(seed + each) for each in range(3))

    def respond(prompt):
        text = _asked(prompt)
        if text in crowd.risky and f"touch {text}" not in json.dumps(prompt.input):
            leave = {"sandbox_permissions": "require_escalated", "justification": "May I?"}
            return [Pause(4), shell(f"touch {text}", **leave)]  # Long enough to show progress.
        return [Pause(pauses.uniform(0, 0.5)), f"Answer to {text}"]

    async def restart_synapse():
        await crowd.until_written(messages // 2)
        async with crowd.sending_album:
            await anyio.to_thread.run_sync(synapse.stop)
            await anyio.to_thread.run_sync(synapse.start)

    def let_in(*users):
        ids = json.dumps([each.id for each in users])
        (folder / "midturn.toml").write_text(CONFIG.format(model=model, synapse=synapse, users=ids))

    async with ScriptedModel(default=respond) as model, synapse.client() as http:
        names = ("bot", "dan", "ann", "ben", "cat")
        bot, newcomer, *people = [await register(http, name) for name in names]
        folder = model.home.parent
        let_in(*people)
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
            direct, group, *_ = crowd.members
            faults = await _approvals(crowd, server, model, group)
            faults += await _reload(crowd, server, model, group, bot, newcomer, let_in)
            faults += await _upgrade(crowd, model, direct, bot)
            await _until_quiet(crowd)
            in_rooms, tally = await crowd.faults_in_rooms()
            if transcript:
                await anyio.Path(transcript).write_text(as_transcript(await crowd.read(group)))
            return faults + in_rooms + judge_prompts(crowd.written, model.prompts), tally
        finally:
            await server.kill()


async def _approvals(crowd, server, model, room):
    ann, ben, cat = crowd.members[room]
    killed = await crowd.ask(cat, room, risky=True)
    await crowd.until_post(killed, "Waiting for approval from")
    await server.kill()
    await server.start()
    await crowd.until_post(killed, "No longer running")
    approved = await crowd.ask(ben, room, risky=True)
    request = await crowd.until_post(approved, "Waiting for approval from")
    thumb = {"rel_type": "m.annotation", "event_id": request["event_id"], "key": "👍"}
    for person in (cat, ben):  # Without roles, only who asked may approve.
        await person.put(room, "m.reaction", {"m.relates_to": thumb})
    expired = await crowd.ask(ann, room, risky=True)
    await _until_quiet(crowd)

    faults = []
    endings = {killed: (cat, "Closed"), approved: (ben, f"Approved by {ben.id}")}
    for message, (asker, ending) in (endings | {expired: (ann, "Expired")}).items():
        post = (await crowd.until_post(message, "Waiting for approval from"))["content"]
        if post["m.mentions"] != {"user_ids": [asker.id]}:
            faults.append(f"the request of {message.text} mentions {post['m.mentions']}")
        if not post["body"].rpartition("\n")[2].startswith(ending):
            faults.append(f"the request of {message.text} reads {post['body']!r}")
        if (model.cwd / message.text).exists() != (message is approved):
            faults.append(f"the command of {message.text} went against its decision")
    if "expired" not in json.dumps(_last_prompt(expired, model.prompts).input).lower():
        faults.append("the model was not told that its request expired")
    return faults


async def _reload(crowd, server, model, room, bot, newcomer, let_in):
    people = crowd.members[room]
    await people[0].invite(room, newcomer)
    await newcomer.call("POST", f"join/{room}", {})
    early = await newcomer.say(room, "too early", mention=bot)
    await crowd.until_post(Written(early, "too early", room, early), "not read")
    let_in(*people, newcomer)
    await server.reload()
    await crowd.until_post(await crowd.ask(newcomer, room), "Answer")
    if any(prompt.count("too early") for prompt in model.prompts):
        return ["the model read a stranger's message"]
    return []


async def _upgrade(crowd, model, old, bot):
    [person] = crowd.members[old]
    before = await crowd.ask(person, old)
    await crowd.until_post(before, f"Answer to {before.text}")
    await _until_quiet(crowd)
    new = await person.upgrade(old, bot)
    await person.until_joined(new, bot)
    crowd.members[new] = [person]
    after = await crowd.ask(person, new)
    await crowd.until_post(after, f"Answer to {after.text}")
    if before.text not in texts(_last_prompt(after, model.prompts)):
        return ["the conversation did not follow its room's upgrade"]
    return []


async def _until_quiet(crowd):
    """Until all is in order, or nothing has changed for long. Then a little, for any double."""
    faults = None
    with anyio.move_on_after(WAIT_S) as patience:
        while faults != []:
            before, (faults, _) = faults, await crowd.faults_in_rooms()
            if faults != before:
                patience.deadline = anyio.current_time() + WAIT_S
            await anyio.sleep(2)


def _asked(prompt):
    return [text for text in texts(prompt) if re.fullmatch(r"m\d+", text)][-1]


def _last_prompt(message, prompts):
    return next((each for each in reversed(prompts) if _asked(each) == message.text), None)


def _words(post):
    """An answer that took long begins with a mention."""
    return re.sub(r"\A@\S+\n\n", "", post["content"]["body"])


def judge(written, posts):
    """The model's answer names its message. A reason quotes it."""
    answers = {f"Answer to {message.text}": message for message in written}
    by_id = {message.id: message for message in written}
    faults, tally, settled = [], Counter(), defaultdict(list)
    for post in posts:
        body, place = _words(post), (post["room_id"], thread_of(post))
        message = answers.get(body) or by_id.get(quoted_by(post))
        if message is None:
            last_line = body.rpartition("\n")[2]
            tally[f"about no message: {re.split(r' after | by |[@0-9]', last_line)[0]}"] += 1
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


def judge_signs(written, shown, posts):
    """Each message wears the one sign of its outcome, and no post claims that work goes on."""
    answers = set(map(_words, posts))
    wanted = {each.id: ["✅" if f"Answer to {each.text}" in answers else "❌"] for each in written}
    faults = [
        f"{each['content']['body']} wears {each['signs']}"
        for each in shown
        if each["signs"] != wanted.get(each["event_id"], [])
    ]
    return faults + [f"stale: {body!r}" for body in answers if STILL_OPEN.search(body)]


def judge_prompts(written, prompts):
    """A message brings its quotes and its pictures, and nothing else reaches the model as one."""
    sent = {text for prompt in prompts for text in texts(prompt)}
    faults = [f"{text} came as a message" for text in sent if re.match("aside|note", text)]
    for message in written:
        prompt = _last_prompt(message, prompts)
        if prompt is None:
            continue  # A kill has cut it short, and `judge` wants a post that says so.
        # A message that is sent again after a kill stands there twice, with all that it brings.
        copies = texts(prompt).count(message.text)
        for quote in message.quotes:
            if prompt.count(f"> {quote}\n") != copies:
                faults.append(f"{message.text} does not bring {quote} once")
        parts = [each["content"] for each in prompt.input if each.get("role") == "user"]
        own = [each for each in parts if f'\\n{message.text}"' in json.dumps(each)][-1]
        if sum("image_url" in part for part in own) != message.images:
            faults.append(f"{message.text} does not have {message.images} pictures")
    return faults


def as_transcript(shown):
    """Write a room out as its members see it: each thread below its first message."""
    lines = []
    for root in (each for each in shown if not thread_of(each)):
        for each in [root, *(each for each in shown if thread_of(each) == root["event_id"])]:
            content, indent = each["content"], "" if each is root else "    "
            notes = [f"@{user[1:4]}" for user in content.get("m.mentions", {}).get("user_ids", ())]
            notes += ["picture"] * (content["msgtype"] == "m.image")
            notes += ["reply"] * bool(quoted_by(each))
            notes += [*each["signs"], *each["reactions"]]
            text = content["body"]
            if text != each["first"]:
                text += f"\n(edited; at first: {each['first']!r})"
            text = text.replace("\n", f"\n{indent}     ")
            lines.append(f"{indent}{each['sender'][1:4]}: {text}  {notes or ''}".rstrip())
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    parser = parser_of(__doc__, seed=1, messages=300, rooms=10, kills=10)
    parser.add_argument("--transcript", help="a file to write one group's room to")
    options = vars(parser.parse_args()).values()
    with tempfile.TemporaryDirectory() as folder, Synapse(folder).running() as synapse:
        faults, tally = anyio.run(trial, synapse, *options)
    report_and_exit(faults, tally)
