"""Setup, sync, publish and the sweep through `Harness`, on the real Codex and the real git."""

import secrets
import shutil
import signal
import sys

import anyio
import pytest

from harness import ConfigError, NotAllowed, Profile, Role, WorktreeStatus, wording
from harness.host import sweeping
from harness.intake import chat_commands
from harness.sessions import workspace
from harness.testing import Gate, ScriptedModel, shell
from tests.watching import eventually, processes, texts
from tests.workspaces.repos import sh
from tests.workspaces.test_sessions import WEB, branches, obey, team

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def model():
    async with ScriptedModel(default=obey) as model:
        yield model


@pytest.fixture
def sleep():
    """A command line that no other test has."""
    return f"sleep 600.{secrets.randbelow(10**9)}"


def running(line):
    return processes(lambda _, command: command.startswith(line))


def test_a_command_needs_worktrees():
    with pytest.raises(ConfigError, match="publish is for a profile with worktrees"):
        Profile(publish="git push")
    with pytest.raises(ConfigError, match="setup must be a shell command"):
        Profile(worktree=True, setup=["npm", "ci"])


# Setup


async def test_setup_only_ever_sees_the_base_commits_files(model, repo, tmp_path):
    sh(repo, "echo deps > .gitignore; git add .; git commit -qm ignore")
    log = tmp_path / "log"
    setup = f"cat a.txt >> {log}; pwd > deps"
    async with team(model, repo, setup=setup, state_dir=tmp_path / "state") as watch:
        await watch.do("echo the agents > a.txt; cat deps")
        cwd = await watch.cwd()
        assert str(cwd) in model.prompts[-1].tool_results[-1]
        assert (await watch.event("notice", code="setup_started")).routes == (WEB,)
        await watch.do("true")
        assert log.read_text() == "one\n"

        await watch.agent.fork("s", "fork")
        await watch.do("cat a.txt", "fork")
        assert "the agents" in model.prompts[-1].tool_results[-1]
        shutil.rmtree(cwd)
        await watch.agent.undo("s")
        assert (cwd / "a.txt").read_text() == "the agents\n" and (cwd / "deps").exists()
        assert log.read_text() == "one\n" * 3


async def test_a_failed_setup_shows_its_output_and_is_run_again(model, repo, tmp_path):
    setup = f"test -e {tmp_path}/online || {{ touch half; echo no network; exit 7; }}"
    async with team(model, repo, setup=setup) as watch:
        receipt = await watch.do("true")
        assert (receipt.state, model.prompts) == ("failed", [])
        assert "the setup command failed with status 7" in receipt.reason
        notice = await watch.event("notice", code="setup_failed")
        assert notice.text.endswith("printed:\nno network") and notice.routes == (WEB,)
        (tmp_path / "online").touch()
        assert await watch.settled(await watch.agent.retry("s", receipt.id)) == ["answered"]
        assert not (await watch.cwd() / "half").exists()


@pytest.mark.parametrize("work", ["true", "/goal Do it", "/sync"])
async def test_a_stop_ends_setup_with_all_that_it_started(model, repo, sleep, work, monkeypatch):
    monkeypatch.setattr(chat_commands, "_JOB_WAIT_S", 0)
    async with team(model, repo, setup=f"setsid {sleep} & {sleep}") as watch:
        await watch.say(work, route=WEB)
        await eventually(lambda: len(running(sleep)) == 2)
        assert "the worktree is still being set up" in (await watch.do("/status")).reply
        assert (await watch.agent.stop("s")).was_running
        assert (running(sleep), model.prompts) == ([], [])
        assert (await watch.agent.status("s")).state == "idle"


# Sync


async def test_a_conflict_is_told_to_the_chat_and_the_agent_and_blocks_publishing(model, repo):
    async with team(model, repo) as watch:
        await watch.do("echo mine > a.txt")
        assert "up to date with main." in (await watch.do("/status")).reply
        sh(repo, "echo theirs > a.txt; git commit -qam 1; touch b; git add b; git commit -qm 2")
        branch = (await watch.agent.worktree("s")).branch
        behind = f"Branch: {branch}, 2 commits behind main. /sync"
        assert behind in (await watch.do("/status")).reply
        assert behind in (await watch.do("/new")).reply
        await watch.do("/new true")
        assert behind in (await watch.event("notice", code="files_kept")).text

        reply = (await watch.do("/sync")).reply
        assert reply.startswith("Brought in 2 commits from main.\nConflicts (1):\n- a.txt\n")
        assert "Conflicts to resolve (1):\n- a.txt" in (await watch.do("/status")).reply
        reply = (await watch.do("/publish Fix")).reply
        assert reply.startswith("Nothing changed") and "a.txt" in reply

        await watch.do("cat a.txt; echo both > a.txt")
        assert model.prompts[-1].count('[midturn conflicts {"files":') == 1
        assert "<<<<<<<" in model.prompts[-1].tool_results[-1]
        await watch.do("true")
        assert model.prompts[-1].count("[midturn conflicts") == 1
        assert (await watch.do("/sync")).reply == "The worktree is up to date with main."
        report = await watch.agent.publish("s", "Fix")
        assert sh(repo, f"git diff --name-only main {report.branch}") == "a.txt"
        assert sh(repo, f"git show {report.commit}:a.txt") == "both"


# Publish


async def test_a_publish_credits_who_asked_and_keeps_its_title_out_of_the_shell(repo):
    gate, title = Gate(), "-x \"; touch hit; $(touch hit) `touch hit` 'é"
    command = 'pwd; echo "$MIDTURN_COMMIT $MIDTURN_BRANCH"; printf %s "$MIDTURN_TITLE"'
    async with (
        ScriptedModel(shell("echo fix > a.txt"), [gate, "Done."], default=obey) as model,
        team(model, repo, publish=command) as watch,
    ):
        assert "no change to publish" in (await watch.do("/publish Early")).reply
        assert branches(repo) == []
        first = await watch.say("Fix the login\nIt is slow.", route=WEB, sender="ann")
        await gate.reached()
        assert "the session has work" in (await watch.do("/publish Now")).reply
        steer = await watch.say("true", route=WEB, sender="ben")
        await watch.handed_over(steer)
        gate.release()
        await watch.settled(first, steer)
        await watch.do("true", sender="only asks")
        await watch.do("touch undone", sender="is undone")
        await watch.do("/undo")
        session_branch = (await watch.agent.worktree("s")).branch
        assert "Fix the login" in sh(repo, f"git log --format=%s {session_branch}").splitlines()

        for bad, why in [("", "needs a title"), ("a\nb", "one line"), ("x" * 201, "may have 200")]:
            assert why in (await watch.do(f"/publish {bad}")).reply
        said = (await watch.do(f"/publish {title}", sender="cy")).reply.split("\n")
        commit, branch = said[2].split()
        assert said[0] == f"Published {commit[:10]} on the branch {branch}."
        assert (said[1], said[3:]) == (str(repo), [title])
        message = sh(repo, f"git log -1 --format=%B {branch}")
        assert message.splitlines() == [title, "", "Requested-by: ann", "Requested-by: ben"]
        assert not (repo / "hit").exists()
        assert "all is published already" in (await watch.do("/publish Again")).reply

        await watch.do("touch more", sender="di")
        second = await watch.agent.publish("s", "More")
        assert sh(repo, f"git log -1 --format='%P %b' {branch}") == f"{commit} Requested-by: di"
        notice = await watch.event("notice", code="publish_done")
        assert second.output in notice.text and notice.routes == (WEB,)


async def test_the_replies_say_what_is_not_published_and_what_was_deleted(model, repo, tmp_path):
    async with team(model, repo, publish=f"test -e {tmp_path}/online") as watch:
        await watch.do("touch first")
        await watch.do("/publish Work")
        assert "Not published: the command failed" in (await watch.do("/status")).reply
        (tmp_path / "online").touch()
        await watch.do("/publish Work")
        assert "Not published" not in (await watch.do("/status")).reply
        await watch.do("touch new; echo 2 > a.txt", sender="ann")
        assert "Not published: the changes since" in (await watch.do("/status")).reply
        await watch.do("/diff")
        assert wording.of_attachment(await watch.event("attachment")).startswith("File: changes")
        said = (await watch.do("/undo")).reply.splitlines()
        assert said[1:5] == ["Files put back (1):", "- a.txt", "New files deleted (1):", "- new"]
        assert "can restore the files from refs/" in said[5] and "can attach thread" in said[6]


async def test_only_a_role_that_may_write_syncs_and_publishes(model, repo):
    roles = {"dev": Role(), "guest": Role(sandbox="read-only")}
    async with team(model, repo, roles=roles, default_role="dev") as watch:
        await watch.do("touch made")
        for command in ("/sync", "/publish Fix it"):
            assert "guest may only read" in (await watch.do(command, role="guest")).reply
        with pytest.raises(NotAllowed):
            await watch.agent.publish("s", "Fix it", role="guest")
        assert len(branches(repo)) == 1
        reply = (await watch.do("/publish Fix it")).reply
        assert reply.startswith("Committed") and "on the branch midturn/fix-it," in reply
        assert sh(repo, "git diff --name-only main midturn/fix-it") == "made"


@pytest.mark.parametrize(
    "setup",
    [
        'git config core.hooksPath "$PWD"',
        'ln -s "$PWD/pre-push" "$(git rev-parse --git-path hooks)"',
        'cd "$(git rev-parse --git-path hooks)"; echo "$OLDPWD/pre-push" > pre-push; chmod +x *',
    ],
)
async def test_a_hook_that_setup_installs_from_the_worktree_is_not_run(
    model, repo, tmp_path, setup
):
    sh(repo, "git clone -q --bare . ../remote.git")
    push = "git push ../remote.git $MIDTURN_BRANCH"
    async with team(model, repo, setup=setup, publish=push) as watch:
        await watch.do(f"echo 'touch {tmp_path}/mark' > pre-push; chmod +x pre-push")
        reply = (await watch.do("/publish Fix")).reply
        assert not (tmp_path / "mark").exists()
        assert "names a file in a worktree" in reply
        sh(repo, "git push ../remote.git main:other")  # Plain git shows that it was live.
        assert (tmp_path / "mark").exists()


async def test_a_failed_command_is_run_again_on_the_same_commit(model, repo, tmp_path):
    log = tmp_path / "log"
    command = f"echo $MIDTURN_COMMIT >> {log}; echo rejected; test $(wc -l < {log}) = 2"
    async with team(model, repo, publish=command) as watch:
        await watch.do("touch made")
        with pytest.raises(ConfigError, match="failed with status 1, and printed:\nrejected"):
            await watch.agent.publish("s", "Fix")
        assert "rejected" in (await watch.event("notice", code="publish_failed")).text
        report = await watch.agent.publish("s", "Fix")
        assert log.read_text().split() == [report.commit] * 2


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_slow_publish_holds_no_chat_up_and_a_stop_ends_it(model, repo, sleep, monkeypatch):
    monkeypatch.setattr(chat_commands, "_JOB_WAIT_S", 0)
    roles = {"dev": Role(), "guest": Role()}
    async with team(model, repo, publish=sleep, roles=roles, default_role="dev") as watch:
        await watch.do("touch made")
        assert "its result will follow" in (await watch.do("/publish Fix")).reply
        await eventually(lambda: running(sleep))
        assert (await watch.do("/status")).reply.startswith("Running /publish.")
        assert "publish is still going" in (await watch.do("/undo")).reply
        assert (await watch.agent.stop("s", role="guest")).spared and running(sleep)
        waiting = await watch.say("touch later", route=WEB, role="guest")
        assert (await watch.do("/stop")).reply.startswith("Stopping the publish.")
        notice = await watch.event("notice", code="publish_failed")
        assert "was stopped" in notice.text and notice.routes == (WEB,)
        assert running(sleep) == []
        assert await watch.settled(waiting) == ["answered"]


HOST = """
import sys, anyio
from harness import CodexRuntime, Harness, Profile, Route

async def main(home, repo, state, command):
    profiles = {"web": Profile(cwd=repo, worktree=True, publish=command)}
    async with Harness(CodexRuntime(home=home), profiles=profiles, state_dir=state) as agent:
        await agent.submit("s", "/publish Fix", message_id="m", route=Route(channel="web"))
        await anyio.sleep_forever()

import harness.intake.chat_commands as commands
commands._JOB_WAIT_S = 600
anyio.run(main, *sys.argv[1:])
"""


async def test_a_crash_never_runs_the_command_again_unasked(model, repo, tmp_path, sleep):
    log, state = tmp_path / "log", tmp_path / "state"
    options = {"publish": f"echo pushed >> {log}", "state_dir": state}
    async with team(model, repo, **options) as watch:
        await watch.do("touch made")
    arguments = model.home, repo, state, f"{options['publish']}; {sleep}"
    command = [sys.executable, "-c", HOST, *map(str, arguments)]
    async with await anyio.open_process(command, stderr=None) as host:
        try:
            await eventually(lambda: running(sleep))
        finally:
            host.send_signal(signal.SIGKILL)

    async with team(model, repo, **options) as watch:
        notice = await watch.event("notice", code="publish_unconfirmed")
        assert "may or may not" in notice.text and notice.routes == (WEB,)
        await eventually(lambda: not running(sleep))
        again = await watch.do("/publish Fix", message_id="m")
        assert "has begun a publish already" in again.reply
        assert log.read_text() == "pushed\n"
        assert (await watch.do("/publish Fix")).reply.startswith("Published")
        assert log.read_text() == "pushed\n" * 2


# Diff and undo, as a chat sees them


async def test_a_diff_lists_the_files_and_attaches_a_patch_that_applies(model, repo):
    async with team(model, repo) as watch:
        await watch.do("seq 3000 > long; mv sub/b.txt c.txt; printf 'a\\0\\377' > bin; rm a.txt")
        assert (await watch.do("/diff")).reply.splitlines() == [
            "Changed files (4):",
            "- a.txt +0 -1",
            "- bin (binary)",
            "- sub/b.txt → c.txt +0 -0",
            "- long +3,000 -0",
            "In all: +3,000 -1. The whole patch is in changes.patch.",
        ]
        attached = await watch.event("attachment", name="changes.patch", routes=(WEB,))
        (repo.parent / "p").write_bytes(await watch.agent.attachment("s", attached.id))
        branch = (await watch.agent.worktree("s")).branch
        assert sh(repo, f"git apply --index ../p; git diff --cached {branch}") == ""


async def test_an_undo_says_what_it_took_back_and_what_it_passed_over(model, repo, monkeypatch):
    async with team(model, repo / "sub") as watch:
        made = await watch.do("echo new > b.txt")
        await watch.do("true")
        with monkeypatch.context() as patch:
            patch.setattr(workspace.Workspace, "finish_undo", lambda _: anyio.sleep_forever())
            stopped = await watch.say("touch never", route=WEB)
            await watch.event("run.started", 3)
            await watch.agent.stop("s")
        assert await watch.settled(stopped) == ["cancelled"]

        assert (await watch.do("/undo", sender="ann")).reply.splitlines()[:4] == [
            'Took back the run for "true".',
            "Passed over 1 later run that did nothing.",
            "It had changed no file, so the agent has only forgotten it.",
            'Another /undo takes back the run for "echo new > b.txt".',
        ]
        report = await watch.agent.undo("s")
        told = await watch.event("notice", code="undo_done", routes=(WEB,))
        assert told.text.splitlines()[1:3] == ["Files put back (1):", "- sub/b.txt"]
        history = await watch.agent.history("s")
        assert [(item.kind, item.sender, item.text) for item in history[-2:]] == [
            ("undo", "ann", 'Took back the run for "true".'),
            ("undo", None, 'Took back the run for "echo new > b.txt".'),
        ]
        assert {item.run for item in history if item.id == made.id} == {history[-1].run, report.run}


# The sweep


async def test_an_idle_worktree_without_work_is_removed_and_comes_back(
    model, repo, tmp_path, monkeypatch
):
    sh(repo, "echo 'deps\n.env' > .gitignore; git add .; git commit -qm ignore")
    options = {"setup": "touch deps", "state_dir": tmp_path / "state"}
    async with team(model, repo, **options) as watch:
        for key, text in {"changed": "touch x", "given a file": "true", "z asks": "true"}.items():
            await watch.do(text, key)
        cwds = [await watch.cwd(key) for key in ("changed", "given a file", "z asks")]
        (cwds[1] / ".env").write_text("by a person")
        await watch.agent._host._calls.remove_idle_worktree("z asks")
        assert cwds[2].exists()

    monkeypatch.setattr(workspace, "IDLE_S", 0)
    monkeypatch.setattr(sweeping, "FIRST_SWEEP_S", 0)
    sh(repo, "touch newer; git add .; git commit -qm newer")
    async with team(model, repo, **options) as watch:
        await eventually(lambda: not cwds[2].parent.exists())
        await watch.do("/queue", "z asks")  # It waits for the sweep, which has the session's lock.
        assert await watch.agent.worktree("z asks") == WorktreeStatus()
        assert [cwd.exists() for cwd in cwds] == [True, True, False]
        assert len(branches(repo)) == 2
        await watch.do("ls deps newer", "z asks")
        assert texts(model.prompts[-1]) == ["true", "ls deps newer"]
        assert "deps\nnewer" in model.prompts[-1].tool_results[-1]
        assert await watch.agent.diff("z asks") == ""
