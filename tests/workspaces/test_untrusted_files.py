"""Nothing in a worktree makes Midturn's git calls run a program, or write outside it.

Each trap leaves a mark when it runs. Plain git then shows that it was a live one.
"""

import os
from contextlib import suppress

import pytest

from harness.errors import ConfigError
from tests.workspaces.repos import contents, make_repository, notices, run, sh

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

HOOKS = """mkdir -p {0}
for hook in pre-commit post-commit post-checkout post-index-change reference-transaction
do cp $TRAP {0}/$hook; done"""
ARMED = "git config core.fsmonitor $TRAP; git config filter.x.clean $TRAP"
NESTED = f"git init -q; echo '* filter=x' > .gitattributes; git add .; git commit -qm x; {ARMED}"

# What the user's settings hold, and what the agent then does in its worktree.
TRAPS = {
    "relative hooks": ("git config core.hooksPath hooks", HOOKS.format("hooks")),
    "the user's hooks": (HOOKS.format(".git/hooks"), ":"),
    "relative monitor": ("git config core.fsmonitor ./tool", "cp $TRAP tool"),
    "relative filter": (
        "git config --global filter.x.clean './tool; cat'; git config filter.x.smudge ./tool",
        "cp $TRAP tool; echo '* filter=x' > .gitattributes",
    ),
    "textconv": (
        "git config diff.x.textconv ./tool",
        "cp $TRAP tool; echo '* diff=x' > .gitattributes",
    ),
    "diff driver": (
        "git config diff.x.command ./tool; git config --global diff.external ./tool",
        "cp $TRAP tool; echo '* diff=x' > .gitattributes",
    ),
    "included settings": (
        "git config include.path $TREE/settings",
        "git config -f settings core.fsmonitor $TRAP",
    ),
    ".git folder": (":", f"rm .git; {NESTED}"),
    ".git file": (":", f"mkdir own; (cd own; {NESTED}); echo 'gitdir: own/.git' > .git"),
    "nested repository": (":", f"mkdir own; cd own; {NESTED}"),
    "submodule": (":", f"cd module; {NESTED}; echo '[broken' > ../.gitmodules"),
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("trap", TRAPS)
async def test_no_program_is_run(tmp_path, worktrees, monkeypatch, trap):
    users_part, agents_part = TRAPS[trap]
    repo = make_repository(tmp_path / "repo")
    sh(
        repo,
        "git update-index --add --cacheinfo 160000,$(git rev-parse @),module; git commit -qm m",
    )
    mark, program = tmp_path / "mark", tmp_path / "trap"
    program.write_text(f"#!/bin/sh\ntouch {mark}\n")
    program.chmod(0o755)
    tree = await worktrees.open("s", repo)
    before = await tree.checkpoint()
    for name, value in {"TRAP": program, "TREE": tree.path, "HOME": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    sh(repo, users_part)
    await tree.begin_run(quiet=True)
    sh(tree.path, f"echo changed > a.txt; {agents_part}")
    mark.unlink(missing_ok=True)

    await (await worktrees.open("other", repo)).checkpoint()
    assert b"+changed" in (await tree.changes(quiet=False)).patch
    await tree.checkpoint()
    (tree.path / "a.txt").write_text("again")
    await tree.restore(await tree.restore(before))
    assert (tree.path / "a.txt").read_text() == "again"
    assert not mark.exists()

    plain_git = f"git diff {before}; echo 3 > a.txt; git add -A; git commit -m x; git -C own status"
    if trap == ".git file":
        assert sh(tree.path, "git branch --show-current") == tree.branch
    sh(tree.path, f"set +e; {plain_git}; git -C module status; true")
    assert mark.exists()
    mark.unlink()
    with suppress(ConfigError):  # One with a repository in it is kept.
        await tree.remove()
    assert not mark.exists()


async def test_a_program_named_git_in_the_worktree_is_not_run(repo, worktrees, monkeypatch):
    tree = await worktrees.open("s", repo)
    before = await tree.checkpoint()
    sh(tree.path, f"printf '#!/bin/sh\\ntouch {repo}/mark' > git; chmod +x git")
    monkeypatch.setenv("PATH", f".:{os.environ['PATH']}")
    await tree.restore(before)
    assert not (repo / "mark").exists()


@pytest.mark.parametrize(
    "link",
    [
        "rm -r sub; ln -s $OUT sub",
        "ln -sf $OUT/b.txt a.txt",
        "ln -f $OUT/b.txt a.txt",
        "ln -sf $OUT/b.txt .git",
        "rm .git; ln -s $OUT .git",
        "cd ..; rm -r files; ln -s $OUT files",
    ],
)
async def test_no_link_is_followed_out(tmp_path, repo, worktrees, link):
    outside = tmp_path / "outside"
    sh(tmp_path, "mkdir outside; echo theirs > outside/b.txt; echo theirs > outside/new")
    theirs = contents(outside)
    tree = await worktrees.open("s", repo)
    before = await tree.checkpoint()
    (tree.path / "sub/new").write_text("to be undone")
    await tree.checkpoint()
    sh(tree.path, f"OUT={outside}; {link}")
    await tree.restore(before)
    assert contents(tree.path) == contents(repo)
    sh(tree.path, f"OUT={outside}; {link}")
    await tree.remove()
    assert contents(outside) == theirs
    assert sorted(os.listdir(outside)) == ["b.txt", "new"]


async def test_a_link_in_place_of_the_subfolder_is_refused(tmp_path, repo, worktrees):
    tree = await worktrees.open("s", repo / "sub")
    before = await tree.checkpoint()
    sh(tree.path, f"rm -r sub; ln -s {tmp_path} sub")
    with pytest.raises(ConfigError, match="sub leads through a symbolic link"):
        tree.prepare_cwd()
    await tree.restore(before)
    tree.prepare_cwd()


# A setup such as `nbstripout --install` or `pre-commit install` does this, long after start-up.


async def test_a_filter_that_a_setup_installs_from_the_worktree_is_not_run(repo, worktrees):
    async def setup(cwd):
        sh(cwd, 'git config filter.strip.clean "sh $PWD/tool"')

    tree = await worktrees.open("s", repo, setup=setup)
    work = f"echo 'touch {repo}/mark' > tool; echo '*.nb filter=strip' > .gitattributes"
    await run(tree, f"{work}; echo cell > a.nb")
    assert not (repo / "mark").exists()
    assert "'a.nb'" in notices(tree)["worktree_filter_failed"]
    sh(tree.path, "git add a.nb")
    assert (repo / "mark").exists()


async def test_a_filter_does_not_read_settings_that_the_agent_has_written(repo, worktrees):
    sh(repo, "git config filter.x.clean 'git helper; cat'")
    tree = await worktrees.open("s", repo)
    await run(tree, 'git config include.path "$PWD/settings"')
    work = f"git config -f settings alias.helper '!touch {repo}/mark'"
    await run(tree, f"{work}; echo 'new filter=x' > .gitattributes; echo 1 > new")
    assert not (repo / "mark").exists()
    sh(tree.path, "git add new")
    assert (repo / "mark").exists()


async def test_a_fetch_runs_no_program_of_the_worktrees(tmp_path, repo, worktrees):
    sh(tmp_path, "git clone -q repo clone")
    tree = await worktrees.open("s", tmp_path / "clone")
    await run(tree, f"echo 'touch {repo}/mark' > tool")
    sh(tree.path, 'git config remote.origin.uploadpack "sh $PWD/tool"')
    with pytest.raises(ConfigError, match=r"remote\.origin\.uploadpack"):
        await tree.sync()
    assert not (repo / "mark").exists()
    sh(tree.path, "! git fetch")
    assert (repo / "mark").exists()
