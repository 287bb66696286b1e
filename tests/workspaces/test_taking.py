"""A session's work beside its base branch: diff, undo, sync and publish, on real repositories."""

import shutil

import pytest

from harness.errors import ConfigError
from harness.workspaces import staging
from harness.workspaces.history import FileChange
from harness.workspaces.private_git import PrivateGit
from harness.workspaces.worktree import Behind
from tests.workspaces.repos import (
    commit,
    commit_from_elsewhere,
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


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def tree(repo, worktrees):
    return await worktrees.open("s", repo)


def history_of(repo, path):
    return sh(repo, f"git log --branches --format=%s -- {path}")


# Undo


@pytest.mark.parametrize("merge", ["merge -q --no-edit", "rebase -q"])
async def test_an_undo_keeps_what_the_run_merged_in(repo, tree, merge):
    await run(tree, "echo mine > mine.txt")
    commit(repo, "echo theirs > theirs.txt")
    second = await run(tree, f"git {merge} main; echo more > more.txt")
    assert names(tree.path, await tree.changed_files(*second[:2])) == ["more.txt"]
    assert await shown(tree) == ["mine.txt", "more.txt"]
    await undo(tree, second)
    assert await shown(tree) == take(repo, tree) == ["mine.txt"]
    assert sh(repo, "cat mine.txt theirs.txt") == "mine\ntheirs"


async def test_an_undo_of_a_merging_run_that_main_has_merged_in_turn(repo, tree):
    await run(tree, "echo mine > mine.txt")
    commit(repo, "echo theirs > theirs.txt")
    second = await run(tree, "git merge -q --no-edit main; echo more > more.txt")
    sh(repo, f"git merge -q {tree.branch}")
    await undo(tree, second)
    assert await shown(tree) == ["more.txt"]


async def test_a_merge_that_a_run_leaves_at_a_conflict_is_concluded(repo, tree):
    await run(tree, "echo mine > a.txt")
    commit(repo, "echo theirs > a.txt; echo theirs > theirs.txt")
    merging = await run(tree, "git merge main || true")
    assert await tree.conflicts() == ("a.txt",)
    assert sh(tree.path, "git status --porcelain") == ""
    await run(tree, "echo both > a.txt")
    assert (await shown(tree), await tree.conflicts()) == (["a.txt"], ())
    with pytest.raises(ConfigError, match=r"merged main and resolved a conflict in 'a\.txt'"):
        await undo(tree, merging)


async def test_a_persons_rebase_is_left_alone_at_its_conflict(repo, tree):
    await run(tree, "echo mine > a.txt")
    await run(tree, "echo later > later.txt")
    commit(repo, "echo theirs > a.txt")
    sh(tree.path, "! git rebase main")
    with pytest.raises(ConfigError, match="finish any rebase"):
        await tree.publish("Work")
    sh(tree.path, "echo both > a.txt; git add a.txt; GIT_EDITOR=: git rebase --continue")
    assert await shown(tree) == ["a.txt", "later.txt"]


@pytest.mark.parametrize("command", ["rebase", "cherry-pick"])
async def test_the_markers_of_a_runs_own_git_command_are_not_published(repo, tree, command):
    await run(tree, "echo mine > a.txt")
    commit(repo, "echo theirs > a.txt")
    await run(tree, f"! git {command} main")
    with pytest.raises(ConfigError, match=r"'a\.txt' must be resolved"):
        await tree.publish("Work")


@pytest.mark.parametrize("side", ["session", "main"])
async def test_the_diff_merges_by_the_base_branchs_attributes(repo, tree, side):
    union = "echo 'b.txt merge=union' > sub/.gitattributes"
    await run(tree, f"echo mine >> sub/b.txt; {union if side == 'session' else ':'}")
    commit(repo, f"echo theirs >> sub/b.txt; {union if side == 'main' else ':'}")
    conflicts = (await tree.changes(quiet=True)).conflicts
    sh(repo, f"git merge -q --squash {tree.branch} || :")
    assert list(conflicts) == sh(repo, "git diff --name-only --diff-filter=U").split()


async def test_an_undo_keeps_later_edits_or_refuses(tree):
    await run(tree, "seq 20 > long")
    ended = await run(tree, "sed -i s/^2$/run/ long", "Fix  the\nsecond \x1b line")
    sh(tree.path, "sed -i s/run/person/ long")
    with pytest.raises(ConfigError, match="'long' changed again after the run"):
        await undo(tree, ended)
    sh(tree.path, "sed -i 's/person/run/; s/^19$/person/' long")
    await undo(tree, ended)
    assert sh(tree.path, "sed -n '2p; 19p' long") == "2\nperson"
    subjects = sh(tree.path, "git log --format=%s --grep=Fix").splitlines()
    assert subjects == ["Undo: Fix the second line", "Fix the second line"]


async def test_an_undo_that_is_cut_short_is_finished_and_keeps_an_edit(repo, tree, monkeypatch):
    async def half_done(*_, **__):
        sh(tree.path, "echo person > a.txt; echo person > other")
        raise OSError("killed")

    plan = await tree.plan_undo(*await run(tree, "echo run > a.txt; echo run > sub/b.txt"))
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="killed"):
        patch.setattr(PrivateGit, "check_out", half_done)
        await tree.restore(plan.commit, plan.newest)
    await tree.restore(plan.commit, plan.newest)
    assert sh(tree.path, "cat a.txt sub/b.txt other") == "one\ntwo\nperson"
    ref = notices(tree)["worktree_files_replaced"].split(" keeps")[0].split()[-1]
    assert sh(repo, f"git show {ref}:a.txt") == "person"


async def test_an_undo_finds_the_end_of_a_run_that_has_no_record(repo, tree):
    asking, _, _ = await run(tree, ":")
    commit(repo, "touch theirs")
    await tree.sync()
    first = await tree.begin_run(quiet=True)
    sh(tree.path, "echo run > a.txt")
    await tree.end_run("With a subagent", quiet=False)
    sh(tree.path, "touch subagents")
    await tree.changes(quiet=True)
    sh(tree.path, "touch persons")
    second = await run(tree, "echo second > a.txt")
    commit(tree.path, "touch committed")
    await undo(tree, second)
    await undo(tree, (first, None, "With a subagent"))
    await undo(tree, (asking, None, "A question"))
    assert await shown(tree) == ["committed", "persons"]


# Ignored files


async def test_a_file_stays_ignored_when_a_run_rewrites_the_rules(repo, worktrees):
    commit(repo, "echo .env > .gitignore")
    tree = await worktrees.open("s", repo)
    await run(tree, ":")
    sh(tree.path, "echo secret > .env")
    ended = await run(tree, "echo dist > .gitignore; echo more >> .env")
    assert await shown(tree) == [".gitignore"]
    assert "'.env'" in notices(tree)["worktree_still_ignored"]
    await run(tree, ":")
    assert notices(tree) == {}
    await undo(tree, ended)
    assert (history_of(repo, ".env"), sh(tree.path, "cat .env")) == ("", "secret\nmore")

    ended = await run(tree, "echo '!.env' >> .gitignore")
    assert await shown(tree) == [".env", ".gitignore"]
    await undo(tree, ended)
    assert (await shown(tree), sh(tree.path, "cat .env")) == ([], "secret\nmore")


async def test_a_file_is_seen_although_its_folder_looks_unchanged(tree):
    """To git, a folder that changes twice in one second looks so."""
    await run(tree, "touch -d @1000000000 sub")
    await run(tree, ":")
    ended = await run(tree, "echo new > sub/new; touch -d @1000000000 sub")
    assert names(tree.path, await tree.changed_files(*ended[:2])) == ["sub/new"]


@pytest.mark.parametrize("own", ["echo own > a.txt", "mkdir a.txt; echo own > a.txt/x"])
async def test_an_undo_does_not_overwrite_a_persons_ignored_file(tree, own):
    ended = await run(tree, "rm a.txt; echo a.txt > .gitignore")
    sh(tree.path, own)
    theirs = contents(tree.path)
    with pytest.raises(ConfigError, match=r"would overwrite 'a\.txt"):
        await undo(tree, ended)
    assert contents(tree.path) == theirs
    sh(tree.path, "rm -r a.txt")
    await undo(tree, ended)
    assert await shown(tree) == []


async def test_files_leave_the_diff_once_they_are_ignored(repo, tree):
    await run(tree, "echo s > .env; mkdir node_modules; echo x > node_modules/x; echo l > a.log")
    await run(tree, "printf '.env\\nnode_modules/\\na.txt\\n' > .gitignore")
    (repo / ".git/info/exclude").write_text("*.log\n")
    assert await shown(tree) == take(repo, tree) == [".gitignore"]
    assert sh(tree.path, "cat .env node_modules/x a.txt") == "s\nx\none"


async def test_a_nested_repositorys_files_are_saved_and_undone(tree):
    ended = await run(tree, "git init -q tool; echo 1 > tool/t.txt; touch -d '1 minute ago' . tool")
    assert await shown(tree) == ["tool/t.txt"]
    await undo(tree, ended)
    assert not (tree.path / "tool/t.txt").exists()


async def test_a_file_over_the_limit_stays_out_of_the_repository(repo, worktrees, tree):
    size = staging.MAX_FILE_BYTES + 1
    ended = await run(tree, f"truncate -s {size} dump a.txt; echo x > small")
    assert "over 50 MB" in (text := notices(tree)["worktree_file_too_large"])
    assert await shown(tree) == ["small"]
    await undo(tree, ended)
    assert notices(tree) == {"worktree_file_too_large": text}
    assert str(size) not in sh(repo, "git cat-file --batch-all-objects --batch-check")
    assert not await worktrees.remove_if_idle("s", 0)
    assert (tree.path / "a.txt").stat().st_size == size


# People's commits, and work that is taken


@pytest.mark.parametrize("quiet", [True, False])
async def test_a_commit_that_a_person_puts_on_the_branch_is_kept(repo, tree, quiet):
    await run(tree, "echo mine > mine.txt")
    before = await tree.begin_run(quiet=quiet)
    commit_from_elsewhere(repo, tree.branch, "echo person > a.txt")
    sh(tree.path, "echo more > more.txt")
    after = await tree.end_run("More", quiet=quiet)
    assert sh(repo, f"git show {tree.branch}:a.txt {tree.branch}:more.txt") == "person\nmore"
    assert sh(tree.path, "cat a.txt") == ("person" if quiet else "one")
    await undo(tree, (before, after, "More"))
    assert await shown(tree) == ["a.txt", "mine.txt"]
    assert sh(tree.path, "cat a.txt; git status --porcelain") == "person"


async def test_a_soft_reset_in_the_worktree_loses_no_file(tree):
    await run(tree, "echo mine > mine.txt")
    sh(tree.path, "git reset -q --soft HEAD^")
    assert await shown(tree) == ["mine.txt"]


async def test_work_that_is_taken_twice_gives_the_second_change_alone(repo, tree):
    await run(tree, "echo first > a.txt; echo first > first.txt")
    commit(repo, "echo theirs > theirs.txt")
    take(repo, tree)
    commit(repo, "echo later > first.txt")
    await run(tree, "echo second > a.txt")
    assert "main has taken" in notices(tree)["worktree_work_taken"]
    assert b"-first\n+second\n" in (await tree.changes(quiet=True)).patch
    assert await shown(tree) == take(repo, tree) == ["a.txt"]
    assert await shown(tree) == []


async def test_a_colleagues_file_is_no_take_of_work_that_was_undone(repo, tree):
    await undo(tree, await run(tree, "touch __init__.py"))
    commit(repo, "touch __init__.py")
    assert await shown(tree) == []


# Sync


@pytest.fixture
def clone(tmp_path, repo):
    """The checkout is a clone, and `repo` its remote."""
    sh(tmp_path, "git clone -q repo clone")
    return tmp_path / "clone"


async def test_a_sync_brings_in_the_upstream_and_leaves_the_checkout(repo, clone, worktrees):
    tree = await worktrees.open("s", clone)
    ended = await run(tree, "echo mine > mine.txt")
    commit(repo, "echo 1 > theirs.txt")
    commit(repo, "echo 2 > theirs.txt")
    assert await tree.behind() == Behind("origin/main", 0)
    assert await tree.behind(fetch=True) == Behind("origin/main", 2)
    commit(repo, "echo 3 > theirs.txt")
    sh(clone, "git switch -qc other")
    synced = await tree.sync()
    assert (synced.commits, synced.files, synced.conflicts) == (3, ("theirs.txt",), ())
    assert (await shown(tree), (await tree.sync()).commits) == (["mine.txt"], 0)
    assert sh(clone, "git rev-list --count main") == "1"
    await undo(tree, ended)
    assert contents(tree.path) == contents(repo)

    shutil.rmtree(repo)
    assert await tree.behind(fetch=True) == Behind("origin/main", 0)
    with pytest.raises(ConfigError, match="git fetch failed"):
        await tree.sync()


async def test_conflicts_are_left_in_the_files_until_they_are_resolved(tmp_path, worktrees):
    script = r"echo 0 > text; echo 0 > deleted; printf '0\0' > binary"
    repo = make_repository(tmp_path / "repo", script)
    tree = await worktrees.open("s", repo)
    await run(tree, r"echo 1 > text; rm deleted; printf '1\0' > binary; echo '<<<<<<< HEAD' > doc")
    await run(tree, "echo 1 > place")
    commit(
        repo, r"echo 2 > text; echo 2 > deleted; printf '2\0' > binary; mkdir place; touch place/x"
    )
    conflicts = ("binary", "deleted", "place~midturn_session", "text")
    assert (await tree.sync()).conflicts == await tree.conflicts() == conflicts
    assert "1\n=======\n2\n" in (tree.path / "text").read_text()
    assert "modify/delete" in (tree.path / "deleted.midturn-conflict").read_text()
    resolving = await run(tree, "echo 3 > text; rm d*.midturn-conflict place~*")
    commit(repo, "touch later")
    for call in (tree.sync, lambda: tree.publish("Work")):
        with pytest.raises(ConfigError, match="the conflict in 'binary' must be resolved"):
            await call()
    await undo(tree, resolving)
    assert await tree.conflicts() == conflicts
    sh(tree.path, "echo 3 > text; rm -f *.midturn-conflict place~*")
    assert await tree.conflicts() == ()
    published = await tree.publish("Work")
    assert [change.path for change in published.files] == ["binary", "doc", "text"]


async def test_a_sync_does_not_overwrite_an_ignored_file(repo, tree):
    await run(tree, "echo conf > .gitignore; echo own > conf")
    commit(repo, "echo theirs > conf")
    with pytest.raises(ConfigError, match="would overwrite 'conf'"):
        await tree.sync()
    assert sh(tree.path, "cat conf") == "own"


# Publish


async def test_published_commits_follow_each_other(repo, clone, worktrees):
    def parents(published):
        return sh(
            clone,
            f"git push -q origin {published.branch}; git log -1 --format=%P {published.commit}",
        ).split()

    sh(clone, "git config user.name Operator; git config user.email operator@localhost")
    sh(repo, "git branch midturn/fix-touch-x-größe; cd ../clone; git fetch -q")
    tree = await worktrees.open("s", clone)
    with pytest.raises(ConfigError, match="no change that origin/main lacks"):
        await tree.publish("Nothing")
    await run(tree, "echo 1 > a.txt")
    await run(tree, "git mv sub/b.txt moved; printf '\\0' > binary")
    title = "--fix $(touch x): Größe"
    first = await tree.publish(title, requested_by=["ann", "bo\nSigned-off-by: x", "ann"])
    assert first.branch == "midturn/fix-touch-x-größe-2"
    assert first.files == (
        FileChange("a.txt", 1, 1),
        FileChange("binary", None, None),
        FileChange("moved", 0, 0, "sub/b.txt"),
    )
    assert parents(first) == [sh(repo, "git rev-parse main")]
    credits = "Requested-by: ann\nRequested-by: bo Signed-off-by: x"
    said = sh(clone, f"git log -1 --format='%an%n%B' {first.commit}")
    assert said == f"Operator\n{title}\n\n{credits}"
    again = await tree.publish("Again")
    assert (again.commit, again.is_new, first.is_new) == (first.commit, False, True)

    await run(tree, "echo 2 > a.txt")
    second = await tree.publish("Second")
    assert (parents(second), second.branch) == ([first.commit], first.branch)
    moved = commit(repo, "echo theirs > theirs.txt")
    await tree.sync()
    third = await tree.publish("Third")
    assert parents(third) == [second.commit, moved]
    patch = (await tree.changes(quiet=True)).patch.decode()
    assert sh(repo, f"git diff --binary main...{third.branch}") == patch.strip()

    # The chat goes on while the review does, and then the remote squashes what was published.
    await run(tree, "echo 3 > a.txt")
    sh(repo, f"git merge -q --squash {third.branch}; git commit -qm squashed")
    assert (await tree.sync()).conflicts == ()
    fourth = await tree.publish("Fourth")
    assert (parents(fourth), fourth.branch) == ([sh(repo, "git rev-parse main")], "midturn/fourth")
    assert fourth.files == (FileChange("a.txt", 1, 1),)


async def pushed(clone, tree, title):
    published = await tree.publish(title)
    sh(clone, f"git push -q origin {published.commit}:refs/heads/{published.branch}")
    return published


@pytest.mark.parametrize("how", ["sync", "sync after a rejected push", "pull"])
async def test_a_reviewers_commit_is_brought_in_and_followed(repo, clone, worktrees, how):
    tree = await worktrees.open("s", clone)
    await run(tree, "seq 20 > long")
    first = await pushed(clone, tree, "A")
    ended = await run(tree, "sed -i s/^2$/agent/ long")
    if "rejected" in how:
        await tree.publish("Lost the race")
    commit_from_elsewhere(repo, first.branch, "sed -i s/^19$/reviewer/ long")
    commit(repo, "touch theirs")
    with pytest.raises(ConfigError, match="origin/midturn/a has commits that this session lacks"):
        await tree.publish("B")
    if how == "pull":
        sh(tree.path, f"git pull -q --no-rebase --no-edit -Xtheirs origin {first.branch}")
        ended = await run(tree, "sed -i s/^2$/agent/ long")
    else:
        synced = await tree.sync()
        assert (synced.review, synced.commits) == (Behind("origin/midturn/a", 1), 1)
    assert (await pushed(clone, tree, "B")).branch == first.branch
    patch = (await tree.changes(quiet=True)).patch.decode()
    assert "+agent" in patch and "+reviewer" in patch
    assert sh(repo, f"git diff --binary main...{first.branch}") == patch.strip()
    assert (await tree.sync()).review is None
    await undo(tree, ended)
    assert sh(tree.path, "sed -n '2p; 19p' long") == "2\nreviewer"


async def test_a_conflict_with_a_reviewer_is_left_in_the_files(repo, clone, worktrees):
    tree = await worktrees.open("s", clone)
    await run(tree, "echo 1 > a.txt")
    first = await pushed(clone, tree, "A")
    ended = await run(tree, "echo 2 > a.txt")
    commit_from_elsewhere(repo, first.branch, "echo reviewer > a.txt")
    assert (await tree.sync()).conflicts == ("a.txt",)
    with pytest.raises(ConfigError, match=r"a sync or a merge after the run changed 'a\.txt'"):
        await undo(tree, ended)
    with pytest.raises(ConfigError, match="must be resolved"):
        await tree.publish("B")
    await run(tree, "echo both > a.txt")
    await pushed(clone, tree, "B")
    assert sh(repo, f"git show {first.branch}:a.txt") == "both"


@pytest.mark.parametrize(
    "ending",
    [
        "git merge -q --squash midturn/a; git commit -qm squashed; git branch -D midturn/a",
        "git merge -q --no-ff --no-edit midturn/a",
        "git branch -D midturn/a",
        "git branch -f midturn/a $(git commit-tree -p main -m other main^{tree})",
    ],
)
async def test_a_branch_whose_review_is_over_is_not_used_again(repo, clone, worktrees, ending):
    tree = await worktrees.open("s", clone)
    await run(tree, "echo 1 > a.txt")
    await pushed(clone, tree, "A")
    sh(repo, ending)
    await run(tree, "touch next")
    assert (await pushed(clone, tree, "Unrelated")).branch == "midturn/unrelated"
    assert sh(repo, "git log --format=%s main..midturn/unrelated") == "Unrelated"
    patch = (await tree.changes(quiet=True)).patch.decode()
    assert sh(repo, "git diff --binary main...midturn/unrelated") == patch.strip()


async def test_a_published_branch_that_a_person_has_moved_is_left_alone(repo, tree):
    await run(tree, "echo 1 > a.txt")
    first = await tree.publish("Work")
    commit_from_elsewhere(repo, first.branch, "touch theirs")
    await run(tree, "echo 2 > a.txt")
    assert (await tree.publish("Work")).branch == "midturn/work-2"
    assert sh(repo, "git log -1 --format=%s midturn/work") == "person"


async def test_a_publish_names_the_commits_that_the_remote_lacks(clone, worktrees):
    commit(clone, "touch unpushed")
    tree = await worktrees.open("s", clone)
    await run(tree, "echo 1 > a.txt")
    await tree.publish("Work")
    assert "takes 1 of its commits along" in notices(tree)["worktree_base_not_pushed"]


# Other checkouts


@pytest.mark.parametrize(
    "options", ["--filter=blob:none --sparse", "--filter=tree:0 --sparse", "--depth=1"]
)
async def test_a_partial_or_shallow_clone(tmp_path, repo, worktrees, options):
    commit(repo, "git config uploadpack.allowFilter true; seq 20 > sub/long")
    sh(tmp_path, f"git clone -q {options} file://{repo} clone")
    tree = await worktrees.open("s", tmp_path / "clone")
    ended = await run(tree, "sed -i s/^2$/mine/ sub/long")
    commit(repo, "sed -i s/^19$/theirs/ sub/long")
    commit(repo, "echo new > sub/new")
    await tree.behind(fetch=True)
    assert await shown(tree) == ["sub/long"]
    assert (await tree.sync()).files == ("sub/long", "sub/new")
    assert (await tree.publish("Work")).files == (FileChange("sub/long", 1, 1),)
    await undo(tree, ended)
    assert contents(tree.path) == contents(repo)


async def test_a_checkout_that_is_cloned_afresh(tmp_path, repo, clone, worktrees):
    ended = await run(await worktrees.open("s", clone), "echo mine > a.txt")
    commit(repo, "echo theirs > theirs.txt")
    sh(tmp_path, "rm -rf clone; git clone -q repo clone")
    tree = await worktrees.open("s", clone)
    await run(tree, "echo more > more.txt")
    assert "worktree_branch_lost" in notices(tree)
    assert sh(tree.path, "git status --porcelain; git fsck --no-dangling") == ""
    with pytest.raises(ConfigError, match="no longer has the commit"):
        await undo(tree, ended)
    assert await shown(tree) == take(clone, tree) == ["a.txt", "more.txt"]


async def test_a_checkout_with_a_branch_called_midturn(repo, worktrees):
    sh(repo, "git branch midturn")
    tree = await worktrees.open("s", repo)
    await run(tree, "echo mine > a.txt")
    assert (await tree.publish("Work")).branch == "midturn-work"
    sh(repo, "git branch -D midturn")
    assert take(repo, await worktrees.open("s", repo)) == ["a.txt"]


async def test_a_checkout_on_no_branch(repo, worktrees):
    sh(repo, "git switch -q --detach")
    tree = await worktrees.open("s", repo)
    await run(tree, "echo mine > a.txt")
    commit(repo, "touch theirs")
    assert await tree.behind() == Behind("HEAD", 1)
    assert (await tree.sync()).files == ("theirs",)
