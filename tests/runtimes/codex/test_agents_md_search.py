"""Under a permission profile, the model gets what plain Codex would find in its project."""

import functools
import subprocess

import pytest

from harness.runtimes.codex.loading import Loader
from protocol import CodexClient, RpcError
from tests.runtimes.remote.network import remote
from tests.watching import codex_on, scripted_harness

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

SKILL = "---\nname: {0}\ndescription: The {0} way to ship.\n---\nShip it."
BOTH = ["inner", "outer"]


def fill(cwd):
    """Give the working folder and the one above it each an AGENTS.md and a skill."""
    for name, folder in zip(BOTH, (cwd, cwd.parent), strict=True):
        (folder / "AGENTS.md").write_text(f"The {name} rule.")
        skill = folder / ".agents" / "skills" / name
        skill.mkdir(parents=True)
        (skill / "SKILL.md").write_text(SKILL.format(name))


def init(folder, *options):
    subprocess.run(["git", "init", "-q", *options, folder], check=True)


async def rules_and_skills(r):
    assert await r.settled(await r.say("hello")) == ["answered"]
    prompt = str(r.model.prompts[-1].body)
    rules = [name for name in BOTH if f"The {name} rule." in prompt]
    assert rules == [name for name in BOTH if f"/{name}/SKILL.md" in prompt]
    return rules


@pytest.mark.parametrize("has_own_repository", [True, False])
async def test_codex_searches_no_further_than_a_folder_that_is_its_own_project(
    has_own_repository, monkeypatch
):
    async def noting(loader, link, method, params, *arguments, **options):
        loads.append(params)
        return await request(loader, link, method, params, *arguments, **options)

    loads, request = [], Loader.request
    monkeypatch.setattr(Loader, "request", noting)
    async with scripted_harness(codex_on) as r:
        fill(r.model.cwd)
        if has_own_repository:
            init(r.model.cwd.parent)
            init(r.model.cwd)
        assert await rules_and_skills(r) == ["inner"]
    assert loads[-1]["config"]["project_root_markers"] == []


@pytest.mark.parametrize("git_is_a_file", [False, True])
@pytest.mark.parametrize(
    "opened", [functools.partial(scripted_harness, codex_on), remote], ids=["local", "remote"]
)
async def test_a_writable_subfolder_gets_the_instructions_of_its_repository(
    opened, git_is_a_file, tmp_path
):
    async with opened() as r:
        fill(r.model.cwd)
        options = [f"--separate-git-dir={tmp_path / 'git'}"] if git_is_a_file else []
        init(r.model.cwd.parent, *options)
        assert await rules_and_skills(r) == BOTH


async def test_the_operators_own_root_markers_hold():
    runtime = functools.partial(codex_on, config={"project_root_markers": ["root-is-here"]})
    async with scripted_harness(runtime) as r:
        fill(r.model.cwd)
        init(r.model.cwd)
        (r.model.cwd.parent / "root-is-here").touch()
        assert await rules_and_skills(r) == BOTH


@pytest.mark.parametrize(("failures", "state"), [(2, "answered"), (100, "failed")])
async def test_a_load_is_tried_again_if_a_path_vanished_under_its_sandbox(
    failures, state, monkeypatch
):
    """The real race is too rare to wait for, so this puts in the error that it gave."""

    async def failing(client, method, params=None, **options):
        if method == "thread/start" and "permissions" in params and errors:
            raise RpcError(-32603, errors.pop())
        return await request(client, method, params, **options)

    errors = ["error building bubblewrap command: No such file or directory"] * failures
    request = CodexClient.request
    monkeypatch.setattr(CodexClient, "request", failing)
    async with scripted_harness(codex_on) as r:
        assert await r.settled(await r.say("hello")) == [state]
    assert len(errors) == max(failures - 5, 0)
