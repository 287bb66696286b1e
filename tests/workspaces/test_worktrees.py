"""The git layer, on real repositories. No git identity is configured in these tests."""

import os
import shutil
import signal
import subprocess

import anyio
import pytest

from harness.errors import ConfigError
from harness.workspaces import git, history, repository
from harness.workspaces.worktrees import Worktrees
from tests.watching import eventually, processes
from tests.workspaces.repos import contents, make_repository, names, sh

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    """Only the test of cancellation differs by backend."""
    return "asyncio"


async def begun(worktrees, folder, session="s"):
    tree = await worktrees.open(session, folder)
    return tree, await tree.checkpoint()


async def test_every_kind_of_change_is_listed_saved_and_undone(tmp_path, worktrees):
    repo = make_repository(
        tmp_path / "repo",
        """for f in same edited deleted run to-folder to-link to-pipe; do echo $f > $f; done
        seq 50 > old; mkdir to-file; echo x > to-file/x; echo '* text=auto -diff' > .gitattributes
        echo '*.log' > .gitignore""",
    )
    tree, before = await begun(worktrees, repo)
    original = contents(tree.path)
    assert original == contents(repo)
    sh(
        tree.path,
        r"""printf 'EDITED\n' > edited; rm deleted; mv old new; chmod +x run; touch same
        rm -r to-folder to-link to-file to-pipe; mkdir to-folder; echo y > to-folder/y
        ln -s same to-link; echo z > to-file; mkfifo to-pipe; printf 'a\n' > lf
        echo l > a.log""",
    )
    odd = ["-rf", "a b", "new\nline", ":(top)*", 'q"\\', "é", "100%b"]
    for name in [*odd, os.fsdecode(b"\xff")]:
        (tree.path / name).write_text("odd")
    expected = "edited deleted old new run to-folder to-folder/y to-link to-file to-file/x to-pipe"
    expected = sorted([*expected.split(), "lf", *odd, "\ufffd"])

    assert names(tree.path, await tree.changed_files(before)) == expected
    patch = (await tree.changes(quiet=False)).patch.decode(errors="replace")
    for part in ("-edited\n+EDITED\n", "rename from old", "new mode 100755", "mode 120000"):
        assert part in patch
    changed = contents(tree.path)
    after = await tree.checkpoint()
    assert names(tree.path, await tree.changed_files(before, after)) == expected
    assert sh(repo, f"git rev-parse {tree.branch}") == after == await tree.checkpoint()

    kept = await tree.restore(before)
    assert contents(tree.path) == original | {"a.log": (b"l\n", False)}
    assert sh(tree.path, "git status --porcelain") == ""
    await tree.restore(kept)
    assert contents(tree.path) == changed


async def test_an_undo_takes_files_that_only_the_run_ignored(repo, worktrees):
    tree, before = await begun(worktrees, repo)
    await tree.begin_run(quiet=True)
    sh(tree.path, "echo built > .gitignore; mkdir built; echo x > built/x; echo new > a.txt")
    changed = contents(tree.path)
    plan = await tree.plan_undo(before, await tree.end_run("Build", quiet=True), "Build")
    kept = await tree.restore(plan.commit, plan.newest)
    assert contents(tree.path) == contents(repo)
    assert sh(repo, f"git log --format=%h {tree.branch} -- built") == ""
    sh(tree.path, f"git restore --source {kept} .")
    assert contents(tree.path) == changed


async def test_an_undo_gets_into_a_folder_that_was_made_read_only(repo, worktrees):
    tree, before = await begun(worktrees, repo)
    sh(tree.path, "echo new > sub/new; echo changed > sub/b.txt; chmod 555 sub")
    await tree.restore(before)
    assert contents(tree.path) == contents(repo)
    assert (tree.path / "sub").stat().st_mode & 0o777 == 0o755  # Root gets in anyway.


async def test_a_dirty_checkout_is_neither_copied_nor_touched(repo, worktrees, monkeypatch):
    sh(repo, "echo s > a.txt; git stash -q; echo staged > a.txt; git add .; echo u > untracked")
    (repo / ".git/info/exclude").write_text("private\n")
    look = "git --no-optional-locks status -sb; git stash list; cksum .git/index .git/config"
    state = contents(repo), sh(repo, look)
    with monkeypatch.context() as patch:
        patch.setenv("GIT_INDEX_FILE", str(repo / ".git/index"))  # As inside one of git's hooks.
        tree, before = await begun(worktrees, repo / "sub")
        assert tree.cwd == tree.path / "sub"
        assert set(contents(tree.path)) == {"a.txt", "sub/b.txt"}
        assert (tree.path / "a.txt").read_text() == "one\n"
        (tree.cwd / "b.txt").write_text("undone")
        await tree.restore(before)
        (tree.cwd / "b.txt").write_text("mine")
        (tree.cwd / "private").write_text("ignored")
        with pytest.raises(ConfigError, match="no commit can hold 'sub/private'"):
            await worktrees.remove("s")
        (tree.cwd / "private").unlink()
        await worktrees.remove("s")
    assert (contents(repo), sh(repo, look)) == state
    assert sh(repo, f"git diff --name-only main {tree.branch}") == "sub/b.txt"
    assert not tree.path.exists()
    assert sh(repo, "git worktree list | wc -l; git for-each-ref refs/midturn; git fsck") == "1"

    again, start = await begun(worktrees, repo)
    assert (again.branch, start) == (f"{tree.branch}-2", before)


@pytest.mark.parametrize("hashes", ["sha1", "sha256"])
async def test_a_repository_with_no_commit(tmp_path, worktrees, hashes):
    sh(tmp_path, f"git init -q --object-format={hashes} new; mkdir new/sub")
    tree, before = await begun(worktrees, tmp_path / "new/sub")
    tree.prepare_cwd()
    (tree.cwd / "a").write_text("first")
    assert names(tree.path, await tree.changed_files(before)) == ["sub/a"]
    await tree.checkpoint()
    assert sh(tmp_path / "new", f"git merge -q {tree.branch}; cat sub/a") == "first"


async def test_what_cannot_have_a_worktree_is_named(tmp_path, repo, worktrees, monkeypatch):
    sh(tmp_path, "mkdir plain; git init -q --bare bare")
    for name in ("plain", "bare", "missing", "repo/.git"):
        with pytest.raises(ConfigError, match=f"cannot make a worktree of {tmp_path / name}: "):
            await worktrees.open("s", tmp_path / name)
    monkeypatch.setenv("PATH", str(tmp_path / "plain"))
    with pytest.raises(ConfigError, match="need the git program"):
        await worktrees.open("s", repo)
    assert not worktrees.root.exists()


@pytest.mark.slow
async def test_twenty_sessions_with_awkward_keys_at_once(repo, worktrees):
    keys = ["a/b", "a-b", "A/B", "a", "..", "../..", ".", "x.lock", "-f", "@{1}", "é\n", "HEAD"]
    keys += ["k" * 511 + str(digit) for digit in range(8)]
    branches = {}

    async def work(key):
        tree, _ = await begun(worktrees, repo, key)
        assert tree.path.resolve().is_relative_to(worktrees.root)
        (tree.path / "a.txt").write_text(ascii(key))
        await tree.checkpoint()
        branches[key] = tree.branch

    async with anyio.create_task_group() as tasks:
        for key in keys:
            tasks.start_soon(work, key)
    await worktrees.remove_all()
    assert not worktrees.root.exists()
    for key in keys:
        assert sh(repo, f"git show {branches[key]}:a.txt") == ascii(key)


@pytest.mark.parametrize(
    "damage",
    [
        "rm -rf {path}",
        "rm -rf {path}; mkdir {path}",
        "rm -rf {root}",
        "git worktree remove {path}",
        "rm {path}/.git; git worktree prune",
        "git update-ref -d refs/heads/{branch}",
        "rm -rf {path}/../git",
        "touch {path}/../git/index.lock",
    ],
)
async def test_what_was_deleted_by_hand_comes_back(repo, worktrees, damage):
    tree, before = await begun(worktrees, repo)
    (tree.path / "a.txt").write_text("saved")
    saved = await tree.checkpoint()
    sh(repo, damage.format(path=tree.path, root=worktrees.root, branch=tree.branch))
    again, now = await begun(Worktrees(worktrees.root), repo)
    assert (again.path, now, await again.base()) == (tree.path, saved, before)
    assert sh(tree.path, "git status -sb; cat a.txt") == f"## {tree.branch}\nsaved"
    await again.restore(before)


async def test_the_locks_of_a_git_that_was_killed_do_not_stay_in_the_way(
    repo, worktrees, monkeypatch
):
    monkeypatch.setattr(repository, "_STALE_LOCK_S", 0.05)
    tree, _ = await begun(worktrees, repo)
    (repo / f".git/refs/heads/{tree.branch}.lock").touch()
    (repo / f".git/refs/{tree.branch}/base.lock").touch()
    (repo / ".git/refs/heads/main.lock").touch()
    (tree.path / "a.txt").write_text("saved")
    await worktrees.remove("s")
    assert sh(repo, f"git show {tree.branch}:a.txt") == "saved"
    assert sh(repo, "find .git -name '*.lock'") == ".git/refs/heads/main.lock"


async def test_a_branch_that_the_user_has_checked_out_is_not_moved(repo, worktrees):
    tree, _ = await begun(worktrees, repo)
    sh(repo, f"git worktree remove {tree.path}; git switch -q {tree.branch}")
    with pytest.raises(ConfigError, match=f"checked out in {repo}"):
        await tree.checkpoint()


async def test_a_persons_commit_in_the_worktree_is_built_on(repo, worktrees):
    tree, _ = await begun(worktrees, repo)
    theirs = sh(
        tree.path,
        "echo f > .gitignore; echo f > f; git add -f .; git commit -qm mine; git rev-parse HEAD",
    )
    assert await tree.checkpoint() == theirs
    (tree.path / "a.txt").write_text("later")
    after = await tree.checkpoint()
    assert sh(repo, f"git rev-parse {after}^; git show {after}:f") == f"{theirs}\nf"


async def test_a_start_and_a_long_diff(repo, worktrees, monkeypatch):
    tree, _ = await begun(worktrees, repo)
    (tree.path / "a.txt").write_text("line\n" * 100_000)
    await worktrees.copy(tree, await tree.checkpoint(), "copy", repo)
    copy = await worktrees.open("copy", repo)
    monkeypatch.setattr(history, "MAX_DIFF_BYTES", 1000)
    patch = (await copy.changes(quiet=True)).patch.decode()
    assert "+line\n" in patch
    assert patch[1000:] == "\n[cut at 1,000 bytes]\n"
    assert contents(copy.path) == contents(tree.path)


async def test_a_worktree_whose_work_cannot_be_saved_is_kept(repo, worktrees):
    tree, before = await begun(worktrees, repo)
    sh(tree.path, "git init -q new; git init -q new/deeper; echo x > new/x; echo y > new/deeper/y")
    # Git trusts its cache of untracked files only for folders that are older than the index.
    sh(tree.path, "touch -d '1 minute ago' . new new/deeper")
    assert names(tree.path, await tree.changed_files(before)) == ["new/deeper/y", "new/x"]
    with pytest.raises(ConfigError, match=r"is kept, as no commit can hold 'new/\.git'"):
        await worktrees.remove("s")
    assert sh(repo, f"git show {tree.branch}:new/deeper/y") == "y"

    shutil.rmtree(repo)
    with pytest.raises(ConfigError, match=str(repo)):
        await worktrees.remove_all()
    assert (tree.path / "new/x").exists()


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_git_that_hangs_ends_with_its_caller_or_its_deadline(
    repo, worktrees, monkeypatch, anyio_backend
):
    def gits():
        return processes(lambda parent, line: parent == os.getpid() and " status " in line)

    tree, before = await begun(worktrees, repo)
    os.mkfifo(tree.path / ".gitignore")  # git waits for ever to read it.
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(tree.checkpoint)
        await eventually(gits)
        tasks.cancel_scope.cancel()
    assert not gits()
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="did not finish"):
        patch.setattr(git, "DEADLINE_S", 0.2)
        await tree.checkpoint()
    assert not gits()
    (tree.path / ".gitignore").unlink()
    assert await tree.checkpoint() == before


async def test_a_git_whose_caller_leaves_as_it_starts_is_asked_to_end(tmp_path, monkeypatch):
    """A git that is killed instead leaves its lock files, and nobody waits for its end."""
    started = []

    class CancellingPopen(subprocess.Popen):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            started.append(self)
            caller.cancel()

    os.mkfifo(tmp_path / "pipe")  # git waits for ever to read it.
    monkeypatch.setattr(subprocess, "Popen", CancellingPopen)
    with anyio.CancelScope() as caller:
        await git.Git(tmp_path).run("hash-object", "pipe", cwd=tmp_path, variables={})
    assert [process.returncode for process in started] == [-signal.SIGTERM]
