"""Three `midturn serve` behind round robin are killed, frozen and drained, and lose their database.

python -m tests.trials.hosts [--seed N] [--messages N] [--sessions N] [--rounds N]
"""

import itertools
import random
import signal
from collections import Counter, defaultdict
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
sandbox = "workspace-write"
home = '{home}'
"""


class Host:
    """Is started again whenever it ends, as by a supervisor. It has a Codex home of its own."""

    def __init__(self, name, model, database):
        self.folder = model.home.parent / name
        self.folder.mkdir()
        self.home = home = another_home(model, self.folder / "codex")
        (self.folder / "midturn.toml").write_text(CONFIG.format(lease_s=LEASE_S, home=home))
        self.flags = "--config", "midturn.toml", "--store", database, "--cwd", model.cwd
        self.server = None
        self.wanted = True
        self.is_frozen = False
        self.model_calls = 0
        self.written = model.cwd / f"written-by-{name}"
        self.written.touch()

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

    def has_sent(self, prompt):
        """Codex names its home's installation in each call."""
        installation = self.home / "installation_id"
        sender = prompt.body["client_metadata"]["x-codex-installation-id"]
        return installation.exists() and installation.read_text() == sender

    def send_signal(self, number):
        self.server.process.send_signal(number)
        self.is_frozen = number == signal.SIGSTOP


class Freezer:
    """Freezes a host in mid-run, and keeps its Codex calling the model and writing files."""

    def __init__(self, hosts):
        self.faults, self.tally = [], Counter()
        self._hosts = hosts
        self._wants_one = False

    def answer(self, prompt):
        """The model's response if a frozen host's Codex asks, or else `None`."""
        [host] = [each for each in self._hosts if each.has_sent(prompt)]
        host.model_calls += 1
        if self._wants_one:
            self._wants_one = False
            host.send_signal(signal.SIGSTOP)
        if host.is_frozen:
            return shell(f"echo . >> {host.written}; sleep 0.5")
        return None

    async def freeze_one(self, fallback):
        self._wants_one = True
        with anyio.move_on_after(2 * LEASE_S):
            while self._wants_one:
                await anyio.sleep(0.01)
        if self._wants_one:  # No host has any work.
            self._wants_one = False
            fallback.send_signal(signal.SIGSTOP)
        [host] = [each for each in self._hosts if each.is_frozen]
        size = host.written.stat().st_size
        await anyio.sleep(LEASE_S)  # Its lease is over, and its sessions go to the others.
        self.tally["frozen in mid-run"] += host.written.stat().st_size > size
        calls, size = host.model_calls, host.written.stat().st_size
        await anyio.sleep(1.5 * LEASE_S)
        if host.model_calls > calls:
            self.faults.append(f"frozen host {host.folder.name} called the model after its lease")
        if host.written.stat().st_size > size:
            self.faults.append(f"frozen host {host.folder.name} wrote a file after its lease")
        host.send_signal(signal.SIGCONT)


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


async def strike(blow, host, freezer, postgres, rng):
    if blow == "kill":
        await host.end_with(signal.SIGKILL)
    elif blow == "drain":
        await host.end_with(signal.SIGTERM)
    elif blow == "freeze":
        await freezer.freeze_one(host)
    else:
        await anyio.to_thread.run_sync(postgres.stop)
        await anyio.sleep(rng.choice([0, 1.5 * LEASE_S]))
        await anyio.to_thread.run_sync(postgres.start)


async def feed(proxy, hosts, freezer, postgres, sent, rounds, rng):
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
            await strike(blow, rng.choice(hosts), freezer, postgres, rng)


async def trial(seed, messages, sessions, rounds):
    """Return the faults found, and a tally of what happened. A round has each blow once."""
    rng, script = random.Random(seed), random.Random(seed + 1)
    sent = [
        (f"s{rng.randrange(sessions)}", f"m{n}", rng.choice(MODES), rng.choice("aab"))
        for n in range(messages)
    ]
    # Their prompts show what is left of each conversation.
    last = [(f"s{n}", f"m{messages + n}", "followup", "a") for n in range(sessions)]

    def respond(prompt):
        if response := freezer.answer(prompt):
            return response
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
            proxy, freezer = RoundRobin(hosts, http), Freezer(hosts)
            async with anyio.create_task_group() as supervisors:
                for host in hosts:
                    supervisors.start_soon(host.supervise)
                    await eventually(lambda host=host: host.server)
                await feed(proxy, hosts, freezer, postgres, sent, rounds, rng)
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
        faults += forgotten(receipts, prompts) + trespasses(database) + freezer.faults
        return faults, tally + freezer.tally


if __name__ == "__main__":
    parser = parser_of(__doc__, seed=1, messages=2000, sessions=20, rounds=4)
    faults, tally = anyio.run(trial, *vars(parser.parse_args()).values())
    report_and_exit(faults, tally)
