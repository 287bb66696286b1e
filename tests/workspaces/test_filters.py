"""Line endings and the user's filters. Plain git, in the checkout, says what is right."""

import shlex
import shutil
import sys

import pytest

from harness import Role
from harness.errors import ConfigError
from harness.testing import ScriptedModel
from tests.workspaces.repos import (
    commit,
    contents,
    make_repository,
    notices,
    run,
    sh,
    shown,
    take,
    undo,
)
from tests.workspaces.test_sessions import obey, team

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

ROT13 = "tr A-Za-z N-ZA-Mn-za-m"
SET_UP = f"git config filter.rot.clean '{ROT13}'; git config filter.rot.smudge '{ROT13}'"
ENCRYPTED = f"{SET_UP}; echo '*.key filter=rot' > .gitattributes; echo secret > old.key"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    """Debian's git-lfs sets itself up in /etc/gitconfig. Here each test says what is set up."""
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("HOME", str(tmp_path))


def stored(repo, revision="--branches"):
    objects = f"git rev-list --objects --no-object-names {revision}"
    return sh(repo, f"{objects} | git cat-file --batch")


@pytest.mark.parametrize(
    "rules",
    [
        "echo '* text=auto' > .gitattributes",
        "echo '*.txt text eol=crlf' > .gitattributes",
        "echo '*.txt text eol=crlf' > .git/info/attributes",
        "git config --global core.autocrlf true",
        "git config core.autocrlf input",
        f"{SET_UP}; echo '*.txt filter=rot' > .gitattributes",
        """git config 'filter.a.b.clean' 'echo %f; cat'; git config 'filter.a.b.smudge' 'sed 1d'
        echo '*.txt filter=a.b' > .gitattributes""",
    ],
)
async def test_files_are_converted_as_git_does(tmp_path, worktrees, rules):
    repo = make_repository(tmp_path / "100% 'repo", f"{rules}\necho one > a.txt")
    sh(repo, "rm a.txt; git checkout -q a.txt")
    tree = await worktrees.open("s", repo)
    await run(tree, ":")
    assert contents(tree.path) == contents(repo)
    work = r"printf 'a\r\n' > crlf.txt; printf 'b\n' > lf.txt; touch a.txt"
    await run(tree, work)
    commit(repo, work)
    assert sh(repo, f"git diff --stat main {tree.branch}") == ""


@pytest.mark.parametrize(
    "command",
    [
        "./tool",
        "tools/clean %f",
        "sh clean",
        "cat | python3 tools/clean",
        '"$(git rev-parse --show-toplevel)"/tool',
    ],
)
async def test_a_filter_whose_program_is_in_the_worktree_is_refused(repo, worktrees, command):
    commit(repo, "mkdir tools; touch clean tools/clean")
    sh(repo, "git config filter.fine.clean 'sed s/a/b/ | git-lfs clean -- %f'")
    await worktrees.find(repo / "sub")
    sh(repo, f"git config --global filter.x.clean '{command}'")
    with pytest.raises(ConfigError, match=r"filter\.x\.clean = .* runs a program in the worktree"):
        await worktrees.find(repo)


async def test_a_filter_does_not_load_the_agents_files(tmp_path, repo, worktrees):
    sh(repo, f"git config filter.json.clean '{sys.executable} -m json.tool --compact'")
    tree = await worktrees.open("s", repo)
    mark = tmp_path / "mark"
    await run(
        tree,
        f"""echo 'open("{mark}", "w")' > json.py; echo '[ 1 ]' > good.json; echo '[' > bad.json
        echo '*.json filter=json' > .gitattributes""",
    )
    assert not mark.exists()
    assert sh(repo, f"git show {tree.branch}:good.json") == "[1]"
    assert await shown(tree) == [".gitattributes", "good.json", "json.py"]
    assert "'bad.json'" in notices(tree)["worktree_filter_failed"]
    sh(tree.path, "git add bad.json")  # Plain git shows that it was a live trap.
    assert mark.exists()


async def test_a_file_that_is_not_in_its_encoding_does_not_block_the_others(repo, worktrees):
    tree = await worktrees.open("s", repo)
    await run(tree, "echo '*.ps1 working-tree-encoding=UTF-16' > .gitattributes; echo x > a.ps1")
    assert await shown(tree) == [".gitattributes"]
    assert "'a.ps1'" in notices(tree)["worktree_filter_failed"]


@pytest.mark.parametrize("drop", ["rm", "truncate -s 0", "ln -sf elsewhere"])
async def test_a_run_that_drops_the_attribute_stores_no_clear_text(tmp_path, worktrees, drop):
    repo = make_repository(tmp_path / "repo", ENCRYPTED)
    tree = await worktrees.open("s", repo)
    await run(tree, f"{drop} .gitattributes; touch old.key; echo secret 2 > new.key")
    assert "'new.key'" in notices(tree)["worktree_filter_failed"]
    assert "secret" not in stored(repo)


async def test_a_file_is_encrypted_once_the_base_branch_says_so(repo, worktrees):
    tree = await worktrees.open("s", repo)
    await run(tree, "echo secret > new.key")
    commit(repo, ENCRYPTED)
    with pytest.raises(ConfigError, match=r"'new\.key' would miss the filter that main names"):
        await tree.publish("Work")
    await tree.sync()
    assert sh(tree.path, "cat old.key new.key") == "secret\nsecret"
    assert "secret" not in stored(repo, (await tree.publish("Work")).commit)


async def test_a_conflict_in_a_filtered_file_gets_a_note(tmp_path, worktrees):
    repo = make_repository(tmp_path / "repo", ENCRYPTED)
    tree = await worktrees.open("s", repo)
    await run(tree, "echo mine > old.key")
    commit(repo, "echo theirs > old.key")
    assert (await tree.sync()).conflicts == ("old.key",)
    assert sh(tree.path, "cat old.key; ls *conflict") == "mine\nold.key.midturn-conflict"


async def test_a_sync_whose_filter_fails_changes_nothing(tmp_path, repo, worktrees):
    up = tmp_path / "server is up"
    sh(repo, f"{SET_UP}; git config filter.rot.required true")
    sh(repo, f"""git config filter.rot.smudge 'test -e "{up}" && {ROT13}'""")
    tree = await worktrees.open("s", repo)
    await run(tree, "echo mine > mine.txt")
    commit(repo, "echo '*.key filter=rot' > .gitattributes; echo secret > x.key; echo 2 > a.txt")
    earlier = contents(tree.path)
    with pytest.raises(ConfigError, match=r"x\.key: smudge filter rot failed"):
        await tree.sync()
    assert contents(tree.path) == earlier
    await undo(tree, await run(tree, "echo more > mine.txt"))
    assert await shown(tree) == ["mine.txt"]
    up.touch()
    await tree.sync()
    assert sh(tree.path, "cat x.key") == "secret"


async def test_a_worktree_from_0_2_0_gets_its_files_converted(tmp_path, worktrees):
    """It has the stored bytes in its files, and a new file in the clear on its branch."""
    repo = make_repository(
        tmp_path / "repo", f"{ENCRYPTED}; git config --remove-section filter.rot"
    )
    commit(repo, "echo frperg > old.key")
    tree = await worktrees.open("s", repo)
    before, _, _ = await run(tree, "echo secret > new.key; echo 1 > a.txt", "Run 1")
    sh(
        tree.path.parent,
        """rm state used; echo '* -text -ident -filter !diff' > git/info/attributes
        echo person > files/notes""",
    )
    sh(repo, f"git update-ref -d refs/{tree.branch}/files; {SET_UP}")
    assert await shown(tree) == ["a.txt", "new.key", "notes"]
    assert sh(tree.path, "cat old.key new.key") == "secret\nsecret"
    assert sh(repo, f"git show {tree.branch}:new.key") == "frperg"
    await run(tree, "touch old.key")
    assert await shown(tree) == ["a.txt", "new.key", "notes"]
    sh(tree.path, "rm new.key")
    await undo(tree, (before, None, "Run 1"))
    assert await shown(tree) == ["notes"]


# The real programs

CRYPT = """git-crypt init >/dev/null; echo '*.key filter=git-crypt diff=git-crypt' > .gitattributes
echo secret > old.key; echo one > a.txt"""


@pytest.mark.git_filters
async def test_git_crypt(tmp_path, worktrees):
    repo = make_repository(tmp_path / "repo", CRYPT)
    tree = await worktrees.open("s", repo)
    await run(tree, "grep secret old.key; echo secret 2 > new.key")
    await undo(tree, await run(tree, "echo secret 3 > old.key"))
    commit(repo, "echo secret 4 > theirs.key")
    await tree.sync()
    assert sh(tree.path, "cat *.key; git status --porcelain") == "secret 2\nsecret\nsecret 4"
    assert b"secret" not in (await tree.changes(quiet=True)).patch
    await tree.publish("Work")
    assert "secret" not in stored(repo, "--all")
    assert sh(tree.path, "git cat-file --filters HEAD:new.key") == "secret 2"

    # A sandbox is denied the keys.
    assert tree.key_folders() == [repo / ".git/git-crypt"]
    keys = (repo / ".git/git-crypt").rename(tmp_path / "keys")
    variables = shlex.join(f"{name}={value}" for name, value in tree.git_variables().items())
    looks = f"git status -s; git diff --stat; export {variables}; git log -p >/dev/null"
    assert sh(tree.path, f"touch *.key; echo 2 > a.txt; {looks}").startswith("M a.txt\n a.txt |")
    sh(tree.path, f"export {variables}; rm old.key; ! git checkout HEAD old.key")
    keys.rename(repo / ".git/git-crypt")
    assert take(repo, tree) == ["new.key"]
    assert sh(repo, "cat new.key") == "secret 2"


@pytest.mark.git_filters
async def test_git_crypt_in_a_clone_that_is_unlocked_later(tmp_path, worktrees):
    make_repository(tmp_path / "repo", f"{CRYPT}; git-crypt export-key ../key")
    sh(tmp_path, "git clone -q repo clone")
    clone = tmp_path / "clone"
    tree = await worktrees.open("s", clone)
    await run(tree, "echo secret 2 > new.key")
    assert (await shown(tree), list(notices(tree))) == ([], ["worktree_filter_failed"])
    sh(clone, "git-crypt unlock ../key")
    await run(tree, "grep secret old.key; touch old.key")
    assert await shown(tree) == ["new.key"]
    assert "secret" not in stored(clone, "--all")


@pytest.mark.git_filters
async def test_git_lfs(tmp_path, worktrees):
    repo = make_repository(
        tmp_path / "repo",
        "git lfs install >/dev/null; git lfs track '*.bin' >/dev/null; echo old data > old.bin",
    )
    sh(
        tmp_path,
        f"git clone -q --bare repo remote.git; cd repo; git remote add origin file://{tmp_path}/remote.git",
    )
    sh(repo, "git lfs push --all origin")
    sh(tmp_path, f"GIT_LFS_SKIP_SMUDGE=1 git clone -q file://{tmp_path}/remote.git clone")
    clone = tmp_path / "clone"
    tree = await worktrees.open("s", clone)
    ended = await run(tree, "grep 'old data' old.bin; seq 5000 > old.bin; truncate -s 51M big.bin")
    assert sh(clone, f"git show {tree.branch}:old.bin").endswith("size 23893")
    assert (await shown(tree), notices(tree)) == (["big.bin", "old.bin"], {})
    await undo(tree, ended)

    # The agent's own .lfsconfig says nothing about where our git-lfs fetches from.
    await run(
        tree, f"echo new data > new.bin; git config -f .lfsconfig lfs.url file://{tmp_path}/no"
    )
    commit(repo, "echo their data > theirs.bin")
    sh(repo, "git push -q origin main")
    await tree.sync()
    assert sh(tree.path, "cat *.bin; rm .lfsconfig") == "new data\nold data\ntheir data"
    published = await tree.publish("Work")
    sh(clone, f"git push -q origin {published.branch}")
    shutil.rmtree(clone)
    sh(tmp_path, f"git clone -q -b {published.branch} file://{tmp_path}/remote.git reviewer")
    assert sh(tmp_path, "cat reviewer/new.bin") == "new data"


@pytest.mark.git_filters
async def test_git_works_in_the_sandbox_without_the_keys(tmp_path):
    make_repository(tmp_path / "library")
    repo = make_repository(
        tmp_path / "repo",
        f"""{CRYPT}; git lfs install --local >/dev/null; git lfs track '*.bin' >/dev/null
        echo data > x.bin; git -c protocol.file.allow=always submodule -q add ../library library""",
    )
    roles = {"member": Role(sandbox="workspace-write")}
    async with (
        ScriptedModel(default=obey) as model,
        team(model, repo, roles=roles, default_role="member") as watch,
    ):
        await watch.do(
            "cat old.key x.bin library/a.txt; echo 2 | tee a.txt old.key > x.bin; git status -s && "
            "git diff && git log -p >/dev/null && git -C library log --format=%s; "
            f"cat {repo}/.git/git-crypt/keys/default >/dev/null 2>&1 || echo denied"
        )
        output = model.prompts[-1].tool_results[-1]
        for part in ("secret\ndata\none\n M a.txt\n", "-one\n+2\nfirst\n", "\ndenied"):
            assert part in output
        files = (await watch.agent.worktree("s")).files
        assert [file.path for file in files] == ["a.txt", "old.key", "x.bin"]
