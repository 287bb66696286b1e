"""Hosts that share a database, but not their state directory."""

import shutil
from pathlib import Path

import pytest

from harness import ConfigError, File, Profile, Role, Route
from harness.testing import ScriptedModel, shell
from tests.cluster.hosts import cluster_on
from tests.postgres import doctor, run
from tests.released.stored import restore_dump, unpacked
from tests.watching import HOLD, codex_on, loop_on, texts, watching
from tests.workspaces.repos import make_repository, sh

pytestmark = [pytest.mark.anyio, pytest.mark.postgres]

NOTES = File("notes.txt", b"Buy milk.\n")
WEB = Route(channel="web")
SHARE = "all hosts must share one state_dir"
WITHOUT_ITS_WORKTREES = """UPDATE midturn.sessions
    SET record = convert_to((convert_from(record, 'UTF8')::jsonb - 'worktrees')::text, 'UTF8')"""
"""Leaves the record as 0.2.0 wrote it."""
WITH_PAST_THREADS = """UPDATE midturn.sessions SET record = convert_to(
    (convert_from(record, 'UTF8')::jsonb || '{"past_threads": ["earlier"]}')::text, 'UTF8')"""
"""0.2.0 also listed there the threads that a session had left."""


@pytest.fixture
def anyio_backend():
    return "asyncio"


def obey(prompt):
    """The model runs each message as a shell command."""
    return "Done." if "output" in prompt.input[-1] else shell(texts(prompt)[-1])


@pytest.fixture
def repo(tmp_path):
    return make_repository(tmp_path / "repo")


@pytest.fixture
async def move_to(database, repo):
    """Stops the host that is up, and starts one on that state directory."""
    hosts = []

    async def move_to(state_dir):
        if hosts:
            await hosts.pop().close()
        host = await cluster.start(
            codex_on(cluster.model),
            state_dir=state_dir,
            profiles={"web": Profile(cwd=repo, worktree=True)},
            channels={"web": {"profile": "web"}},
        )

        async def do(text, session="s", route=WEB):
            receipt = await host.say(text, session, route=route)
            await host.settled(receipt)
            return receipt

        host.do, host.model = do, cluster.model
        hosts.append(host)
        return host

    async with cluster_on(database, default=obey) as cluster:
        yield move_to


def assert_refused(receipt):
    assert receipt.state == "failed" and SHARE in receipt.reason


async def test_a_host_without_the_worktree_refuses_all_work_on_it_and_nothing_is_lost(
    move_to, database, repo, tmp_path
):
    host = await move_to(tmp_path / "one")
    await host.do("echo work > new.txt")
    await host.agent.fork("s", "fork")
    refs = sh(repo, "git for-each-ref")

    host = await move_to(tmp_path / "two")
    prompts = len(host.model.prompts)
    refused = await host.do("cp new.txt copy.txt")
    assert_refused(refused)
    for call in (host.agent.diff, host.agent.undo, lambda key: host.agent.fork(key, "other")):
        with pytest.raises(ConfigError, match=SHARE):
            await call("s")
    await host.do("/new", "fork")
    for _ in range(2):
        assert_refused(await host.do("ls", "fork"))
    assert (len(host.model.prompts), sh(repo, "git for-each-ref")) == (prompts, refs)
    assert (await host.do("true", "no worktree", route=None)).state == "answered"
    assert "this host cannot see the worktree of" in doctor(database, tmp_path / "two").text
    assert doctor(database, tmp_path / "one").level != "problem"

    host = await move_to(tmp_path / "one")
    assert await host.settled(await host.agent.retry("s", refused.id)) == ["answered"]
    assert Path((await host.agent.status("s")).cwd, "copy.txt").read_text() == "work\n"


async def test_a_lost_worktree_can_be_given_up_and_is_then_never_used_again(move_to, tmp_path):
    """As in containers, each of which has a folder of its own at the same path."""
    state, disk = tmp_path / "state", tmp_path / "the first host's disk"
    host = await move_to(state)
    await host.do("echo work > new.txt")
    files = Path((await host.agent.status("s")).cwd)
    await host.close()
    state.rename(disk)

    host = await move_to(state)
    refused = await host.do("true")
    assert_refused(refused)
    assert f" {files.parent}:" in refused.reason
    files.parent.mkdir(parents=True)
    await host.do("echo more >> new.txt")
    assert (files / "new.txt").read_text() == "work\nmore\n"
    await host.close()
    shutil.rmtree(state)
    disk.rename(state)

    # These files are out of date, and saving them would take the later work back.
    assert_refused(await (await move_to(state)).do("true"))


@pytest.mark.parametrize("last", ["a run", "/new", "an undo"])
async def test_a_record_that_names_no_worktree_is_covered_too(
    move_to, database, repo, tmp_path, last
):
    host = await move_to(tmp_path / "one")
    await host.do("echo work > new.txt")
    if last != "a run":
        await host.do("/new")
    if last == "an undo":
        await host.do("true")
        await host.agent.undo("s")
    else:
        shutil.rmtree(repo / ".git" / "worktrees")  # As in a clone, which knows nothing of it.
    await host.close()
    run(database, WITHOUT_ITS_WORKTREES)
    if last == "an undo":
        run(database, WITH_PAST_THREADS)

    host = await move_to(tmp_path / "two")
    for _ in range(2):
        assert_refused(await host.do("true"))
    host = await move_to(tmp_path / "one")
    assert (await host.do("true")).state == "answered"
    assert "+work" in await host.agent.diff("s")


async def test_a_single_host_names_the_worktree_too_for_the_sake_of_a_later_copy(repo, tmp_path):
    profiles = {"web": Profile(cwd=repo, worktree=True)}
    options = {"profiles": profiles, "channels": {"web": {"profile": "web"}}}
    async with (
        ScriptedModel(default="OK") as model,
        watching(codex_on(model), state_dir=tmp_path / "state", **options) as host,
    ):
        await host.settled(await host.say("hello", route=WEB))
        await host.agent.undo("s")
        record = await host.agent._host.store.session("s")
    assert not record.checkpoints and list(record.worktrees) == [str(repo)]


async def test_forget_says_that_it_cannot_reach_the_worktree(move_to, tmp_path):
    await (await move_to(tmp_path / "one")).do("true")
    host = await move_to(tmp_path / "two")
    await host.agent.forget("s")
    assert "state_dir of another host" in (await host.event("notice", code="worktree_kept")).text


@pytest.mark.parametrize("mode", ["followup", "collect"])
async def test_a_waiting_message_whose_file_is_elsewhere_fails_alone_and_can_be_retried(
    database, tmp_path, mode
):
    state, disk = tmp_path / "state", tmp_path / "the first host's disk"
    async with cluster_on(database, HOLD) as cluster:
        host = await cluster.start(state_dir=state)
        await host.say("start")
        await cluster.hold.reached()
        for id, files in (("before", []), ("file", [NOTES]), ("after", [])):
            await host.say(id, message_id=id, files=files, mode=mode)
        await host.close()
        assert doctor(database, state).level != "problem"
        state.rename(disk)
        assert "this host cannot see the file" in doctor(database, state).text

        host = await cluster.start(state_dir=state)
        receipts = [await host.agent.receipt("s", id) for id in ("before", "file", "after")]
        assert await host.settled(*receipts) == ["answered", "failed", "answered"]
        assert_refused(receipts[1])
        assert receipts[1].code == "file_missing" and "notes.txt" in receipts[1].reason
        assert texts(cluster.model.prompts[-1]) == ["start", "before", "after"]

        shutil.copytree(disk, state, dirs_exist_ok=True)
        assert await host.settled(await host.agent.retry("s", "file")) == ["answered"]
        [file] = state.glob("files/*/sent/*/notes.txt")
        assert cluster.model.prompts[-1].count(str(file)) == 1


async def test_nor_does_such_a_message_steer(database, tmp_path, runtime):
    async with cluster_on(database, HOLD) as cluster:
        host = await cluster.start(runtime(cluster.model), state_dir=tmp_path / "state")
        first = await host.say("start")
        await cluster.hold.reached()
        with_file = await host.say("file", files=[NOTES], mode="followup")
        shutil.rmtree(tmp_path / "state" / "files")
        await host.agent.promote("s", with_file.id)
        after = await host.say("after")
        cluster.hold.release()
        assert await host.settled(first, with_file, after) == ["answered", "failed", "answered"]
        assert with_file.code == "file_missing"
        assert texts(cluster.model.prompts[-1]) == ["start", "after"]


async def test_the_worktrees_and_files_of_0_2_0_are_missed_too(database):
    restore_dump(database)
    with unpacked("postgres") as place:
        shutil.rmtree(place / "state")
        async with cluster_on(database) as cluster:
            code = Profile(runtime=codex_on(cluster.model), cwd=place / "repository", worktree=True)
            host = await cluster.start(
                loop_on(cluster.model),
                state_dir=place / "state",
                profiles={"code": code},
                roles={"owner": Role(steers=["guest"]), "guest": Role()},
                default_role="owner",
            )
            refused = [
                await host.agent.receipt("busy", "file"),
                await host.agent.receipt("busy-code", "next"),
                await host.say("Go on", "code"),
            ]
            await host.settled(*refused)
            for receipt in refused:
                assert_refused(receipt)
            assert await host.settled(await host.agent.receipt("busy", "edited")) == ["answered"]
        assert not list(place.glob("state/worktrees/*/"))


async def test_hosts_that_use_neither_need_not_share(database, tmp_path):
    async with cluster_on(database) as cluster:
        for name in ("one", "two"):
            host = await cluster.start(state_dir=tmp_path / name)
            assert await host.settled(await host.say(name)) == ["answered"]
            assert doctor(database, tmp_path / name).level != "problem"
            await host.close()
        assert texts(cluster.model.prompts[-1]) == ["one", "two"]
