"""Three `midturn serve` behind round robin are killed, frozen and drained, and lose their database.

python -m tests.trials.hosts [--seed N] [--messages N] [--sessions N] [--rounds N]
"""

import itertools
import random
import signal
from collections import defaultdict
from types import SimpleNamespace

import anyio
import httpx

from harness import Harness, State
from harness.testing import Pause, Say, ScriptedModel, shell
from tests.cluster.audit import start_audit, trespasses
from tests.gateway.clients import Client, at, served
from tests.postgres import throwaway_server
from tests.runtimes.codex.moves import another_home
from tests.trials.chaos import MODES, forgotten, judge, stored_receipts
from tests.trials.command_line import parser_of, report_and_exit
from tests.watching import codex_on, eventually

LEASE_S = 5
CALL_WAIT_S = 3
PATIENCE_S = 180
BLOWS = "kill", "freeze", "drain", "restart the database"
CONFIG = """
[queue]
debounce_ms = 30
cap = 8
[limits]
lease_s = {lease_s}
drain_s = 20
max_concurrent = 8
[codex]
home = '{home}'
"""


class Host:
    """Is started again whenever it ends, as by a supervisor. It has a Codex home of its own."""

    def __init__(self, name, model, database):
        self.folder = model.home.parent / name
        self.folder.mkdir()
        home = another_home(model, self.folder / "codex")
        (self.folder / "midturn.toml").write_text(CONFIG.format(lease_s=LEASE_S, home=home))
        self.flags = "--config", "midturn.toml", "--store", database, "--cwd", model.cwd
        self.server = None
        self.wanted = True

    async def supervise(self):
        while self.wanted:
            async with served(self.folder, *self.flags) as server:
                self.server = server
                try:
                    async for output in server.process.stdout:
                        with (self.folder / "log").open("ab") as log:
                            log.write(output)
                except anyio.get_cancelled_exc_class():
                    server.process.kill()
                    raise

    async def end_with(self, number):
        before = self.server
        before.process.send_signal(number)
        with anyio.fail_after(PATIENCE_S):
            while self.server is before:
                await anyio.sleep(0.05)

    async def freeze(self):
        self.server.process.send_signal(signal.SIGSTOP)
        await anyio.sleep(2.5 * LEASE_S)
        self.server.process.send_signal(signal.SIGCONT)


class RoundRobin:
    """Takes a call that fails or hangs to the next host."""

    def __init__(self, hosts, http):
        self._turns, self._http = itertools.cycle(hosts), http

    async def call(self, method, path, **options):
        with anyio.fail_after(PATIENCE_S):
            while True:
                url = next(self._turns).server.url + path
                try:
                    answer = await self._http.request(method, url, timeout=CALL_WAIT_S, **options)
                    if answer.status_code != httpx.codes.SERVICE_UNAVAILABLE:
                        return answer.raise_for_status().json()
                except httpx.TransportError:
                    pass
                await anyio.sleep(0.1)

    async def send(self, session, id, mode, topic):
        body = {"text": f"<{id}>", "message_id": id, "mode": mode, "route": {"thread": topic}}
        await self.call("POST", at(session, "messages"), json=body)

    async def settle(self, messages):
        with anyio.fail_after(PATIENCE_S):
            for session, id, *_ in messages:
                path = at(session, f"messages/{id}")
                while not State((await self.call("GET", path))["state"]).final:
                    await anyio.sleep(0.1)


async def strike(blow, host, postgres, rng):
    if blow == "kill":
        await host.end_with(signal.SIGKILL)
    elif blow == "drain":
        await host.end_with(signal.SIGTERM)
    elif blow == "freeze":
        await host.freeze()
    else:
        await anyio.to_thread.run_sync(postgres.stop)
        await anyio.sleep(rng.choice([0, 1.5 * LEASE_S]))
        await anyio.to_thread.run_sync(postgres.start)


async def feed(proxy, hosts, postgres, sent, rounds, rng):
    """Each session's sender waits for an answer before the next message, as a chat gateway does."""
    progress, by_session = SimpleNamespace(count=0), defaultdict(list)
    for message in sent:
        by_session[message[0]].append(message)

    async def send_all(messages):
        for message in messages:
            await anyio.sleep(rng.expovariate(1 / 2.5))
            await proxy.send(*message)
            progress.count += 1

    async with anyio.create_task_group() as senders:
        for messages in by_session.values():
            senders.start_soon(send_all, messages)
        blows = [blow for _ in range(rounds) for blow in rng.sample(BLOWS, len(BLOWS))]
        for number, blow in enumerate(blows, start=1):
            while progress.count < 0.9 * len(sent) * number / len(blows):
                await anyio.sleep(0.05)
            await strike(blow, rng.choice(hosts), postgres, rng)


async def trial(seed, messages, sessions, rounds):
    """Return the faults found, and a tally of what happened. A round has each blow once."""
    rng, script = random.Random(seed), random.Random(seed + 1)
    sent = [
        (f"s{rng.randrange(sessions)}", f"m{n}", rng.choice(MODES), rng.choice("aab"))
        for n in range(messages)
    ]
    # Their prompts show what is left of each conversation, once no frozen host adds to the prompts.
    last = [(f"s{n}", f"m{messages + n}", "followup", "a") for n in range(sessions)]

    def respond(_):
        steps = [Pause(script.uniform(0, 1))]
        if script.random() < 0.15:
            return [*steps, shell("sleep 0.2")]
        return [*steps, Say("It is done now.", word_delay_s=0.05)]

    with throwaway_server() as postgres, postgres.database() as database:
        async with ScriptedModel(default=respond) as model, Client("") as http:
            async with Harness(codex_on(model), store=database):
                pass
            start_audit(database)
            hosts = [Host(name, model, database) for name in "abc"]
            proxy = RoundRobin(hosts, http)
            async with anyio.create_task_group() as supervisors:
                for host in hosts:
                    supervisors.start_soon(host.supervise)
                    await eventually(lambda host=host: host.server)
                await feed(proxy, hosts, postgres, sent, rounds, rng)
                await proxy.settle(sent)
                for message in last:
                    await proxy.send(*message)
                await proxy.settle(last)
                for host in hosts:
                    host.wanted = False
                    host.server.process.terminate()
            prompts = list(model.prompts)
            receipts, trails = await stored_receipts(model, sent + last, store=database)
        faults, tally = judge(sent + last, receipts, trails, prompts)
        return faults + forgotten(receipts, prompts) + trespasses(database), tally


if __name__ == "__main__":
    parser = parser_of(__doc__, seed=1, messages=2000, sessions=20, rounds=4)
    faults, tally = anyio.run(trial, *vars(parser.parse_args()).values())
    report_and_exit(faults, tally)
