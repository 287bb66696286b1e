"""What a run can read, on the real binary. Each case is judged by a tool's result in the prompt."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from harness import (
    AcpRuntime,
    CodexRuntime,
    ConfigError,
    File,
    Harness,
    PiRuntime,
    Profile,
    Role,
    StartupError,
    load_config,
)
from harness.gateway import Gateway
from harness.testing import Call, Gate, ScriptedModel, shell
from protocol import find_codex
from tests.runtimes.codex.hosts import answered, host, on_asyncio, one_host, told
from tests.runtimes.remote.network import codex_at, served
from tests.watching import codex_children, codex_on, picture, watch_of, watching

pytestmark = [*on_asyncio, pytest.mark.slow]

ROLES = {
    "lead": Role(sandbox="workspace-write", approval_policy="on-request", approves=["lead"]),
    "guest": Role(sandbox="read-only", approval_policy="never"),
    "writer": Role(sandbox="workspace-write", approval_policy="on-request"),
    "auditor": Role(sandbox="read-only", reads="host"),
}
ESCALATED = {"sandbox_permissions": "require_escalated", "justification": "Why"}


@pytest.fixture
def outside():
    """A folder that no sandbox can write, unlike the temporary one."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield Path(folder).resolve()


def plant(path, text="MARKER"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def configure(model, top="", tables=""):
    file = model.home / "config.toml"
    file.write_text(f"{top}\n{file.read_text()}\n{tables}")


async def result(r, call, session="s", **options):
    r.model.add(call)
    await answered(r, "go", session, **options)
    return r.model.prompts[-1].tool_results[-1]


async def sh(r, command, session="s", **options):
    return (await result(r, shell(command), session, **options)).partition("Output:\n")[2]


async def escalated(r, command, **options):
    asked = len(r.all("approval.requested"))
    r.model.add(shell(command, **ESCALATED))
    receipt = await r.say("go", **options)
    await r.agent.approve("s", (await r.event("approval.requested", asked + 1)).request_id)
    assert await r.settled(receipt) == ["answered"]
    return r.model.prompts[-1].tool_results[-1].partition("Output:\n")[2]


def sent_path(r):
    label = r.model.prompts[-1].user_texts[-1].partition("[midturn file ")[2]
    return json.JSONDecoder().raw_decode(label)[0]["path"]


def git(folder, *arguments):
    names = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    subprocess.run(["git", *names, *arguments], cwd=folder, check=True, capture_output=True)


@pytest.mark.parametrize("role", [None, *ROLES])
async def test_no_run_reads_the_login_a_conversation_the_state_or_another_sessions_file(role):
    async with ScriptedModel() as model:
        plant(model.home / "auth.json", '{"OPENAI_API_KEY": "MARKER"}')
        plant(model.home / "auth.json.bak")
        async with host(model, roles=role and ROLES) as r:
            await answered(r, "MARKER", "other", role=role, files=[File("theirs", b"MARKER")])
            theirs = sent_path(r)
            plant(r.agent.state_dir / "tokens" / "one.json")
            await answered(r, "look", role=role, files=[File("mine", b"my own")])
            search = f"grep -rl MARK[E]R {model.home.parent} {theirs} 2>&-; cat {sent_path(r)}"
            assert await sh(r, search, role=role) == "my own"
            found = subprocess.run(search, shell=True, capture_output=True, text=True).stdout
            for place in (
                "auth.json",
                "sessions/",
                "_1.sqlite",
                "state.sqlite3",
                "theirs",
                "one.j",
            ):
                assert place in found


async def test_a_role_that_reads_its_folder_has_that_and_what_the_profile_opens(
    outside, monkeypatch
):
    monkeypatch.setenv("DATABASE_PASSWORD", "MARKER")
    monkeypatch.setenv("NODE_ENV", "test")
    key, tool = plant(outside / ".ssh" / "id"), plant(outside / "tools" / "x", "a tool")
    (outside / "chart.png").write_bytes(picture())
    profiles = {"web": Profile(readable=[tool.parent], env=["NODE_ENV"])}
    async with one_host(roles=ROLES, profiles=profiles) as r:
        plant(r.model.cwd / "code", "the code")
        await r.agent.configure("s", profile="web")
        look = f"cat code {tool} {key} 2>&-; echo $NODE_ENV $DATABASE_PASSWORD"
        view = Call("view_image", {"path": str(outside / "chart.png")})
        for role in ("guest", "lead", "writer"):
            seen, image = await sh(r, look, role=role), await result(r, view, role=role)
            if role == "lead":
                assert seen == "the codea toolMARKERtest MARKER\n" and "data:image" in image
            else:
                assert seen == "the codea tooltest\n" and "data:image" not in image
                assert f"Runs for the role {role} can read only" in told(r.model.prompts[-1])
        assert "the role lead" not in told(r.model.prompts[-1])


async def test_an_approved_escalation_runs_in_the_working_folder_and_reads_no_secret(outside):
    async with ScriptedModel() as model:
        login = plant(model.home / "auth.json", '{"OPENAI_API_KEY": "MARKER"}')
        async with host(model, roles=ROLES) as r:
            r.agent.hide(outside / "missing" / "one", outside / "missing" / "two")
            for role in ("lead", "writer"):
                look = f"cat {login} {r.agent.state_dir}/state.sqlite3 2>&-; pwd"
                seen = await escalated(r, f"touch {outside}/{role}; {look}", role=role)
                assert seen == f"{model.cwd}\n" and (outside / role).exists()
            assert await escalated(r, f"ls {outside}", role="lead") == "lead\nwriter\n"


async def test_a_secret_in_a_writable_folder_can_be_neither_changed_nor_moved_out(tmp_path):
    async with ScriptedModel() as model:
        file = plant(model.cwd / "deploy" / "etc" / "midturn.toml", "# MARKER\n")
        state, tokens = model.cwd / "var" / "state", tmp_path / "tokens"
        agent = load_config(file).make_harness(codex_on(model), state_dir=state)
        async with watch_of(agent) as r:
            r.model = model
            Gateway(agent, token="a-long-enough-token", token_dir=tokens)
            await sh(r, f"mv deploy/etc deploy/a; mv deploy b; mv var c; mv {tmp_path} {tmp_path}2")
            await sh(r, f"touch deploy/etc/new var/state/new var/state/tokens/new {tokens}/new")
            assert await sh(r, "grep -rl MARK[E]R . 2>&-") == ""
        assert file.exists() and (file.parent / "new").exists()
        assert not [*state.rglob("new"), *tokens.iterdir()]


@pytest.mark.parametrize("role", ROLES)
async def test_what_the_operators_own_profile_denies_stays_denied(role, outside):
    async with ScriptedModel() as model:
        secret, cache = plant(outside / "vault" / "key"), plant(outside / "cache" / "x").parent
        plant(model.cwd / "prod.env")
        plant(model.cwd / "code", "the code")
        tables = f"""
            [permissions.base]
            extends = ":workspace"
            filesystem = {{ "{secret.parent}" = "deny", "{cache}" = "write" }}
            [permissions.ours]
            extends = "base"
            filesystem = {{ ":workspace_roots" = {{ "*.env" = "deny" }} }}
        """
        configure(model, 'default_permissions = "ours"', tables)
        profiles = {"web": Profile(readable=[secret])}
        async with host(model, {"sandbox": None}, roles=ROLES, profiles=profiles) as r:
            await r.agent.configure("s", profile="web")
            look = f"touch new {cache}/new 2>&-; cat code prod.env {secret} 2>&-"
            assert await sh(r, look, role=role) == "the code"
        may_write = ROLES[role].sandbox == "workspace-write"
        assert (model.cwd / "new").exists() == (cache / "new").exists() == may_write


async def test_the_operators_own_glob_still_reaches_into_folders():
    async with ScriptedModel() as model:
        plant(model.cwd / "a" / "b" / "prod.vault")
        plant(model.cwd / "a" / "b" / "code", "the code")
        tables = """
            [permissions.ours]
            extends = ":workspace"
            filesystem = { ":workspace_roots" = { "**/*.vault" = "deny" } }
        """
        configure(model, 'default_permissions = "ours"', tables)
        async with host(model, {"sandbox": None}) as r:
            assert await sh(r, "cat a/b/* 2>&-") == "the code"


async def test_a_lead_keeps_the_network_and_the_writable_roots_of_codexs_config(outside):
    async with ScriptedModel() as model:
        roots = f'writable_roots = ["{outside}"]'
        configure(model, tables=f"[sandbox_workspace_write]\nnetwork_access = true\n{roots}")
        port = model.base_url.split(":")[2].split("/")[0]
        async with host(model, roles=ROLES) as r:
            for role in ("lead", "guest"):
                reach = (
                    f"exec 2>&-; touch {outside}/{role}; : <>/dev/tcp/127.0.0.1/{port} && echo up"
                )
                assert await sh(r, reach, role=role) == {"lead": "up\n", "guest": ""}[role]
        assert [path.name for path in outside.glob("[!.]*")] == ["lead"]


async def test_git_instructions_and_skills_work_for_a_guest_behind_a_wrapper(outside):
    real = find_codex(os.environ.get("MIDTURN_TEST_CODEX"))
    wrapper = plant(outside / "bin" / "codex", f'#!/bin/sh\n"{real}" "$@"\n')
    wrapper.chmod(0o755)
    repository = plant(outside / "repo" / "AGENTS.md", "The root's rule.").parent
    plant(repository / "web" / "code", "one\n")
    plant(repository / ".env")
    git(repository, "init")
    git(repository, "add", "AGENTS.md", "web")
    git(repository, "commit", "-m", "Begin")
    plant(repository / "web" / "code", "two\n")
    plant(repository / ".git" / "git-crypt" / "keys" / "default")
    async with ScriptedModel() as model:
        # Outside a temporary folder, Codex starts its sandbox through links in its home.
        model.home = Path(shutil.copytree(model.home, outside / "home"))
        skill = "---\nname: audit\ndescription: Audits.\n---\nThe skill's text.\n"
        skill = plant(model.home / "skills" / "audit" / "SKILL.md", skill)
        profiles = {"web": Profile(cwd=repository / "web")}
        async with host(model, {"binary": wrapper}, roles=ROLES, profiles=profiles) as r:
            await r.agent.configure("s", profile="web")
            look = f"git log --format=%s; git diff . | tail -1; rg -N text {skill}"
            assert await sh(r, look, role="guest") == "Begin\n+two\nThe skill's text.\n"
            assert await sh(r, "grep -rl MARK[E]R .. 2>&-", role="guest") == ""
            assert "The root's rule." in json.dumps(model.prompts[0].body)
            await sh(r, "f=$(mktemp) && echo three >$f && cp $f code", role="writer")
            assert (repository / "web" / "code").read_text() == "three\n"


async def test_a_read_only_run_changes_neither_its_folder_nor_its_files_and_is_told_so():
    async with one_host({"sandbox": "read-only"}) as r:
        await answered(r, "look", files=[File("log", b"the log")])
        path = sent_path(r)
        assert await sh(r, f"exec 2>&-; touch new; rm {path}; cat {path}") == "the log"
        assert "whatever `sandbox_mode` says" in told(r.model.prompts[0])
        assert not (r.model.cwd / "new").exists()


async def test_an_agents_md_that_is_a_link_brings_no_hidden_file_into_the_prompt(outside):
    async with one_host(roles=ROLES) as r:
        r.model.add(shell("sleep 100", yield_time_ms=250))
        await answered(r, "keep the thread loaded", role="writer")
        (r.model.cwd / "AGENTS.md").symlink_to(plant(outside / "key"))
        await answered(r, "again", role="writer")
        (r.model.cwd / "AGENTS.md").unlink()
        (r.model.cwd / "AGENTS.md").symlink_to(plant(r.model.cwd / "RULES.md", "A new rule."))
        await answered(r, "again", role="writer")
        prompt = json.dumps(r.model.prompts[-1].body)
        assert "A new rule." in prompt and "MARKER" not in prompt


async def test_a_secret_of_the_hosts_reaches_no_command_under_any_name(monkeypatch):
    monkeypatch.setenv("OUR_API", "Bearer a-token-of-the-gateway")
    monkeypatch.setenv("PROVIDER_KEY", "the-login")
    monkeypatch.setenv("OTHER", "kept")
    async with one_host({"config": {"model_providers.local.env_key": "PROVIDER_KEY"}}) as r:
        Gateway(r.agent, token="a-token-of-the-gateway")  # Codex runs already.
        assert await sh(r, "echo $OUR_API $PROVIDER_KEY $OTHER") == "kept\n"


async def test_a_role_gets_only_the_mcp_servers_that_it_names(tmp_path):
    def server(name):
        return {"command": "touch", "args": [str(tmp_path / name)]}

    roles = ROLES | {"partner": Role(mcp_servers=["wiki"])}
    profiles = {"web": Profile(config={"mcp_servers.wiki": server("wiki")})}
    async with ScriptedModel() as model:
        configure(model, tables=f'[mcp_servers.db]\ncommand = "touch"\nargs = ["{tmp_path}/db"]')
        async with host(model, roles=roles, profiles=profiles) as r:
            await r.agent.configure("s", profile="web")
            for role, started in (("guest", []), ("partner", ["wiki"]), ("lead", ["db", "wiki"])):
                await answered(r, "hello", role=role)
                assert sorted(path.name for path in tmp_path.iterdir()) == started


async def test_a_plan_gets_no_mcp_server_and_the_next_run_does(tmp_path):
    async with ScriptedModel() as model:
        configure(model, tables=f'[mcp_servers.db]\ncommand = "touch"\nargs = ["{tmp_path}/db"]')
        async with host(model) as r:
            for text, started in (("/plan it", []), ("do it", ["db"])):
                await answered(r, text)
                assert [path.name for path in tmp_path.iterdir()] == started


async def test_a_remote_codex_hides_its_home_and_keeps_a_guest_to_its_folder(outside):
    async with served() as (model, _, network):
        login, key = plant(model.home / "auth.json.bak"), plant(outside / "key", "a key")
        async with watching(codex_at(network.url, model), roles=ROLES) as r:
            r.model = model
            assert await sh(r, f"cat {login} {key} 2>&-", role="lead") == "a key"
            assert await sh(r, f"cat {login} {key} 2>&-", role="guest") == ""


@asynccontextmanager
async def without_namespaces(outside, monkeypatch):
    refusal = "bwrap: No permissions to create a new namespace"
    usage = '[ "$1" = --help ] && exec echo --argv0 --perms --as-pid-1'
    script = f"#!/bin/sh\n{usage}\necho {refusal} >&2; exit 1\n"
    plant(outside / "bin" / "bwrap", script).chmod(0o755)
    monkeypatch.setenv("PATH", f"{outside / 'bin'}:{os.environ['PATH']}")
    async with ScriptedModel() as model:
        yield model


async def test_where_the_sandbox_is_broken_only_a_role_that_needs_it_is_refused(
    outside, monkeypatch
):
    async with without_namespaces(outside, monkeypatch) as model:
        with pytest.raises(StartupError, match=r'guest .* new namespace.* reads = "host"'):
            async with host(model, roles=ROLES):
                pass
        async with host(model, roles={"lead": ROLES["lead"]}) as r:
            assert await escalated(r, "echo ran", role="lead") == "ran\n"


async def test_a_guest_chooses_only_the_profiles_that_its_role_names():
    profiles = {"web": Profile(), "api": Profile(), "docs": Profile()}
    roles = ROLES | {"partner": Role(profiles=["docs"])}
    async with one_host(roles=roles, profiles=profiles) as r:
        await r.agent.configure("s", profile="web")
        for role, name, then in [
            ("guest", "api", "web"),
            ("partner", "api", "web"),
            ("partner", "docs", "docs"),
            ("guest", "default", "docs"),
            ("partner", "default", "web"),
            ("lead", "api", "api"),
        ]:
            await r.settled(await r.say(f"/profile {name}", role=role))
            assert (await r.agent.status("s")).profile == then
    with pytest.raises(ConfigError, match="role partner names the unknown profile 'docs'"):
        Harness(r.agent.runtime, roles=roles)


@pytest.mark.parametrize(
    ("profile", "cause"),
    [
        (Profile(runtime=PiRuntime()), "PiRuntime cannot limit reading"),
        (Profile(runtime=AcpRuntime(["agent"])), "AcpRuntime cannot limit reading"),
        (Profile(cwd="/usr/src/api"), "/usr/src/api lies among the system's programs"),
    ],
)
async def test_a_role_whose_limit_cannot_be_enforced_is_refused_unless_it_gives_that_up(
    profile, cause
):
    with pytest.raises(ConfigError, match=f'role guest .* {cause}.* reads = "host"'):
        Harness(CodexRuntime(), profiles={"api": profile}, roles={"guest": Role()})
    Harness(CodexRuntime(), profiles={"api": profile}, roles={"guest": Role(reads="host")})


async def test_loading_a_thread_leaves_nothing_in_its_folder_and_removes_nothing_else():
    async with one_host() as r:
        (r.model.cwd / ".agents").mkdir()
        await answered(r, "hello")
        assert os.listdir(r.model.cwd) == [".agents"]


async def test_a_guest_uses_git_in_its_worktree_and_reads_only_the_included_files_named(outside):
    repository = plant(outside / "web" / "code", "one\n").parent
    for name in (".gitignore", ".worktreeinclude"):
        plant(repository / name, "*.env\n")
    git(repository, "init")
    git(repository, "add", ".")
    git(repository, "commit", "-m", "Begin")
    plant(repository / "prod.env")
    plant(repository / "test.env", "harmless\n")
    profiles = {"web": Profile(cwd=repository, worktree=True, readable=["test.env"])}
    async with one_host(roles=ROLES, profiles=profiles) as r:
        for session in ("s", "other"):
            await r.agent.configure(session, profile="web")
            assert await sh(r, "echo two >>code; cat prod.env", session, role="lead") == "MARKER"
        other = (await r.agent.status("other")).cwd
        look = "git status -s; git diff HEAD~ | tail -1; git log --format=%s | tail -1"
        theirs = f"cat *.env {repository}/prod.env {other}/code 2>&-"
        for role in ("guest", "writer"):
            assert await sh(r, f"{look}; {theirs}", role=role) == "+two\nBegin\nharmless\n"
            sent = await result(r, Call("send_file", {"path": "prod.env"}), role=role)
            assert "may not read it" in sent


async def test_in_a_shared_folder_too_a_guest_cannot_read_what_worktreeinclude_names():
    profiles = {"api": Profile(readable=["test.env"])}
    async with one_host(roles=ROLES, profiles=profiles) as r:
        for name in (".gitignore", ".worktreeinclude"):
            plant(r.model.cwd / name, "*.env\n")
        git(r.model.cwd, "init")
        plant(r.model.cwd / "deep" / "ö [1].env")
        plant(r.model.cwd / "prod.env")
        plant(r.model.cwd / "test.env", "harmless")
        await r.agent.configure("s", profile="api")
        assert await sh(r, "cat *.env deep/* 2>&-", role="guest") == "harmless"
        assert await sh(r, "cat *.env deep/*", role="lead") == "MARKERharmlessMARKER"


@pytest.mark.parametrize("is_repository", [True, False])
async def test_a_guest_reads_no_ignored_file_that_is_named_like_a_secret(is_repository):
    profiles = {"api": Profile(readable=["test.env"])}
    async with one_host(roles=ROLES, profiles=profiles) as r:
        secrets = [".env", ".env.local", "tls.key", "secrets/database"]
        if is_repository:
            ignored = "*.env\n.env.local\n*.key\nsecrets/\ncredentials/*\n!.keep\n"
            plant(r.model.cwd / ".gitignore", ignored)
            plant(r.model.cwd / "credentials" / ".keep", "")
            git(r.model.cwd, "init")
            git(r.model.cwd, "add", "credentials")
            secrets += ["deep/ö [1].env", "credentials/cloud"]
        for name in secrets:
            plant(r.model.cwd / name)
        for name in (".env.example", "test.env", "python.env/python"):
            plant(r.model.cwd / name, "open ")
        await r.agent.configure("s", profile="api")
        look = "cat .env* *.env *.key */* 2>&-"
        assert await sh(r, look, role="guest") == "open " * 3
        assert (await sh(r, look, role="lead")).count("MARKER") == len(secrets)


async def test_an_untracked_dotenv_stays_hidden_when_git_no_longer_ignores_it():
    async with one_host(roles=ROLES) as r:
        git(r.model.cwd, "init")
        plant(r.model.cwd / "api" / ".env.test", "tracked ")
        git(r.model.cwd, "add", ".")
        plant(r.model.cwd / "secrets.py", "new")
        for name in (".env", "api/.env"):
            plant(r.model.cwd / name)
        assert await sh(r, "cat .env api/.env* secrets.py 2>&-", role="guest") == "tracked new"


async def test_a_guest_reads_no_secret_that_the_setup_has_copied_or_written(outside):
    repository = plant(outside / "web" / "app" / "code", "").parent.parent
    plant(repository / ".gitignore", ".env*\nbuild\n")
    plant(repository / ".worktreeinclude", ".env\n")
    git(repository, "init")
    git(repository, "add", ".")
    git(repository, "commit", "-m", "Begin")
    plant(repository / ".env")
    setup = """mkdir build; cp ../.env build/settings; cp ../.env settings; printf public >other
        echo A=$(cat ../.env) >../.env.local; printf named >.env.test"""
    readable = [str(repository / "app" / ".env.test")]
    web = Profile(cwd=repository / "app", worktree=True, setup=setup, readable=readable)
    async with one_host(roles=ROLES, profiles={"web": web}) as r:
        await r.agent.configure("s", profile="web")
        look = "cat ../.env* build/* settings other .env.test 2>&-"
        assert (await sh(r, f"{look}; echo >>settings", role="lead")).count("MARKER") == 4
        assert await sh(r, f"{look}; git log -p | grep MARK[E]R", role="guest") == "publicnamed"


@pytest.mark.parametrize(
    ("file", "setting"),
    [
        (".git/config", '[remote "a"]\nurl = https://bot:MARKER@example.invalid/'),
        (".git/config", "[http]\nextraHeader = Authorization: Basic MARKER"),
        (".git/modules/vendor/lib/config", '[credential]\nhelper = "!echo password=MARKER"'),
        ("shared.inc", '[url "https://bot:MARKER@example.invalid/"]\ninsteadOf = short:'),
    ],
)
async def test_a_guest_gets_no_run_while_it_could_read_a_password_of_gits(outside, file, setting):
    async with one_host(roles=ROLES) as r:
        git(r.model.cwd, "init")
        git(r.model.cwd, "config", "credential.helper", '!echo "password=$FROM_A_VARIABLE"')
        for included in ("../shared.inc", plant(outside / "unreadable.inc", setting)):
            git(r.model.cwd, "config", "--add", "include.path", included)
        config = r.model.cwd / file
        before = config.read_text() if config.exists() else ""
        plant(config, f"{before}{setting}\n")
        assert await r.settled(await r.say("go", role="guest")) == ["failed"]
        assert "holds a password" in str(r.events) and "MARKER" not in str(r.events)
        plant(config, before)
        await answered(r, "go", role="guest")


async def test_codexs_own_agents_md_holds_in_a_project_that_has_none():
    async with one_host(roles=ROLES) as r:
        plant(r.model.home / "AGENTS.md", "The operator's rule.")
        await answered(r, "hello", role="guest")
        assert "The operator's rule." in json.dumps(r.model.prompts[0].body)


async def test_the_first_thread_of_a_new_home_sees_no_later_one_and_no_later_file():
    async with one_host() as r:
        await answered(r, "hello")
        await answered(r, "hello", "other")
        other = (await r.agent.status("other")).thread
        later = plant(r.model.home / "history.jsonl")
        seen = await sh(r, f"find {r.model.home}; cat {later}")
        assert other not in seen and "MARKER" not in seen
        assert any(other in path.name for path in r.model.home.rglob("*"))


async def test_a_fork_reads_the_files_that_came_before_its_cut_and_no_later_one():
    async with one_host() as r:
        await answered(r, "one", files=[File("early", b"early ")])
        cut = await answered(r, "two", files=[File("late", b"late ")])
        await r.agent.fork("s", "cut", before=cut.id)
        await r.agent.fork("s", "whole")
        await r.agent.forget("s")
        for session, seen in (("cut", ["early"]), ("whole", ["early", "late"])):
            await answered(r, "hello", session)
            folder = re.findall(r"this chat are under (\S+),", told(r.model.prompts[-1]))[-1]
            assert sorted((await sh(r, f"cat {folder}/sent/*/*", session)).split()) == seen


async def test_with_roles_codexs_stderr_goes_to_the_log_alone(outside, caplog):
    real, gate = find_codex(os.environ.get("MIDTURN_TEST_CODEX")), Gate()
    wrapper = plant(outside / "codex", f'#!/bin/sh\necho MARKER >&2\nexec "{real}" "$@"\n')
    wrapper.chmod(0o755)
    async with one_host({"binary": wrapper}, roles=ROLES) as r:
        r.model.add(shell("true"), gate)
        receipt = await r.say("hello", role="guest")
        await gate.reached()
        for pid in codex_children():
            os.kill(pid, signal.SIGKILL)
        assert await r.settled(receipt) == ["failed"]
    assert "MARKER" in caplog.text and "MARKER" not in str(r.events)


async def test_a_guest_reads_in_etc_only_what_every_user_may():
    async with one_host(roles=ROLES) as r:
        look = "head -c 4 /etc/passwd /etc/shadow 2>&- | grep -c ==; id -un >/dev/null && echo ok"
        assert await sh(r, look, role="guest") == "1\nok\n"


# Handing a file to the chat


async def test_the_agent_hands_over_a_file_that_it_may_read_and_no_other(outside):
    async with one_host(roles=ROLES) as r:
        cwd, key = r.model.cwd, plant(outside / "key")
        plant(cwd / "out" / "report.md", "# Report")
        (cwd / "link").symlink_to(key)
        (cwd / "folder").symlink_to(outside)
        (cwd / "hard").hardlink_to(plant(cwd.parent / "other"))
        os.mkfifo(cwd / "pipe")
        with open(cwd / "large", "wb") as large:
            large.truncate(20 * 1024**2 + 1)
        refused = {
            "guest": [key, f"../../../../..{key}", f"/{key}", "link", "folder/key", "hard"],
            "lead": [
                *(r.model.home / "config.toml", r.model.home / "state_5.sqlite"),
                *(r.agent.state_dir / "state.sqlite3", "/proc/1/environ", "/dev/zero"),
                *("link", "pipe", "large", "out", "missing", "a\0b"),
            ],
        }
        for role, paths in refused.items():
            r.model.add([Call("send_file", {"path": str(path)}) for path in paths])
            await answered(r, "send them", role=role)
            results = r.model.prompts[-1].tool_results[-len(paths) :]
            assert all(each.startswith("The file was not sent") for each in results), results
        assert not r.all("attachment")

        await result(r, Call("send_file", {"path": "out/report.md"}), role="guest")
        await result(r, Call("send_file", {"path": str(key)}), role="lead")
        report, other = r.all("attachment")
        assert (report.name, report.size, other.name) == ("report.md", 8, "key")
        assert await r.agent.attachment("s", report.id) == b"# Report"


@pytest.mark.parametrize(
    ("config", "role", "offered"),
    [
        ({}, None, "collaboration"),
        ({"agents.max_threads": 3}, "lead", "collaboration"),
        ({"features.multi_agent_v2": False}, "lead", "multi_agent_v1"),
        ({"features.multi_agent_v2": False}, "auditor", "collaboration"),
        ({"agents.enabled": False}, "guest", None),
        ({"features.multi_agent": False}, None, None),
    ],
)
async def test_subagents_that_reach_past_the_sandbox_are_offered_only_on_request(
    config, role, offered
):
    async with (
        ScriptedModel(default="OK") as model,
        watching(codex_on(model, config=config), roles=ROLES if role else None) as r,
    ):
        assert await r.settled(await r.say("Go", role=role)) == ["answered"]
    assert model.prompts[-1].call("spawn_agent").namespace == offered
