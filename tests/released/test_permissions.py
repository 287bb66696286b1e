"""0.2.0 gave threads a `sandbox` where today's get a profile, and its recordings still replay.

With that release on PYTHONPATH, running this file makes the recordings.
"""

import subprocess
import tempfile
from pathlib import Path

import anyio
import pytest

from harness import CodexRuntime, File, Harness, Profile, Role
from harness.testing import ScriptedModel
from protocol.cassettes import Player, Recorder, ReplayMismatch

FOLDER = Path(__file__).parent / "0.2.0" / "permissions"
STORIES = {
    "named": {"lead": Role("workspace-write", approves=["lead"]), "guest": Role("read-only")},
    "unnamed": {"lead": Role(approves=["lead"]), "guest": Role(approval_policy="never")},
}


async def story(root, roles, **runtime):
    """Two roles share a worktree in a temporary folder, send a file, and go on in a fork."""
    commit = "git -c user.name=Test -c user.email=test@example.com commit -qm Begin --allow-empty"
    subprocess.run(f"git init -q web && cd web && {commit}", shell=True, cwd=root, check=True)
    web = Profile(root / "web", worktree=True, config={"features.goals": False})
    codex = CodexRuntime(cwd=root / "web", **runtime)
    async with Harness(
        codex, profiles={"web": web}, roles=roles, state_dir=root / "state"
    ) as agent:

        async def ask(session, role, **more):
            receipt = await agent.submit(session, f"This is the {role}.", role=role, **more)
            await receipt.wait()
            assert (receipt.state, receipt.reply) == ("answered", "OK")

        await agent.configure("chat", profile="web")
        await ask("chat", "lead")
        await ask("chat", "guest", files=[File("build.log", b"red")])
        await agent.fork("chat", "copy")
        await ask("copy", "lead")


@pytest.mark.parametrize("name", STORIES)
def test_a_recorded_team_replays(name, tmp_path):
    anyio.run(lambda: story(tmp_path, STORIES[name], replay=Player(FOLDER / f"{name}.jsonl")))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("named", {"guest": Role("workspace-write")}),
        ("named", {"lead": Role(approves=["lead"])}),
        ("unnamed", {"lead": Role("workspace-write", approves=["lead"])}),
    ],
)
def test_another_sandbox_than_the_recorded_one_is_a_mismatch(name, change, tmp_path):
    player = Player(FOLDER / f"{name}.jsonl", match="shape")
    with pytest.raises(ReplayMismatch, match=r"params\.sandbox differs"):
        anyio.run(lambda: story(tmp_path, STORIES[name] | change, replay=player))


async def record():
    for name, roles in STORIES.items():
        async with ScriptedModel() as model:
            with tempfile.TemporaryDirectory() as root:
                recorder = Recorder(FOLDER / f"{name}.jsonl")
                await story(Path(root), roles, home=model.home, record=recorder)


if __name__ == "__main__":
    anyio.run(record)
