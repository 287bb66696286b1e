"""Three rules, over seeded sequences of all that can happen to a worktree.

1. The diff is exactly what taking the work changes.
2. An undo takes back the run's own changes and nothing else, and what it replaces is kept.
3. No ignored file, and no clear text of an encrypted one, gets onto a branch.

The judges are plain git and the test's own record of who wrote what. A *cell* is a small file, or
one section of a long file. Every write gives a cell a value that none has had.

`RULES_SEEDS=0:100` runs more seeds.
"""

import itertools
import os
import random
import re
import subprocess
from contextlib import suppress

import pytest

from harness.errors import ConfigError
from harness.workspaces import filters, staging
from harness.workspaces.git import Git
from harness.workspaces.state import StateFile
from harness.workspaces.worktrees import Worktrees
from tests.workspaces.repos import IDENTITY, commit, commit_from_elsewhere, make_repository, sh

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

SEEDS = range(*map(int, os.environ.get("RULES_SEEDS", "0:6").split(":")))
STEPS = 20
SECTIONS = [f"long.txt:{number}" for number in range(5)]
CELLS = ["a.txt", "b.txt", "dir/c.txt", "dir/d.txt", "x.key", "dir/y.key", *SECTIONS]
ROT13 = "tr A-Za-z N-ZA-Mn-za-m"


@pytest.fixture
def anyio_backend():
    return "asyncio"


def long_file(sections):
    return "".join(
        text + "".join(f"filler {number}.{line}\n" for line in range(6))
        for number, text in enumerate(sections)
    )


def cells_of(name, text):
    if name != "long.txt":
        return {name: text}
    return dict(zip(SECTIONS, re.split(r"(?:filler .*\n)+", text), strict=False))


def read(folder):
    found = {}
    for file in folder.rglob("*"):
        name = str(file.relative_to(folder))
        if file.is_file() and name.split("/")[0] != ".git":
            found |= cells_of(name, file.read_text())
    return found


def write(folder, cell, value):
    if cell in SECTIONS:
        cells = cells_of("long.txt", (folder / "long.txt").read_text()) | {cell: value}
        (folder / "long.txt").write_text(long_file(cells.values()))
    elif value is None:
        (folder / cell).unlink(missing_ok=True)
    else:
        (folder / cell).parent.mkdir(exist_ok=True)
        (folder / cell).write_text(value)


def succeeds(folder, script):
    command = ["sh", "-ec", IDENTITY + script]
    return subprocess.run(command, cwd=folder, capture_output=True).returncode == 0


class Killed(BaseException):
    pass


class Day:
    """A repository, one session in it, and the people around them."""

    def __init__(self, folder, seed, monkeypatch):
        self.random = random.Random(seed)
        self.numbers = itertools.count()
        self.folder, self.monkeypatch = folder, monkeypatch
        text = long_file(f"{name}\n" for name in SECTIONS)
        self.repo = make_repository(
            folder / "repo",
            f"""git config filter.rot.clean '{ROT13}'; git config filter.rot.smudge '{ROT13}'
            echo '*.key filter=rot' > .gitattributes; echo .env > .gitignore; echo a > a.txt
            echo SECRET > x.key; printf '{text}' > long.txt""",
        )
        self.review = folder / "review"
        sh(self.repo, f"git worktree add -q --detach {self.review}")
        self.runs = []
        self.env = None
        self.published = self.published_branch = None
        self.files_are_due = False
        """Something has happened that the next call may bring into the files."""

    async def live(self, steps):
        await self.open()
        await self.begin()
        await self.end()
        for step in steps:
            print(step)
            await getattr(self, step)()
            if self.env:
                assert read(self.tree.path).get(".env") == self.env, "rule 2"
        self.judge_branches()
        await self.look()
        self.judge_branches()

    def choose_steps(self):
        weights = {"run": 7, "undo": 5, "colleague": 4, "look": 2, "sync": 2, "edit": 2, "take": 2}
        weights |= {"publish": 2, "merging_run": 2, "ignoring_run": 1, "write_env": 1}
        weights |= {"rebase": 1, "outside_commit": 1, "merge_published": 1, "resolve": 2}
        return self.random.choices(list(weights), list(weights.values()), k=STEPS)

    # The calls under test

    async def open(self):
        self.tree = await Worktrees(self.folder / "worktrees").open("s", self.repo)

    async def begin(self):
        return await self.surviving(lambda: self.tree.begin_run(quiet=True))

    async def end(self):
        return await self.surviving(lambda: self.tree.end_run("A run", quiet=True))

    async def take_back(self, before, after):
        plan = await self.surviving(lambda: self.tree.plan_undo(before, after, "A run"))
        return await self.surviving(lambda: self.tree.restore(plan.commit, plan.newest))

    async def diff(self):
        changes = await self.surviving(lambda: self.tree.changes(quiet=True))
        return changes.patch, changes.conflicts

    async def surviving(self, call):
        """Now and then the host dies before or after some git call. The next one tries again."""
        if self.random.random() < 0.25:
            real_run, real_store, left = Git.run, StateFile.store, self.random.randrange(80)

            async def run(*arguments, **options):
                nonlocal left
                left -= 2
                if left >= -1:
                    output = await real_run(*arguments, **options)
                if left < 0:
                    raise Killed
                return output

            async def store(file):
                if left >= 0:
                    await real_store(file)

            with self.monkeypatch.context() as patch, suppress(Killed):
                patch.setattr(Git, "run", run)
                patch.setattr(StateFile, "store", store)
                return await call()
            print("  killed")
            await self.open()
        return await call()

    # What can happen

    def change(self, folder, count):
        """Returns each cell's old and new value."""
        now, changes = read(folder), {}
        for cell in self.random.sample(CELLS, count):
            value = f"{'SECRET' if cell.endswith('.key') else 'text'} {next(self.numbers)}\n"
            if cell in now and cell not in SECTIONS and self.random.random() < 0.25:
                value = None
            write(folder, cell, value)
            changes[cell] = now.get(cell), value
        return changes

    async def run(self, first=":", work=None):
        before = await self.begin()
        sh(self.tree.path, first)
        if work:
            now = read(self.tree.path)
            changes = {cell: (now.get(cell), value) for cell, value in work(now).items()}
            for cell, (_, value) in changes.items():
                write(self.tree.path, cell, value)
        else:
            changes = self.change(self.tree.path, self.random.randrange(3))
        print(" ", changes)
        self.runs.append((before, await self.end(), changes))

    async def merging_run(self):
        await self.run("git merge -q --no-edit main || git merge --abort")

    async def ignoring_run(self):
        await self.run(work=lambda _: {".gitignore": f"other-{next(self.numbers)}\n"})

    async def resolve(self):
        def work(now):
            marked = [cell for cell, value in now.items() if "<<<<<<<" in value]
            notes = [cell for cell in now if cell.endswith(".midturn-conflict")]
            return {cell: f"text {next(self.numbers)}\n" for cell in marked} | dict.fromkeys(notes)

        await self.run(work=work)
        assert await self.tree.conflicts() == ()

    async def edit(self):
        self.change(self.tree.path, 1)

    async def write_env(self):
        if succeeds(self.tree.path, "git check-ignore .env"):
            self.env = f"SECRET {next(self.numbers)}\n"
            write(self.tree.path, ".env", self.env)

    async def outside_commit(self):
        name = f"person-{next(self.numbers)}.txt"
        commit_from_elsewhere(self.repo, self.tree.branch, f"echo {name} > {name}")
        await self.begin()
        await self.end()
        assert name in read(self.tree.path)

    async def colleague(self):
        print(" ", self.change(self.repo, self.random.randrange(2)))
        number = next(self.numbers)
        commit(self.repo, f"echo theirs {number} > theirs-{number}.txt")
        self.files_are_due = True

    async def rebase(self):
        await self.diff()
        sh(self.tree.path, "git rebase -q main || git rebase --abort")

    async def sync(self):
        try:
            await self.surviving(lambda: self.tree.sync())
        except ConfigError as error:
            assert "must be resolved" in str(error)
            return
        theirs = {cell for cell in read(self.repo) if cell.startswith("theirs")}
        assert theirs <= read(self.tree.path).keys()

    async def take(self):
        if await self.look():
            recipe = f"git merge -q --squash {self.tree.branch}; git commit -qm taken --allow-empty"
            sh(self.repo, recipe)
            self.files_are_due = True

    async def publish(self):
        is_clean = await self.look()
        patch, conflicts = await self.diff()
        try:
            published = await self.surviving(lambda: self.tree.publish("The work"))
        except ConfigError as error:
            assert conflicts or not patch or "sync first" in str(error), error
            return
        if published.branch == self.published_branch:
            assert succeeds(
                self.repo, f"git merge-base --is-ancestor {self.published} {published.branch}"
            )
        self.published_branch = published.branch
        self.published = published.commit
        assert not succeeds(self.repo, f"git grep '^<<<<<<<' {published.commit}")
        if is_clean:
            assert self.merged(published.branch) == self.patched(patch), "rule 1"

    async def merge_published(self):
        if self.published:
            how = self.random.choice(["--squash", "--no-ff", "--ff"])
            merge = f"git merge -q --no-edit {how} {self.published} && git commit -qm taken"
            sh(self.repo, f"{merge} || git reset -q --hard")
            self.files_are_due = True

    # The judges

    def merged(self, branch):
        """The tree that a squash merge gives main, or `None` if it conflicts."""
        sh(self.review, "git reset -q --hard main")
        if succeeds(self.review, f"git merge --squash {branch}"):
            return sh(self.review, "git write-tree")
        return None

    def patched(self, patch):
        (self.folder / "patch").write_bytes(patch)
        own_index = f"export GIT_INDEX_FILE={self.folder}/index"
        apply = "git read-tree main; git apply --cached --allow-empty ../patch"
        assert succeeds(self.review, f"{own_index}; {apply}"), "rule 1"
        return sh(self.review, f"{own_index}; git write-tree")

    async def look(self):
        """Returns whether the work can be taken."""
        patch, conflicts = await self.diff()
        self.files_are_due = False
        assert sh(self.tree.path, "git status --porcelain -uno") == ""
        assert b"theirs" not in patch, "rule 1"
        merged = self.merged(self.tree.branch)
        if merged is None:
            assert conflicts, "rule 1"
        else:
            assert merged == self.patched(patch), "rule 1"
        return merged is not None and not conflicts

    async def undo(self):
        if not self.runs:
            return
        if self.files_are_due:
            await self.look()
        before, after, changes = self.runs[-1]
        earlier = read(self.tree.path)
        is_untouched = all(earlier.get(cell) in values for cell, values in changes.items())
        try:
            kept = await self.take_back(before, after)
        except ConfigError as error:
            print(" ", error)
            assert read(self.tree.path) == earlier and not is_untouched, "rule 2"
            return
        self.runs.pop()
        wanted = earlier | {cell: old for cell, (old, _) in changes.items()}
        wanted = {cell: value for cell, value in wanted.items() if value is not None}
        assert is_untouched and read(self.tree.path) == wanted, "rule 2"
        sh(self.review, f"git reset -q --hard {kept}")
        assert read(self.review) == {c: v for c, v in earlier.items() if c != ".env"}, "rule 2"

    def judge_branches(self):
        objects = "git rev-list --objects --no-object-names --branches --reflog"
        assert "SECRET" not in sh(self.repo, f"{objects} | git cat-file --batch"), "rule 3"


@pytest.mark.parametrize("seed", SEEDS)
async def test_the_rules_hold(tmp_path, monkeypatch, seed):
    day = Day(tmp_path, seed, monkeypatch)
    await day.live(day.choose_steps())


# Each of these puts back one thing that 0.2.0 did.


class DiffFromTheStart(Day):
    async def diff(self):
        await self.tree.checkpoint()
        start = f"refs/{self.tree.branch}/base"
        return f"{sh(self.repo, f'git diff {start} {self.tree.branch}')}\n".lstrip().encode(), ()


class UndoToTheCheckpoint(Day):
    async def take_back(self, before, after):
        return await self.tree.restore(before, await self.tree.checkpoint())


class NoFilters(Day):
    async def open(self):
        self.monkeypatch.setattr(filters, "confined", lambda *_: {})
        self.monkeypatch.setattr(filters, "defined_in", lambda _: set())
        await super().open()


class OnlyTodaysIgnoreRules(Day):
    async def open(self):
        self.monkeypatch.setattr(staging, "entry_covering", lambda *_: None)
        await super().open()


@pytest.mark.parametrize(
    ("old", "steps", "rule"),
    [
        (DiffFromTheStart, "run colleague merging_run", 1),
        (UndoToTheCheckpoint, "run colleague merging_run undo", 2),
        (UndoToTheCheckpoint, "run edit edit edit undo", 2),
        (NoFilters, "run run run run run", 3),
        (OnlyTodaysIgnoreRules, "write_env ignoring_run", 3),
    ],
)
async def test_the_judges_catch_the_old_behaviour(tmp_path, monkeypatch, old, steps, rule):
    with pytest.raises(AssertionError, match=f"^rule {rule}"):
        await old(tmp_path, 1, monkeypatch).live(steps.split())
