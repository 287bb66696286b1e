"""Worktrees through `Harness`, on the real Codex and its sandbox."""

import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest

from harness import (
    CodexRuntime,
    ConfigError,
    Harness,
    NotAllowed,
    Profile,
    Role,
    Route,
    StartupError,
)
from harness.runtimes import streaming
from harness.testing import Gate, ScriptedModel, shell
from harness.workspaces.git import WorktreeError
from harness.workspaces.worktree import Worktree
from tests.searching import files_with
from tests.watching import codex_on, loop_on, texts, watching
from tests.workspaces.repos import contents, names, sh

pytestmark = pytest.mark.anyio

WEB = Route(channel="web")


def obey(prompt):
    """The model runs each message as a shell command."""
    if "output" in prompt.input[-1]:
        return "Done."
    return shell(texts(prompt)[-1])


@pytest.fixture
async def model():
    async with ScriptedModel(default=obey) as model:
        yield model


@asynccontextmanager
async def team(model, folder, setup=None, publish=None, **options):
    """Messages from `WEB` go to a worktree of `folder`."""
    options["profiles"] = {"web": Profile(cwd=folder, worktree=True, setup=setup, publish=publish)}
    async with watching(codex_on(model), channels={"web": {"profile": "web"}}, **options) as watch:

        async def do(text, session="s", route=WEB, **options):
            receipt = await watch.say(text, session, route=route, **options)
            await watch.settled(receipt)
            return receipt

        async def cwd(session="s"):
            return Path((await watch.agent.status(session)).cwd)

        watch.do, watch.cwd = do, cwd
        yield watch


def branches(repo):
    return sh(repo, "git branch --list 'midturn/*' --format='%(refname)'").split()


@pytest.mark.parametrize("hooks", ["tools/hooks", ".husky/_"])
async def test_the_agent_cannot_write_the_hooks_of_a_persons_git_commands(model, repo, hooks):
    top = hooks.partition("/")[0]
    write = f"mkdir -p {hooks}; touch {hooks}/pre-commit {hooks.removesuffix('/_')}/pre-push"
    async with team(model, repo, setup=f"git config core.hooksPath {hooks}") as watch:
        await watch.do(f"{write}; mv {top} moved; {write}; touch work")
        cwd = await watch.cwd()
        assert ((cwd / "work").exists(), list(cwd.rglob("pre-*"))) == (True, [])


async def test_a_password_in_a_remotes_url_keeps_a_guest_from_starting(model, repo):
    sh(repo, "git remote add backup https://bot:SECRET@example.invalid/web.git")
    lead, guest = {"lead": Role(reads="host")}, {"guest": Role()}
    with pytest.raises(StartupError, match=r"role guest .*\.git/config holds a password") as raised:
        async with team(model, repo / "sub", roles=guest):
            pass
    assert "SECRET" not in str(raised.value)
    async with team(model, repo, roles=lead) as watch:
        plain = {"web": Profile(cwd=repo)}
        with pytest.raises(StartupError, match="holds a password"):
            await watch.agent.reload(profiles=plain, roles=guest)
        sh(repo, "git remote set-url backup ssh://git@example.invalid:22/web.git")
        await watch.agent.reload(profiles=plain, roles=guest)


async def test_runs_are_listed_exactly_and_taken_back_one_by_one(model, repo, tmp_path):
    first, second = "mv a.txt c.txt; echo '```' > sub/b.txt", "rm c.txt; seq 2000 > long"
    async with team(model, repo, state_dir=tmp_path / "state") as watch:
        assert (await watch.do("/diff")).reply == "No changes."
        assert branches(repo) == []
        cwd = await watch.cwd()
        await watch.do(first)
        ended = await watch.event("run.ended")
        assert names(cwd, ended.changed_files) == ["a.txt", "c.txt", "sub/b.txt"]
        assert "- sub/b.txt +1 -1" in (await watch.do("/diff")).reply
        (cwd / "by-hand").write_text("between the runs")
        after_first = contents(cwd)
        await watch.do(second)
        assert names(cwd, (await watch.event("run.ended", 2)).changed_files) == ["c.txt", "long"]
        patch = await watch.agent.diff("s")
        assert "\n+2000\n" in patch
        await watch.do("/diff")
        assert (await watch.event("attachment", 2)).size == len(patch)
        after_second = contents(cwd)

    shutil.rmtree(cwd)
    async with team(model, repo, state_dir=tmp_path / "state") as watch:
        report = await watch.agent.undo("s")
        assert names(cwd, report.changed_files) == ["c.txt", "long"]
        assert contents(cwd) == after_first
        await watch.do("true third")
        assert texts(model.prompts[-1]) == [first, "true third"]
        for _ in range(2):
            assert (await watch.do("/undo")).reply.startswith("Took back the run for ")
        assert contents(cwd) == contents(repo) | {"by-hand": after_first["by-hand"]}
        assert "no run left" in (await watch.do("/undo")).reply
        await watch.do("true fourth")
        assert texts(model.prompts[-1]) == ["true fourth"]

        sh(cwd, f"git restore --source {report.kept_ref} .")
        await watch.agent.attach("s", report.kept_thread)
        await watch.do("true fifth")
        assert texts(model.prompts[-1]) == [first, second, "true fifth"]
        assert contents(cwd) == after_second


@pytest.mark.slow
async def test_twenty_sessions_edit_one_file_at_once(repo):
    gates = {f"echo {number} >> a.txt": Gate() for number in range(20)}

    def all_at_once(prompt):
        if "output" in prompt.input[-1]:
            return "Done."
        return [gates[texts(prompt)[-1]], obey(prompt)]

    async with (
        ScriptedModel(default=all_at_once) as model,
        team(model, repo, max_concurrent=20) as watch,
    ):
        receipts = [await watch.say(text, f"s/{n}", route=WEB) for n, text in enumerate(gates)]
        for gate in gates.values():
            await gate.reached()
        for gate in gates.values():
            gate.release()
        assert await watch.settled(*receipts) == ["answered"] * 20
        for number in range(20):
            ended = await watch.event("run.ended", session=f"s/{number}")
            cwd = await watch.cwd(f"s/{number}")
            assert ended.changed_files == (str(cwd / "a.txt"),)

    assert not cwd.parents[2].exists()  # There was no state directory.
    assert sh(repo, "git status --porcelain; git worktree list | wc -l") == "1"
    for number in range(20):
        (branch,) = (name for name in branches(repo) if f"/s-{number}-" in name)
        shown = sh(repo, f"git diff --name-only main {branch}; git show {branch}:a.txt")
        assert shown == f"a.txt\none\n{number}"


@pytest.mark.slow
async def test_a_sandbox_reaches_only_its_own_worktree(model, repo, tmp_path):
    """All of these lie in /tmp, which a sandbox is usually allowed to write in."""
    async with team(model, repo, state_dir=tmp_path / "state") as watch:
        await watch.do("true", "other")
        other = await watch.cwd("other")
        targets = [other / "x", other.parent / "git/x", repo / "x", repo / ".git/x"]
        attempt = f"touch mine {' '.join(map(str, targets))}"
        await watch.do(attempt, "shared", route=None)
        await watch.do(f"{attempt} ../git/x; git status -s; git add mine")
        assert "?? mine" in model.prompts[-1].tool_results[-1]
        assert "index.lock': Read-only file system" in model.prompts[-1].tool_results[-1]
        targets.append((await watch.cwd()).parent / "git/x")
        assert [path for path in targets if path.exists()] == []
        assert (model.cwd / "mine").exists()

        for command in ("/undo", "/diff"):
            assert "shared folder" in (await watch.do(command, "shared", route=None)).reply


async def test_a_stop_reports_exactly_and_an_undo_waits_for_it(repo):
    gate = Gate()
    roles = {"lead": Role(steers=["guest"]), "guest": Role()}
    async with (
        ScriptedModel(shell("rm a.txt; mkdir .hidden; touch .hidden/x"), gate) as model,
        team(model, repo, roles=roles, default_role="lead") as watch,
    ):
        await watch.say("go", route=WEB)
        await gate.reached()
        assert "the session has work" in (await watch.do("/undo")).reply
        cwd = await watch.cwd()
        assert f"- {cwd}/.hidden/x\n- {cwd}/a.txt\n" in (await watch.do("/stop")).reply
        await watch.event("run.ended")
        with pytest.raises(NotAllowed, match="belongs to the role lead"):
            await watch.agent.undo("s", role="guest")
        assert "does not steer" in (await watch.do("/undo", role="guest")).reply
        assert not (cwd / "a.txt").exists()
        await watch.agent.undo("s", role="lead")
        assert contents(cwd) == contents(repo)


async def test_an_undo_is_refused_beside_a_running_command_and_after_new(repo):
    async with (
        ScriptedModel(shell("sleep 600", yield_time_ms=250), default="Done.") as model,
        team(model, repo) as watch,
    ):
        await watch.do("go")
        assert "end it with /stop all" in (await watch.do("/undo")).reply
        await watch.agent.stop("s", background=True)
        await watch.do("/new")
        assert "no run left" in (await watch.do("/undo")).reply


@pytest.mark.slow
@pytest.mark.parametrize("next_use", ["/undo", "cat a.txt"])
async def test_an_undo_that_is_cut_short_is_finished(model, repo, tmp_path, monkeypatch, next_use):
    async def half_done(worktree, *_):
        (worktree.path / "a.txt").write_text("half")
        raise WorktreeError("the disk is full")

    async with team(model, repo, state_dir=tmp_path / "state") as watch:
        await watch.do("echo first > a.txt")
        await watch.do("echo second > a.txt")
        with monkeypatch.context() as patch:
            patch.setattr(Worktree, "restore", half_done)
            assert (await watch.do("/undo")).reply.startswith("Half done")

    async with team(model, repo, state_dir=tmp_path / "state") as watch:
        await watch.do(next_use)
        assert (await watch.cwd()).joinpath("a.txt").read_text() == "first\n"
        kept = "$(git for-each-ref --format='%(refname)' 'refs/midturn/*/before-undo-*')"
        assert sh(repo, f"git show {kept}:a.txt") == "second"
        await watch.do("true")
        assert "echo first > a.txt" in texts(model.prompts[-1])
        assert "echo second > a.txt" not in texts(model.prompts[-1])


@pytest.mark.slow
async def test_forget_finds_the_copy_of_an_undo_that_never_learnt_its_name(
    model, repo, monkeypatch
):
    fork = streaming.fork

    async def lose_the_reply(*arguments):
        await fork(*arguments)
        raise ConfigError("no reply")

    async with team(model, repo) as watch:
        await watch.do("echo SECRET")
        await watch.do("echo second > a.txt")
        monkeypatch.setattr(streaming, "fork", lose_the_reply)
        assert "no reply" in (await watch.do("/undo")).reply
        await watch.agent.forget("s")
        assert files_with("SECRET", model.home) == []


@pytest.mark.slow
async def test_forks_get_their_own_files_and_forgetting_keeps_the_work(model, repo, tmp_path):
    async with team(model, repo / "sub", state_dir=tmp_path / "state") as watch:
        agent = watch.agent
        await watch.do("echo 1 > b.txt")
        second = await watch.do("echo 2 >> b.txt")
        await agent.fork("s", "whole")
        await agent.fork("s", "cut", before=second.id)
        await watch.do("echo 3 >> b.txt", "cut")
        cwds = [await watch.cwd(key) for key in ("s", "whole", "cut")]
        assert [(cwd / "b.txt").read_text() for cwd in cwds] == ["1\n2\n", "1\n2\n", "1\n3\n"]
        assert "-two\n+1\n+2\n" in await agent.diff("whole")
        await agent.undo("whole")
        assert (cwds[1] / "b.txt").read_text() == "1\n"

        (cwds[0] / "late").write_text("unsaved")
        branch = sh(cwds[0], "git branch --show-current")
        await agent.forget("s")
        assert not cwds[0].exists()
        assert sh(repo, f"git show {branch}:sub/late") == "unsaved"

        sh(cwds[2], "git init -q nested")
        await agent.forget("cut")
        assert "sub/nested" in (await watch.event("notice", code="worktree_kept")).text
        assert await agent.history("cut") == []
        assert cwds[2].exists()


async def test_a_review_is_of_the_branch_and_a_broken_worktree_fails_its_run(repo):
    async with ScriptedModel() as model, team(model, repo / "sub") as watch:
        await watch.agent.configure("s", profile="web")
        await watch.settled(await watch.agent.review("s"))
        assert model.prompts[-1].count(f"git diff {sh(repo, 'git rev-parse main')}")

        cwd, asked = await watch.cwd(), len(model.prompts)
        sh(cwd.parent, f"rm -r sub; ln -s {repo} sub")
        receipt = await watch.do("go")
        assert (receipt.state, len(model.prompts)) == ("failed", asked)
        assert "symbolic link" in receipt.reason


async def test_a_stop_does_not_wait_for_a_checkout(model, repo, monkeypatch):
    begun = anyio.Event()

    async def endless(*_, **__):
        begun.set()
        await anyio.sleep_forever()

    monkeypatch.setattr(Worktree, "begin_run", endless)
    async with team(model, repo) as watch:
        receipt = await watch.say("touch x", route=WEB)
        await begun.wait()
        assert (await watch.agent.stop("s")).changed_files == ()
        assert await watch.settled(receipt) == ["cancelled"]
        assert model.prompts == []


async def test_what_cannot_have_worktrees_is_refused_at_start_up(model, tmp_path):
    profiles = {"web": Profile(worktree=True)}
    with pytest.raises(ConfigError, match="web sets worktree, but CodexRuntime is on another"):
        Harness(CodexRuntime(url=model.base_url.replace("http", "ws")), profiles=profiles)
    with pytest.raises(ConfigError, match="web sets worktree, which LoopRuntime cannot"):
        Harness(loop_on(model), profiles=profiles)
    with pytest.raises(StartupError, match=f"{tmp_path}: .*not a git repository"):
        async with Harness(CodexRuntime(home=model.home, cwd=tmp_path), profiles=profiles):
            pass
