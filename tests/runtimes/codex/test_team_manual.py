"""The config file of docs/team.md, as it stands there, on the real binary."""

import os
import re
from pathlib import Path

import pytest

from harness import File, Route, load_config
from harness.cli.token_folder import exposure
from harness.testing import ScriptedModel, shell
from tests.runtimes.codex.hosts import answered, on_asyncio, told
from tests.watching import codex_children, texts, watch_of
from tests.workspaces.repos import sh

pytestmark = on_asyncio

PAGE = (Path(__file__).parents[3] / "docs/team.md").read_text()
REPOSITORIES = ("web", "api", "docs")


def obey(prompt):
    """The model runs each message as a shell command, with its file's path as `$FILE`."""
    if "output" in prompt.input[-1]:
        return "Done."
    path = "".join(re.findall(r'"path":"(.*?)"', prompt.user_texts[-1]))
    return shell(f"FILE='{path}'; {texts(prompt)[-1]}")


@pytest.fixture
def config(tmp_path):
    for name in REPOSITORIES:
        sh(tmp_path, f"git init -q {name}")
        sh(tmp_path / name, "git -c user.name=a -c user.email=a@b commit -qm First --allow-empty")
    (tmp_path / "midturn.toml").write_text(re.search(r"```toml\n(.*?)```", PAGE, re.S)[1])
    return load_config(tmp_path / "midturn.toml", state_dir=str(tmp_path / "state"))


async def test_no_session_can_write_beside_the_config_file(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert exposure(tmp_path / "state/tokens", config, scripted=False) is None


async def test_a_lead_writes_in_three_repositories_and_a_guest_only_reads(config, tmp_path):
    async with ScriptedModel(default=obey) as model:
        binary = os.environ.get("MIDTURN_TEST_CODEX")
        runtime = config.make_runtime(home=model.home, cwd=model.cwd, binary=binary)
        async with watch_of(config.make_harness(runtime, drain_s=0)) as r:
            for name in ("api", "docs"):
                await r.agent.configure(name, profile=name)
            folders, prompts = {}, {}
            for name in REPOSITORIES:
                slack = {"session": name, "route": Route(channel="slack")}
                await answered(r, "touch leads", role="lead", **slack)
                log = File("build.log", f"error in {name}".encode())
                await answered(r, 'touch guests; cat "$FILE"', role="guest", files=[log], **slack)
                folders[name] = Path((await r.agent.status(name)).cwd)
                prompts[name] = model.prompts[-1]
            assert len(codex_children()) == 1
            assert "not allowed" in (await r.say("/undo", "web", role="guest")).reply
            assert (await r.say("Hello", "web")).code == "unknown_role"
            assert "leads" in await r.agent.diff("web")
    for name in REPOSITORIES:
        assert [path.name for path in folders[name].glob("[!.]*")] == ["leads"]
        assert f"error in {name}" in prompts[name].tool_results[-1]
    in_checkout = [name for name in REPOSITORIES if (tmp_path / name / "leads").exists()]
    assert in_checkout == ["api", "docs"]
    assert [name for name in REPOSITORIES if "Use pnpm." in told(prompts[name])] == ["web"]
    assert prompts["api"].body["reasoning"]["effort"] == "high"
