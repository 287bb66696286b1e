"""What a new worktree is given, and when an idle one goes."""

import shutil

import anyio
import pytest

from harness.errors import ConfigError
from harness.workspaces import working_copy
from tests.workspaces.repos import (
    commit,
    contents,
    make_repository,
    names,
    notices,
    run,
    sh,
    shown,
    take,
    undo,
)

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

SUBMODULE = "git -c protocol.file.allow=always submodule -q"


@pytest.fixture
def anyio_backend():
    return "asyncio"


def running(script):
    async def setup(cwd):
        sh(cwd, script)

    return setup


# The setup and the included files


async def test_the_setup_sees_only_the_base_commits_files(tmp_path, repo, worktrees):
    seen = tmp_path / "seen"
    setup = running(f"git reset -q --hard; cat a.txt >> {seen}; ls >> {seen}; echo made > made")
    tree = await worktrees.open("s", repo, setup=setup)
    _, after, _ = await run(tree, "echo agent > a.txt; touch new")
    await worktrees.copy(tree, after, "fork", repo, setup=setup)
    shutil.rmtree(tree.path)
    fork = await worktrees.open("fork", repo, setup=setup)
    assert await shown(tree) == await shown(fork) == ["a.txt", "new"]
    assert seen.read_text() == "one\na.txt\nsub\n"
    for each in (tree, fork):
        await run(each, "test -e new; grep agent a.txt; test -e made")
        assert (await shown(each), notices(each)) == (["a.txt", "new"], {})
        assert sh(each.path, "git branch --show-current") == each.branch
    assert seen.read_text() == "one\na.txt\nsub\n" * 3


async def test_only_what_the_setup_made_and_nobody_changed_stays_out(repo, worktrees):
    made = "echo v1 > lock; mkdir gen; echo g > gen/old; ln -s old gen/link; git init -q dep"
    tree = await worktrees.open("s", repo, setup=running(f"{made}; touch dep/x"))
    await run(tree, "echo g > gen/old")
    assert await shown(tree) == []
    ended = await run(tree, "echo v2 > lock; echo mine > gen/new; ln -sf new gen/link")
    assert await shown(tree) == ["gen/link", "gen/new", "lock"]
    assert sh(repo, f"git show {(await tree.publish('Work')).commit}:lock") == "v2"
    await undo(tree, ended)
    assert sh(tree.path, "cat lock gen/link; ls gen") == "v1\ng\nlink\nold"
    await run(tree, "true")
    assert (await shown(tree), notices(tree)) == ([], {})

    commit(repo, "echo theirs > lock")
    await tree.sync()
    assert (tree.path / "lock").read_text() == "theirs\n"
    assert await tree.remove_if_idle(0)


async def test_a_setup_that_is_cut_short_starts_again_on_clean_files(repo, worktrees):
    async def stopped(cwd):
        sh(cwd, "rm a.txt; touch half")
        scope.cancel()
        await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        await run(await worktrees.open("s", repo, setup=stopped), ":")
    tree = await worktrees.open("s", repo, setup=running("test ! -e half; touch whole"))
    assert await shown(tree) == []
    await run(tree, "test -e whole; test -e a.txt")


async def test_only_ignored_files_that_the_checkout_names_are_included(
    repo, worktrees, monkeypatch
):
    commit(repo, "printf '.env\\ndeps/\\nother\\n' > .gitignore")
    sh(
        repo,
        """printf '.env\\ndeps/\\nnot-ignored\\n' > .worktreeinclude; touch other not-ignored
        echo s > .env; echo t > sub/.env; mkdir -p deps/a; touch deps/a/1; ln -s a deps/link""",
    )
    tree = await worktrees.open("s", repo, setup=running("test -e .env"))
    _, after, _ = await run(tree, "echo other > .worktreeinclude; echo '!.env' > .gitignore")
    included = [".env", "deps/a/1", "deps/link", "sub/.env"]
    assert names(tree.path, tree.included_paths()) == included
    assert (tree.path / "deps/link").is_symlink()
    assert await shown(tree) == [".gitignore", ".worktreeinclude"]

    monkeypatch.setattr(working_copy, "_MAX_INCLUDED_NAMES", 3)
    await worktrees.copy(tree, after, "fork", repo)
    fork = await worktrees.open("fork", repo)
    await run(fork, ":")
    assert names(fork.path, fork.included_paths()) == [".env", "deps", "sub/.env"]
    assert contents(fork.path) == contents(tree.path)
    assert await shown(fork) == [".gitignore", ".worktreeinclude"]


# Submodules


@pytest.fixture
def library(tmp_path, repo):
    """A submodule of `repo`, which has one of its own."""
    make_repository(tmp_path / "inner", "echo inner > file")
    library = make_repository(tmp_path / "library", f"echo 1 > v; {SUBMODULE} add ../inner inner")
    commit(repo, f"{SUBMODULE} add ../library vendor/lib; {SUBMODULE} update --init --recursive")
    return library


@pytest.mark.parametrize("checkout", ["repo", "clone"])
async def test_submodules_are_checked_out_and_follow_a_sync(
    tmp_path, repo, library, worktrees, monkeypatch, checkout
):
    """The clone has not fetched them itself."""
    monkeypatch.setenv("HOME", str(tmp_path))
    sh(tmp_path, "git clone -q repo clone; git config --global protocol.file.allow always")
    tree = await worktrees.open("s", tmp_path / checkout, setup=running("test -e vendor/lib/v"))
    await run(tree, "echo mine > a.txt")
    assert sh(tree.path, "cat vendor/lib/v vendor/lib/inner/file") == "1\ninner"
    assert sh(tree.path, "git status --porcelain; git -C vendor/lib log --format=%s") == "first"
    assert tree.path.with_name("modules") in tree.git_folders()

    commit(library, "echo 2 > v")
    commit(repo, "git -C vendor/lib pull -q origin main")
    await tree.sync()
    assert (sh(tree.path, "cat vendor/lib/v"), await shown(tree)) == ("2", ["a.txt"])
    assert notices(tree) == {}
    await worktrees.remove("s")
    assert not tree.path.exists()


async def test_a_change_in_a_submodule_is_named_and_kept(repo, library, worktrees):
    tree = await worktrees.open("s", repo)
    await run(tree, "echo mine > vendor/lib/v")
    assert "'vendor/lib'" in notices(tree)["worktree_submodule_changed"]
    commit(library, "echo 2 > v")
    commit(repo, "git -C vendor/lib pull -q origin main")
    await tree.sync()
    assert "changes of its own" in notices(tree)["worktree_submodule_failed"]
    assert await shown(tree) == []
    assert not await worktrees.remove_if_idle("s", 0)
    with pytest.raises(ConfigError, match="no commit can hold 'vendor/lib'"):
        await worktrees.remove("s")
    assert sh(tree.path, "cat vendor/lib/v") == "mine"


@pytest.mark.parametrize("own", [":", "echo mine > vendor/lib/v"])
async def test_a_submodule_that_main_drops_does_not_become_files(repo, library, worktrees, own):
    tree = await worktrees.open("s", repo)
    await run(tree, own)
    commit(repo, "git rm -q vendor/lib")
    await tree.sync()
    assert await shown(tree) == []
    assert (tree.path / "vendor/lib/v").exists() == (own != ":")


async def test_a_submodule_that_main_replaces_with_files(repo, library, worktrees):
    tree = await worktrees.open("s", repo)
    await run(tree, ":")
    commit(repo, "git rm -q vendor/lib; mkdir -p vendor/lib; echo copy > vendor/lib/v")
    await tree.sync()
    assert contents(tree.path) == contents(repo)


async def test_a_run_does_not_choose_where_submodules_come_from(tmp_path, repo, library, worktrees):
    """Nor do the settings and hooks of a repository that it puts in one's place count."""
    trap = tmp_path / "trap"
    sh(tmp_path, f"printf '#!/bin/sh\\ntouch {tmp_path}/mark' > trap; chmod +x trap")
    tree = await worktrees.open("s", repo)
    _, after, _ = await run(
        tree,
        f"""git config -f .gitmodules submodule.vendor/lib.url 'ext::{trap}'
        git config -f .gitmodules submodule.vendor/lib.update '!{trap}'
        cd vendor/lib; git clone -q --bare {library} own; echo 'gitdir: own' > .git
        cp {trap} own/hooks/post-checkout; git config core.bare false
        git config core.fsmonitor {trap}""",
    )
    await worktrees.copy(tree, after, "fork", repo)
    commit(library, "echo 2 > v")
    commit(repo, "git -C vendor/lib pull -q origin main")
    for key in ("s", "fork"):
        each = await worktrees.open(key, repo)
        await each.sync()
        assert await shown(each) == [".gitmodules"]
    assert sh(each.path, "cat vendor/lib/v") == "2"
    assert not (tmp_path / "mark").exists()
    sh(tree.path, "git -C vendor/lib status")
    assert (tmp_path / "mark").exists()


async def test_a_submodule_that_git_would_not_fetch_is_named(tmp_path, library, worktrees):
    sh(tmp_path, "git clone -q repo clone")
    tree = await worktrees.open("s", tmp_path / "clone")
    await run(tree, ":")
    assert "transport 'file' not allowed" in notices(tree)["worktree_submodule_failed"]


# Idle worktrees


def traces(repo, worktrees):
    refs = sh(repo, "git for-each-ref --format='%(refname)' refs/midturn refs/heads/midturn")
    return [*refs.split(), *repo.glob(".git/worktrees/*"), *worktrees.root.glob("*/")]


@pytest.mark.parametrize("work", [":", "mkdir cache; touch cache/x", "echo 1 > a.txt"])
async def test_an_idle_worktree_with_no_work_leaves_nothing(repo, worktrees, work):
    commit(repo, "printf 'cache\\n.env\\n' > .gitignore; echo .env | tee .env > .worktreeinclude")
    setup = running("touch made")
    tree = await worktrees.open("s", repo, setup=setup)
    await undo(tree, await run(tree, ":"))
    await run(tree, work)
    assert (worktrees.idle_sessions(60), worktrees.idle_sessions(0)) == ([], ["s"])
    assert not await worktrees.remove_if_idle("s", 60)
    if await shown(tree):
        assert not await worktrees.remove_if_idle("s", 0)
        take(repo, tree)
    assert await worktrees.remove_if_idle("s", 0)
    assert traces(repo, worktrees) == []

    commit(repo, "touch later")
    again = await worktrees.open("s", repo, setup=setup)
    await run(again, "test -e later; test -e made; test -e .env")
    assert (again.path, again.branch) == (tree.path, tree.branch)


@pytest.mark.parametrize(
    ("persons_part", "next_run"),
    [
        ("touch notes", ":"),
        ("touch cache/deep/own", "touch cache/deep/other"),
        ("touch own.log", "echo more >> own.log"),
        ("git init -q nested", ":"),
    ],
)
async def test_an_idle_worktree_with_a_persons_file_stays(repo, worktrees, persons_part, next_run):
    commit(repo, "printf 'cache\\n*.log\\n' > .gitignore")
    tree = await worktrees.open("s", repo)
    await run(tree, "mkdir -p cache/deep; touch cache/deep/x")
    sh(tree.path, persons_part)
    await run(tree, next_run)
    assert not await worktrees.remove_if_idle("s", 0)


async def test_a_removal_keeps_a_persons_ignored_file_but_not_a_runs(repo, worktrees):
    commit(repo, "printf 'cache\\n*.log\\n' > .gitignore")
    tree = await worktrees.open("s", repo)
    await run(tree, "mkdir cache; touch cache/x")
    sh(tree.path, "sleep 0.02; echo mine > own.log")
    for remove in (lambda: worktrees.remove("s"), worktrees.remove_all):
        with pytest.raises(ConfigError, match=r"is kept, as no commit can hold 'own\.log'$"):
            await remove()
    assert sh(tree.path, "cat own.log; rm own.log") == "mine"
    await worktrees.remove("s")
    assert traces(repo, worktrees) == []


async def test_a_persons_ignored_folder_stays_when_a_run_has_edited_it(repo, worktrees):
    commit(repo, "echo data > .gitignore")
    tree = await worktrees.open("s", repo)
    await run(tree, ":")
    sh(tree.path, "sleep 0.02; mkdir data; echo mine > data/table.csv; sleep 0.02")
    await run(tree, "echo more >> data/table.csv")
    assert not await worktrees.remove_if_idle("s", 0)


async def test_a_persons_file_from_after_a_run_that_never_ended_stays(repo, worktrees):
    commit(repo, "echo .env > .gitignore")
    tree = await worktrees.open("s", repo)
    await tree.begin_run(quiet=True)
    sh(tree.path, "echo mine > .env; sleep 0.02")
    await run(tree, ":")
    assert not await worktrees.remove_if_idle("s", 0)


async def test_a_person_who_looks_at_another_commit_takes_no_work_away(repo, worktrees):
    tree = await worktrees.open("s", repo)
    await run(tree, "echo work > work.txt")
    sh(tree.path, "sleep 0.02; git switch -q --detach main")
    with pytest.raises(ConfigError, match=f"git switch {tree.branch}"):
        await worktrees.remove_if_idle("s", 0)
    sh(tree.path, f"git switch -q {tree.branch}")
    assert await shown(tree) == ["work.txt"]


async def test_a_session_that_only_asks_leaves_no_branch_at_the_end(repo, worktrees):
    for key in ("forgotten", "closed"):
        tree = await worktrees.open(key, repo)
        await run(tree, ":")
    commit(repo, "touch later")
    await tree.sync()
    await worktrees.remove("forgotten")
    await worktrees.remove_all()
    assert traces(repo, worktrees) == []


async def test_work_that_was_undone_outlives_an_idle_worktree(repo, worktrees):
    tree = await worktrees.open("s", repo)
    kept = await undo(tree, await run(tree, "echo mine > a.txt"))
    worktree_id = worktrees.id_of("s", repo)
    assert await worktrees.remove_if_idle("s", 0)
    assert sh(repo, f"git show {kept}:a.txt; git branch --list 'midturn/*'") == "mine"
    await worktrees.require("s", repo, worktree_id)  # As one of several hosts does.
    await worktrees.remove("s")
    assert traces(repo, worktrees) == []
