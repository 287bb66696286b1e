"""Kills Codex and its host at random moments, then holds the receipts against the prompts.

python -m tests.trials.chaos [--seed N] [--messages N] [--sessions N] [--kills N]
"""

import json
import os
import random
import re
import signal
import sys
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from harness import Harness, Mode
from harness.testing import Pause, Say, ScriptedModel, shell
from tests.trials.command_line import parser_of, report_and_exit
from tests.watching import WAIT_S, codex_children, codex_on, eventually

MODES = [*Mode, Mode.STEER, Mode.STEER, Mode.QUEUE, Mode.COLLECT]
NEVER_READ = ("cancelled", "dropped", "summarized", "rejected")


class Host:
    def __init__(self, module, model, *arguments, env=None):
        self.module, self.model, self.env = module, model, env
        self.state_dir = model.home.parent / "state"
        self.arguments = [model.home, model.cwd, self.state_dir, *arguments]

    async def start(self):
        command = [sys.executable, "-m", self.module, *self.arguments]
        with (self.arguments[0] / "host.log").open("a") as log:
            self.process = await anyio.open_process(
                command, stderr=log, cwd=Path(__file__).parents[2], env=self.env
            )
        self.lines = BufferedByteReceiveStream(self.process.stdout)

    async def send(self, message):
        await self.process.stdin.send(json.dumps(message).encode() + b"\n")

    async def acknowledged(self):
        with anyio.fail_after(WAIT_S):
            await self.lines.receive_until(b"\n", 100)

    async def kill(self):
        self.process.kill()
        await self.process.aclose()

    async def kill_codex(self):
        for pid in await eventually(lambda: codex_children(self.process.pid)):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    async def feed(self, sent, rng, *, per_second, kills):
        """Start, send all, kill Codex and the host `kills` times each, and let it drain."""
        moments = rng.sample(range(5, len(sent)), 2 * kills)
        blows = dict(zip(moments, ["host", "codex"] * kills, strict=True))
        await self.start()
        try:
            for number, message in enumerate(sent):
                await anyio.sleep(rng.expovariate(per_second))
                await self.send(message)
                if blow := blows.get(number):
                    await anyio.sleep(rng.uniform(0, 0.05))
                if blow == "host":
                    await self.kill()
                    await self.start()
                    await self.send(message)  # Unacknowledged, so a gateway would send it again.
                elif blow == "codex":
                    await self.kill_codex()
                await self.acknowledged()
            await self.process.stdin.aclose()
            with anyio.fail_after(180):
                await self.process.wait()
        finally:
            with suppress(ProcessLookupError):
                await self.kill()

    async def receipts(self, sent):
        return await stored_receipts(self.model, sent, state_dir=self.state_dir)


async def stored_receipts(model, sent, **store):
    """Each message's stored receipt, and its `receipt` events, by id."""
    async with (
        Harness(codex_on(model), drain_s=0, **store) as agent,
        agent.events(after=0) as events,
    ):
        receipts = {id: await agent.receipt(session, id) for session, id, *_ in sent}
        last, trails = await agent.submit("end", "/status"), defaultdict(list)
        async for event in events:
            if event.type == "receipt":
                trails[event.id].append(event)
            if last.id in trails:
                break
    return receipts, trails


async def trial(seed, messages, sessions, kills):
    """Return the faults found, and a tally of what happened."""
    rng, script = random.Random(seed), random.Random(seed + 1)
    sent = [
        (f"s{rng.randrange(sessions)}", f"m{n}", rng.choice(MODES), rng.choice("aab"))
        for n in range(messages)
    ]

    def respond(_):
        steps = [Pause(script.uniform(0, 0.6))]
        if script.random() < 0.15:
            return [*steps, shell("sleep 0.2")]
        return [*steps, Say("It is done now.", word_delay_s=0.05)]

    async with ScriptedModel(default=respond) as model:
        host = Host("tests.trials.chaos_host", model)
        await host.feed(sent, rng, per_second=sessions / 1.5, kills=kills)
        prompts = list(model.prompts)
        receipts, trails = await host.receipts(sent)
    return judge(sent, receipts, trails, prompts)


def judge(sent, receipts, trails, prompts):
    faults, tally, copies = [], Counter(), Counter()
    kinds = {id: (session, mode, topic) for session, id, mode, topic in sent}
    for prompt in prompts:
        ids = ids_in(prompt)
        copies |= Counter(ids)
        groups = defaultdict(list)
        for id in dict.fromkeys(ids):
            groups[kinds[id]].append(int(id[1:]))
        faults += [f"out of order: {group}" for group in groups.values() if group != sorted(group)]
        if len({kinds[id][0] for id in ids}) > 1:
            faults.append(f"sessions mixed: {ids}")
    for id, receipt in receipts.items():
        trail = [f"{e.state}{'*' * e.redelivered} {e.code or e.via or ''}" for e in trails[id]]
        if fault := fault_of(receipt, trails[id], kinds[id][1], copies[id]):
            faults.append(f"{id} ({kinds[id][1]}) {fault}: {trail}")
            continue
        tally[receipt.state + (f" ({receipt.code})" if receipt.state == "failed" else "")] += 1
        tally["redelivered"] += receipt.redelivered
        tally["doubled, and marked"] += copies[id] > planned(receipt, kinds[id][1])
    return sorted(set(faults)), tally


def ids_in(prompt):
    return [id for text in prompt.user_texts for id in re.findall(r"\n<(m\d+)>\Z", text)]


def forgotten(receipts, prompts):
    """Each session's last prompt must hold all that is said to be in its history."""
    latest = {receipts[ids[0]].session: ids for ids in map(ids_in, prompts) if ids}
    return [
        f"{id} is {receipt.state} and in the history, and its session's last prompt lacks it"
        for id, receipt in receipts.items()
        if receipt.in_history and id not in latest.get(receipt.session, ())
    ]


def planned(receipt, mode):
    return 2 if mode is Mode.STEER_BACKLOG and receipt.via == "steer" else 1


def fault_of(receipt, trail, mode, copies):
    outcomes = sum(event.state.final for event in trail)
    if receipt is None or outcomes != 1:
        return f"has {outcomes} outcomes"
    if copies > planned(receipt, mode) and not receipt.redelivered:
        return f"stands {copies} times in a prompt, unmarked"
    if receipt.state == "answered" and not copies:
        return "is answered, and the model never saw it"
    if receipt.state in NEVER_READ and copies:
        return f"is {receipt.state}, and the model saw it"
    return None


if __name__ == "__main__":
    parser = parser_of(__doc__, seed=1, messages=2000, sessions=20, kills=25)
    faults, tally = anyio.run(trial, *vars(parser.parse_args()).values())
    report_and_exit(faults, tally)
