"""A host that is frozen or killed leaves no program at work beside the next owner's run."""

import os
import shlex
import signal
import socket
import subprocess
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest

from harness import Profile, StartupError
from harness.cluster.lease import Lease
from harness.cluster.watchdog import watching_programs
from harness.testing import Gate, Pause, ScriptedModel, shell
from protocol import BinaryNotFound, ConnectionClosed, find_codex
from protocol.tasks import background
from protocol.transports.stdio import child_process, current_spawner
from tests.agents import MAKERS, run_command
from tests.cluster.codex_host import host_process, runtime_of
from tests.cluster.hosts import cluster_on
from tests.cluster.test_failover import SHORT, expire
from tests.runtimes.codex.agents import family, spawn
from tests.runtimes.codex.moves import another_home
from tests.runtimes.codex.test_profiles import SERVER
from tests.watching import (
    codex_children,
    codex_on,
    eventually,
    processes,
    script,
    texts,
    watchdogs,
    watching,
)
from tests.workspaces.repos import make_repository, sh

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


class Writers:
    """Commands that each add to a file of their own, until their folder is deleted."""

    def __init__(self, folder):
        self._folder = folder
        self._files = []

    def line(self, name):
        self._files.append(self._folder / f"{name}.written")
        loop = 'while echo . >> "$0"; do sleep 0.1; done'
        return shlex.join(["sh", "-c", f"trap '' HUP TERM; {loop}", str(self._files[-1])])

    def detached(self, name):
        """Nothing about it says who started it: not its parent, session or environment."""
        start = f"(env -i PATH=/usr/bin:/bin setsid {self.line(name)} <&- >&- 2>&- &)"
        # If the shell ended first, Codex could kill the program before that had left its group.
        return f"{start}; until [ -e {shlex.quote(str(self._files[-1]))} ]; do sleep 0.05; done"

    async def started(self):
        await eventually(lambda: all(file.exists() for file in self._files))

    def alive(self):
        return processes(
            lambda _, line: line.startswith("sh -c trap") and str(self._folder) in line
        )

    def sizes(self):
        return [file.stat().st_size for file in self._files]


def are_gone(pids):
    return not set(pids) & set(processes(lambda *_: True))


@pytest.fixture
def pair(database, anyio_backend):
    """The first host is a process, and the second is in this one."""

    @asynccontextmanager
    async def start(cluster, first, second, **options):
        async with AsyncExitStack() as stack:
            host = await stack.enter_async_context(
                host_process(anyio_backend, first, store=database, **SHORT | options)
            )
            stack.push_async_callback(cluster.close)
            profiles = options.get("profiles", {})
            options["profiles"] = {name: Profile(**each) for name, each in profiles.items()}
            yield host, await cluster.start(runtime_of(second), **options | {"lease_s": 60})

    return start


def codexes(model, folder, **first):
    usual = {"cwd": model.cwd, "sandbox": "workspace-write", "approval_policy": "never"}
    homes = [{"home": another_home(model, folder / name)} for name in "ab"]
    return usual | homes[0] | first, usual | homes[1]


async def strike(host, blow):
    if blow == "kill":
        await host.kill()
    else:
        getattr(host, blow)()


async def next_owner_works_alone(cluster, first, second, blow, writers):
    """The first host has a run going. Its writers must have ended when the second one's begins."""
    model, found = cluster.model, SimpleNamespace(alive=None)

    def take_over(prompt):
        if prompt.count("<next>") and found.alive is None:
            found.alive, found.sizes = writers.alive(), writers.sizes()
            found.calls = len(model.prompts)
        return "OK"

    await writers.started()
    await first.say("<next>", mode="followup")
    model.default = take_over
    await strike(first, blow)
    await second.event("receipt", id="<next>", state="answered")
    assert found.alive == []
    return found


@pytest.mark.postgres
@pytest.mark.parametrize(
    ("blow", "sandbox", "anyio_backend"),
    [
        ("freeze", "danger-full-access", "trio"),
        ("freeze_group", "workspace-write", "asyncio"),
        ("hold_the_gil", "danger-full-access", "asyncio"),
        ("kill", "danger-full-access", "asyncio"),
    ],
)
async def test_codex_and_all_its_commands_end_before_the_takeover(
    database, pair, tmp_path, blow, sandbox
):
    async with cluster_on(database) as cluster:
        model, gate = cluster.model, Gate()
        writers = Writers(model.cwd)
        generation = "first" if sandbox == "danger-full-access" else "second"
        model.default = family(
            [
                spawn(generation),
                shell(writers.line("background"), yield_time_ms=250),
                shell(f"{writers.detached('detached')}; sleep 100", yield_time_ms=250),
                [gate, shell("touch late")],
            ],
            [shell(writers.line("subagent"), yield_time_ms=30_000)],
        )
        server = shlex.join([SERVER["command"], *SERVER["args"]])
        mcp = {"command": "sh", "args": ["-c", f"{writers.detached('mcp')}; exec {server}"]}
        wrapper = script(tmp_path, f'{find_codex()} "$@"; exit $?')
        special = {"binary": wrapper, "sandbox": sandbox, "config": {"mcp_servers.atlas": mcp}}
        async with pair(cluster, *codexes(model, tmp_path, **special)) as (first, second):
            await first.say("<work>")
            await gate.reached()
            [shell_pid] = codex_children(first.pid)
            [codex] = processes(lambda parent, _: parent == shell_pid)
            found = await next_owner_works_alone(cluster, first, second, blow, writers)
            assert are_gone([shell_pid, codex]) and not watchdogs(first.pid)
            gate.release()
            if blow != "kill":
                first.thaw()
                await first.say("<back>", "other")
                await second.event("receipt", id="<back>", state="answered")
                methods = [frame.get("method") for frame in first.all("frame")]
                assert methods.count("initialize") == 2  # Once for each term.
            assert {texts(each)[-1] for each in model.prompts[found.calls :]} <= {"<back>"}
            # The thawed host's new Codex has an MCP server again.
            assert writers.sizes()[:-1] == found.sizes[:-1] and not (model.cwd / "late").exists()


@pytest.mark.postgres
@pytest.mark.agents
@on_asyncio
@pytest.mark.parametrize(
    ("agent", "blow"),
    [("pi", "freeze"), ("pi", "kill"), ("codex-acp", "freeze"), ("opencode", "kill")],
)
async def test_another_agent_and_its_commands_end_before_the_takeover(database, pair, agent, blow):
    async with cluster_on(database) as cluster:
        model = cluster.model
        writers = Writers(model.cwd)
        model.add(run_command(f"{writers.detached('detached')}; {writers.line('command')}"))
        MAKERS[agent](model)  # It tells the model which calls are no turns.
        runtime = {"agent": agent, "base_url": model.base_url, "home": model.home, "cwd": model.cwd}
        async with pair(cluster, runtime, runtime, lease_s=8) as (first, second):
            await first.say("<work>")
            await writers.started()
            [watchdog] = watchdogs(first.pid)
            programs = processes(lambda parent, _: parent == watchdog)
            found = await next_owner_works_alone(cluster, first, second, blow, writers)
            assert programs and are_gone(programs)
            assert (writers.sizes(), len(model.prompts)) == (found.sizes, found.calls)


# git


class SlowUndo:
    """A session whose undo hangs in git, which waits for a file and has the index locked."""

    def __init__(self, folder):
        self.repo = make_repository(folder / "repo")
        self.profiles = {"git": {"cwd": self.repo, "worktree": True}}
        self.state_dir = folder / "state"
        self.edit = shell("echo new > a.txt; echo new > sub/b.txt")
        blob = sh(self.repo, "git rev-parse main:sub/b.txt")
        self._blob = self.repo / ".git/objects" / blob[:2] / blob[2:]

    async def begin(self, host):
        """Returns the id of that git."""
        self._blob.rename(self.repo / "blob")
        os.mkfifo(self._blob)
        await host.send("/undo")
        [self.files] = self.state_dir.glob("worktrees/*/*/files")

        def waiting():
            for pid in processes(lambda _, line: "read-tree --reset -u" in line):
                process = Path(f"/proc/{pid}")
                with suppress(OSError):
                    is_ours = (process / "cwd").readlink() == self.files
                    if is_ours and "(git) S" in (process / "stat").read_text():
                        return pid
            return None

        git = await eventually(waiting)
        assert self.files.with_name("git").joinpath("index.lock").exists()
        (self.repo / "blob").rename(self._blob)
        return git

    def is_done(self):
        return sh(self.files, "git status --porcelain; cat a.txt sub/b.txt") == "one\ntwo"


@pytest.mark.postgres
@on_asyncio
@pytest.mark.parametrize("blow", ["freeze", "kill"])
async def test_git_ends_with_its_host_and_leaves_no_lock(database, pair, tmp_path, blow):
    undo = SlowUndo(tmp_path)
    options = {"profiles": undo.profiles, "state_dir": undo.state_dir}
    async with (
        cluster_on(database, undo.edit) as cluster,
        pair(cluster, *codexes(cluster.model, tmp_path), **options) as (first, second),
    ):
        await first.say("/profile git")
        await first.say("<work>")
        await second.event("run.ended")
        git = await undo.begin(first)
        await strike(first, blow)
        await second.agent.status("s")  # It waits for the takeover.
        assert are_gone([git]) and not list(tmp_path.glob("**/git/*.lock"))
        assert await second.settled(await second.say("<next>")) == ["answered"]
        assert undo.is_done()


@on_asyncio
async def test_a_single_host_has_no_watchdog_and_ends_its_killed_predecessors_git(
    tmp_path, anyio_backend
):
    undo = SlowUndo(tmp_path)
    async with ScriptedModel(undo.edit) as model:
        codex = {"home": model.home, "cwd": model.cwd, "sandbox": "workspace-write"}
        options = {"profiles": undo.profiles, "state_dir": undo.state_dir}
        async with host_process(anyio_backend, codex, **options) as host:
            await host.say("/profile git")
            await host.say("<work>")
            await eventually(lambda: host.all("run ended"))
            git = await undo.begin(host)
            children = processes(lambda parent, _: parent == host.pid)
            assert sorted(children) == sorted([git, *codex_children(host.pid)])
        options["profiles"] = {"git": Profile(**undo.profiles["git"])}
        async with watching(codex_on(model), **options) as r:
            assert await r.settled(await r.say("<next>")) == ["answered"]
            assert are_gone([git]) and undo.is_done()


# The watchdog's own troubles


@pytest.mark.postgres
@on_asyncio
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
async def test_a_host_whose_watchdog_fails_begins_a_new_term(database, caplog, number):
    async with cluster_on(database) as cluster:
        writers = Writers(cluster.model.cwd)
        cluster.model.add(shell(writers.line("command"), yield_time_ms=30_000))
        host = await cluster.start(codex_on(cluster.model), **SHORT)
        work = await host.say("<work>")
        await writers.started()
        await host.reach(work, "seen")
        waiting = await host.say("<next>", mode="followup")
        [watchdog], [codex] = watchdogs(), codex_children()
        os.kill(watchdog, number)
        assert await host.settled(work, waiting) == ["failed", "answered"]
        assert are_gone([watchdog, codex]) and not writers.alive()
        assert len(watchdogs()) == 1 and "its watchdog has died or hangs" in caplog.text
        assert "cannot run" not in caplog.text  # The lost term did not try to restart Codex.
    assert not watchdogs()


@pytest.mark.postgres
@on_asyncio
async def test_a_host_that_is_told_of_its_lost_lease_ends_its_commands(database):
    async with cluster_on(database) as cluster:
        writers = Writers(cluster.model.cwd)
        cluster.model.add(shell(writers.detached("detached")), Pause())
        codex = codex_on(cluster.model, sandbox="danger-full-access")
        host = await cluster.start(codex, lease_s=600)
        work = await host.say("<work>")
        await writers.started()
        await cluster.model.prompt(1)
        expire(database, host)
        assert await host.settled(work) == ["failed"]
        assert not writers.alive()


@pytest.mark.postgres
@on_asyncio
async def test_a_host_that_starts_no_program_has_no_watchdog(database):
    async with cluster_on(database) as cluster:
        host = await cluster.start()
        assert await host.settled(await host.say("<work>")) == ["answered"]
        assert not watchdogs()


@pytest.mark.postgres
@on_asyncio
async def test_a_codex_that_cannot_be_run_fails_the_start(database, tmp_path):
    binary = tmp_path / "codex"
    binary.write_text("#!/no/such/interpreter\n")
    binary.chmod(0o755)
    async with ScriptedModel() as model:
        with pytest.raises(StartupError, match=f"cannot run {binary}: No such file"):
            async with watching(codex_on(model, binary=binary), store=database):
                pass
    assert not watchdogs()


# Without a database


@asynccontextmanager
async def watched(lease_s=600):
    """A term whose lease only the test renews."""

    async def agree(*_):
        pass

    lease = Lease(SimpleNamespace(join=agree, renew=agree), lease_s)
    await lease.begin("host")
    async with background() as tasks:
        with watching_programs(lease, tasks):
            yield lease


def shell_process(line, **options):
    return child_process("sh", ["sh", "-c", line], "install it", **options)


async def test_a_program_runs_as_it_would_without_a_watchdog(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "harness", "selectors":
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    look = "echo $(pwd) $WORD $(ls /proc/self/fd) $(grep -E 'SigIgn|SigBlk' /proc/self/status)"

    async def talk():
        async with shell_process(f"{look}; head -1; echo bye >&2; exit 3", env={"WORD": "é"}) as c:
            lines = [*await c.receive()]
            assert os.getsid(c.pid) == c.pid
            async with background() as tasks:
                tasks.start_soon(c.send, b"x" * 1_000_000)
                lines += await c.receive()
            with pytest.raises(ConnectionClosed, match=r"exited with status 3.*\nbye"):
                await c.receive()
        return lines

    plain = await talk()
    async with watched():
        assert await talk() == plain
        with pytest.raises(BinaryNotFound, match="cannot run sh: No such file"):
            async with shell_process("true", cwd=tmp_path / "missing"):
                pass


def open_files(*pids):
    files = set()
    for pid in pids:
        for link in list(Path(f"/proc/{pid}/fd").iterdir()):
            with suppress(FileNotFoundError):
                files.add((link, link.readlink()))
    return files


async def test_many_starts_at_once_and_cancelled_ones_leak_nothing(tmp_path):
    async def start(wait_s):
        with anyio.move_on_after(wait_s):
            command = ["sh", "-c", "exec sleep 100"]
            async with await current_spawner.get().start(command, None, os.environ) as process:
                process.terminate()
                codes.append(await process.wait())

    codes = []
    async with watched():
        await start(60)
        [watchdog] = watchdogs()
        # Counts would not do: the watchdog may not have closed the first program's channel yet.
        before = open_files(os.getpid(), watchdog)
        async with anyio.create_task_group() as tasks:
            for number in range(100):
                tasks.start_soon(start, 60)
                tasks.start_soon(start, number / 200)
        await eventually(lambda: not processes(lambda parent, _: parent == watchdog))
        await eventually(lambda: open_files(os.getpid(), watchdog) <= before)
    assert len(codes) > 100 and set(codes) == {-signal.SIGTERM}


@on_asyncio
async def test_renewals_keep_a_program_alive_past_the_first_deadline():
    async with watched(lease_s=3) as lease, shell_process("cat") as child:
        until = lease.stopped_by + 0.5
        while anyio.current_time() < until:
            await lease.renew(lambda: None)
            await anyio.sleep(0.1)
        await child.send(b"still here")
        assert await child.receive() == [b"still here"]


async def test_the_deadline_ends_its_own_programs_only_and_none_starts_afterwards(tmp_path):
    writers = Writers(tmp_path)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        async with watched(), shell_process("cat") as neighbour:
            async with watched(lease_s=3), shell_process(f"{writers.detached('a')}; cat") as child:
                await writers.started()
                with pytest.raises(ConnectionClosed):
                    await child.receive()
                await eventually(lambda: not writers.alive())
                with pytest.raises(BinaryNotFound, match="this host has lost its lease"):
                    async with shell_process("true"):
                        pass
            await neighbour.send(b"still here")
            assert await neighbour.receive() == [b"still here"]
        assert stranger.poll() is None


@pytest.mark.parametrize("request_sent", [False, True])
async def test_a_program_whose_start_is_cut_short_by_a_freeze_never_runs(
    tmp_path, monkeypatch, request_sent
):
    def freeze_until_the_watchdog_is_gone(*arguments):
        if request_sent:
            send_fds(*arguments)
        while watchdogs():
            time.sleep(0.05)
        if not request_sent:
            send_fds(*arguments)

    send_fds = socket.send_fds
    async with watched(lease_s=2):
        async with shell_process("true"):
            monkeypatch.setattr(socket, "send_fds", freeze_until_the_watchdog_is_gone)
        with pytest.raises(BinaryNotFound):
            async with shell_process("touch ran", cwd=tmp_path):
                pass
    assert not (tmp_path / "ran").exists()
