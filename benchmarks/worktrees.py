"""What a role and a worktree add to a run, in a large repository."""

import asyncio
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.common import Row, ask, harness_on_standin, isolated

FILES = 50_000
FILES_IN_A_FOLDER = 10
ROUNDS = 11


def git(folder, *arguments):
    author = "-c", "user.name=Benchmark", "-c", "user.email=benchmark@localhost"
    # Packing in the background would run into the measurement.
    command = ["git", *author, "-c", "gc.auto=0", "-c", "maintenance.auto=false", *arguments]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)


def fill(repository):
    for number in range(FILES):
        folder, name = divmod(number, FILES_IN_A_FOLDER)
        file = repository / f"{folder // 100}/{folder}/{name}.txt"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{folder // 100} {name}\n")
    git(repository, "init", "-q")
    git(repository, "add", ".")
    git(repository, "commit", "-m", "Add the files")


async def seconds(work):
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def run_times(repository):
    """Of a plain run, one in a worktree, one that finds a file changed, and a `git status`."""
    from harness import Profile, Role

    options = {
        "profiles": {"large": Profile(cwd=repository, worktree=True)},
        "roles": {"member": Role(sandbox="workspace-write")},
    }
    async with (
        harness_on_standin(durable=True) as (plain, _),
        harness_on_standin(durable=True, **options) as (agent, folder),
    ):
        await agent.configure("s", profile="large")
        first = await seconds(ask(agent, "s", role="member"))
        [files] = folder.glob("state/worktrees/*/*/files")
        await asyncio.sleep(2)  # git reads every file that is as new as its index.
        rounds = []
        for number in range(ROUNDS):
            bare = await seconds(ask(plain, "s"))
            unchanged = await seconds(ask(agent, "s", role="member"))
            (files / "0/0/0.txt").write_text("x" * number)
            changed = await seconds(ask(agent, "s", role="member"))
            status = await seconds(asyncio.to_thread(git, repository, "status"))
            rounds.append((unchanged - bare, changed - bare, status))
    return first, *map(statistics.median, zip(*rounds, strict=True))


def worktree():
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as name:
        repository = Path(name).resolve()
        fill(repository)
        first, unchanged, changed, status = isolated(run_times, repository)
    yield Row(
        f"A run with a role and a worktree, among {FILES:,} files",
        f"{unchanged * 1e3:.0f} ms more, or {changed * 1e3:.0f} with a file to commit; "
        f"`git status` {status * 1e3:.0f} ms; the first run {first:.1f} s",
        f"{unchanged / status:.1f} times `git status`, or {changed / status:.1f}",
        "2",
        max(unchanged, changed) <= 2 * status,
    )
