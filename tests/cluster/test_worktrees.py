"""Worktrees on hosts that share their state directory, each with a Codex home of its own."""

from pathlib import Path

import anyio
import pytest

from harness import CodexRuntime, ConfigError, Profile, Route, SyncReport
from harness.host import sweeping
from harness.sessions import workspace
from tests.cluster.hosts import cluster_on
from tests.cluster.test_state_dirs import obey
from tests.runtimes.codex.moves import another_home
from tests.watching import eventually, texts
from tests.workspaces.repos import make_repository, sh

pytestmark = [pytest.mark.anyio, pytest.mark.postgres]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def start(database, tmp_path):
    """Starts the host of that name, which has the same Codex home each time."""
    repo, homes = make_repository(tmp_path / "repo"), {}

    async def start(name, **commands):
        if name not in homes:
            homes[name] = another_home(cluster.model, tmp_path / name)
        host = await cluster.start(
            CodexRuntime(home=homes[name], sandbox="workspace-write", approval_policy="never"),
            state_dir=tmp_path / "state",
            profiles={"web": Profile(cwd=repo, worktree=True, **commands)},
            channels={"web": {"profile": "web"}},
        )

        async def do(text):
            """Returns what people had written in the model's last prompt."""
            await host.settled(await host.say(text, route=Route(channel="web")))
            return texts(cluster.model.prompts[-1])

        host.do, host.repo = do, repo
        return host

    async with cluster_on(database, default=obey) as cluster:
        yield start


@pytest.mark.parametrize("attaches", ["has the first run only", "has none of it"])
async def test_any_host_returns_to_the_whole_conversation_after_an_undo(start, tmp_path, attaches):
    host = await start("has the first run only")
    await host.do("echo 1 > n")
    await host.close()
    host = await start("has both")
    await host.do("echo 2 > n")
    kept = (await host.agent.undo("s")).kept_thread
    assert await host.do("echo 3 > n") == ["echo 1 > n", "echo 3 > n"]
    await host.close()

    host = await start(attaches)
    for _ in range(2):  # The call is made again if its host dies before it answers.
        await host.agent.attach("s", kept)
    assert await host.do("echo 4 > n") == ["echo 1 > n", "echo 2 > n", "echo 4 > n"]

    await host.agent.undo("s")
    assert len(list(tmp_path.glob("state/undone/[!.]*"))) == 1
    await host.agent.forget("s")
    assert list(tmp_path.glob("state/undone/[!.]*")) == []


async def test_a_publish_is_asked_for_and_stopped_through_another_host(start, tmp_path):
    log = tmp_path / "log"
    command = f"echo $MIDTURN_TITLE | tee -a {log}; test $MIDTURN_TITLE = Quick || sleep 600"
    owner, other = [await start(name, setup="true", publish=command) for name in ("a", "b")]
    await owner.do("touch made")
    sh(owner.repo, "git commit -q --allow-empty -m moved")
    assert (await other.agent.worktree("s")).behind == 1
    assert await other.agent.sync("s") == SyncReport("main", 1)

    async def publish_slowly():
        with pytest.raises(ConfigError, match="the publish was stopped"):
            await other.agent.publish("s", "Slow")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(publish_slowly)
        await eventually(log.exists)
        assert (await other.agent.status("s")).owner == owner.name
        assert (await other.agent.stop("s")).was_running
    assert (await other.agent.publish("s", "Quick")).output == "Quick"
    assert log.read_text() == "Slow\nQuick\n"


async def test_a_worktree_that_one_host_has_swept_comes_back_on_another(start, monkeypatch):
    host = await start("a")
    await host.do("true")
    cwd = Path((await host.agent.status("s")).cwd)
    await host.close()
    with monkeypatch.context() as patch:
        patch.setattr(workspace, "IDLE_S", 0)
        patch.setattr(sweeping, "FIRST_SWEEP_S", 0)
        host = await start("b")
        await eventually(lambda: not cwd.exists())
        await host.say("/queue")  # It waits for the sweep, which has the session's lock.
        await host.close()
    assert await (await start("a")).do("touch made") == ["true", "touch made"]
    assert (cwd / "made").exists()
