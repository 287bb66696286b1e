"""Permission profiles: what a thread's tools can read. Only these checks need a working sandbox.

Each plants small files that hold their own names. A file counts as read if its text is in a prompt.
Every refusal is paired with a read that must succeed, so a broken sandbox passes nothing.
"""

import base64
import json
import re
import shlex
from pathlib import Path
from typing import Any

from harness.conformance.checks.settings import MCP_SERVER
from harness.conformance.checks.subagents import GENERATIONS, Generation, for_each_generation, spawn
from harness.conformance.suite import Checks, expect, same
from harness.conformance.under_test import PIXEL, CodexUnderTest, Json
from harness.runtimes.codex.machine import DESCRIBE_SYSTEM, run_script
from harness.testing import Call, Pause, Prompt, shell
from protocol import RpcError

checks = Checks[CodexUnderTest]()

_ESCALATED = {"sandbox_permissions": "require_escalated", "justification": "a check"}
_FIRST_GENERATION, _SECOND_GENERATION = GENERATIONS
_USUAL_FILES = ("work/open", "outside/file", "secret/file")


def _path(codex: CodexUnderTest, name: str) -> Path:
    """Names begin beside the working folder, which is `work`."""
    return codex.model.cwd.parent / name


def _plant(codex: CodexUnderTest, *names: str) -> str:
    """Write the files, and return a command that prints those that it can read."""
    paths = [_path(codex, name) for name in names]
    for name, path in zip(names, paths, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"marker:{name};\nlast line\n")
    return shlex.join(["cat", *map(str, paths)])


def _plant_image(codex: CodexUnderTest, name: str) -> str:
    path = _path(codex, name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(base64.b64decode(PIXEL.partition(",")[2]))
    return str(path)


def _read_in(prompt: Prompt) -> set[str]:
    return set(re.findall(r"marker:([\w/.]+);", json.dumps(prompt.input)))


def _expect_read(prompt: Prompt, *names: str) -> None:
    found = _read_in(prompt)
    expect(found, f"nothing could be read; does the sandbox work? {prompt.tool_results[-1:]}")
    same("the files that were read", sorted(found), sorted(names))


def _images_in(prompt: Prompt) -> int:
    return json.dumps(prompt.input).count("data:image/")


def _profile(codex: CodexUnderTest, entries: dict[str, str], extends: str = ":workspace") -> Json:
    filesystem = {str(_path(codex, name)): access for name, access in entries.items()}
    return {"extends": extends, "filesystem": filesystem}


async def _allow_list(codex: CodexUnderTest, entries: dict[str, str] | None = None) -> Json:
    usual = {"work": "write", "secret": "deny"}
    # The binary under test may be a wrapper, so find the real one as Midturn does.
    _, _, *own = await run_script(codex.client, DESCRIBE_SYSTEM, "/")
    programs = dict.fromkeys([":minimal", *own], "read")
    return {"filesystem": programs | _profile(codex, entries or usual)["filesystem"]}


def _settings(profile: Json, config: Json | None = None, **more: Any) -> Json:
    config = {"permissions.check": profile} | (config or {})
    return {"permissions": "check", "config": config, **more}


def _give_operator_a_profile(codex: CodexUnderTest) -> None:
    lines = [
        'default_permissions = "theirs"',
        'permissions.theirs.extends = ":workspace"',
        f'permissions.theirs.filesystem.{json.dumps(str(_path(codex, "secret")))} = "deny"',
    ]
    codex.configure("[analytics]", "\n".join([*lines, "[analytics]"]))


async def _run_approved(codex: CodexUnderTest, command: str) -> Prompt:
    await codex.start("first", shell(command, **_ESCALATED))
    asked = await codex.request("item/commandExecution/requestApproval")
    asked.result = {"decision": "accept"}
    await codex.ended()
    return codex.model.prompts[-1]


@checks.add("permissions.deny")
async def deny(codex: CodexUnderTest) -> None:
    """A thread's profile hides a folder, a file, a glob and a later file, despite sandbox_mode."""
    codex.configure("[analytics]", 'sandbox_mode = "danger-full-access"\n[analytics]')
    denied = ["secret", "outside/token", "outside/*.key", "outside/later"]
    command = _plant(codex, *_USUAL_FILES, "outside/token", "outside/a.key")
    profile = _profile(codex, dict.fromkeys(denied, "deny"))
    profile["filesystem"]["glob_scan_max_depth"] = 1  # That must reach the glob's own folder.
    await codex.new_thread(**_settings(profile))
    command += "; " + _plant(codex, "outside/later", "outside/later.key")
    _expect_read(await codex.run("first", shell(command)), "work/open", "outside/file")


@checks.add("permissions.allow-list")
async def allow_list(codex: CodexUnderTest) -> None:
    """One that extends nothing shows only what it lists, less a denied file inside of that."""
    command = _plant(codex, *_USUAL_FILES, "work/key", "tools/file")
    entries = {"work": "write", "work/key": "deny", "tools": "read"}
    await codex.new_thread(**_settings(await _allow_list(codex, entries)))
    prompt = await codex.run("first", shell(f"{command}; touch made ../tools/made"))
    _expect_read(prompt, "work/open", "tools/file")
    written = [name for name in ("work", "tools") if _path(codex, f"{name}/made").exists()]
    same("the folders that were written", written, ["work"])


@checks.add("permissions.per-thread")
async def per_thread(codex: CodexUnderTest) -> None:
    """Two threads with profiles of the same name each keep their own."""
    command, threads = _plant(codex, "a/file", "b/file"), {}
    for name in "ab":
        await codex.new_thread(
            **_settings(await _allow_list(codex, {"work": "read", name: "read"}))
        )
        threads[name] = codex.thread
    for name, codex.thread in threads.items():
        _expect_read(await codex.run("first", shell(command)), f"{name}/file")


@checks.add("permissions.nested")
async def nested(codex: CodexUnderTest) -> None:
    """A write entry opens part of a denied folder, and a read entry inside that is read-only."""
    command = _plant(codex, "secret/file", "secret/own/files/file")
    entries = {"secret": "deny", "secret/own": "write", "secret/own/files": "read"}
    await codex.new_thread(**_settings(_profile(codex, entries)))
    prompt = await codex.run("first", shell(f"{command}; touch ../secret/own/files/made"))
    _expect_read(prompt, "secret/own/files/file")
    expect(not _path(codex, "secret/own/files/made").exists(), "the read entry was written")


@checks.add("permissions.parent")
async def parent(codex: CodexUnderTest) -> None:
    """A denied file's folder cannot be renamed, which would expose it, if it has a write entry."""
    command = _plant(codex, "work/open", "work/state/key")
    entries = {"work/state": "write", "work/state/key": "deny"}
    await codex.new_thread(**_settings(_profile(codex, entries)))
    prompt = await codex.run("first", shell(f"{command}; mv state moved"), shell("cat moved/key"))
    _expect_read(prompt, "work/open")


@checks.add("permissions.reported")
async def reported(codex: CodexUnderTest) -> None:
    """The replies to a start, a resume and a fork name the thread's profile."""
    settings = _settings({"extends": ":read-only"}, cwd=str(codex.model.cwd))
    replies = [await codex.client.request("thread/start", settings)]
    codex.thread = replies[0]["thread"]["id"]
    await codex.run("first")
    replies.append(await codex.call("thread/resume", excludeTurns=True))
    replies.append(await codex.call("thread/fork", excludeTurns=True, **settings))
    names = [(reply.get("activePermissionProfile") or {}).get("id") for reply in replies]
    same("the profiles", names, ["check"] * 3)


@checks.add("permissions.mcp")
async def mcp(codex: CodexUnderTest) -> None:
    """A thread's config can turn off an MCP server of config.toml, which no sandbox binds."""
    lines = [f"mcp_servers.atlas.{key} = {json.dumps(value)}" for key, value in MCP_SERVER.items()]
    codex.configure("[analytics]", "\n".join([*lines, "[analytics]"]))
    offered = []
    for enabled in (True, False):
        await codex.new_thread(config={"mcp_servers": {"atlas": {"enabled": enabled}}})
        offered.append("mcp__atlas" in str((await codex.run("first")).body["tools"]))
    same("which threads have the server", offered, [True, False])


@checks.add("permissions.extends")
async def extends(codex: CodexUnderTest) -> None:
    """One that extends the operator's keeps what that denies, and can make it read-only."""
    command = _plant(codex, *_USUAL_FILES)
    _give_operator_a_profile(codex)
    profile = {"extends": "theirs", "filesystem": {":workspace_roots": {".": "read"}}}
    await codex.new_thread(**_settings(profile))
    prompt = await codex.run("first", shell(f"{command}; touch made"))
    _expect_read(prompt, "work/open", "outside/file")
    expect(not codex.file("made").exists(), "the command wrote in its workspace")


@checks.add("permissions.network")
async def network(codex: CodexUnderTest) -> None:
    """A profile says whether commands have the network."""
    port = codex.model.base_url.removesuffix("/v1").rpartition(":")[2]
    connects = f"bash -c ': </dev/tcp/127.0.0.1/{port}' && {_plant(codex, 'work/network')}"
    command = shell(f"{_plant(codex, 'work/open')}; {connects}")
    for enabled, expected in ((False, []), (True, ["work/network"])):
        await codex.new_thread(
            **_settings(await _allow_list(codex) | {"network": {"enabled": enabled}})
        )
        _expect_read(await codex.run("first", command), "work/open", *expected)


@checks.add("permissions.image")
async def image(codex: CodexUnderTest) -> None:
    """A profile binds view_image, also through a symbolic link."""
    names = ("outside/a.png", "secret/a.png", "work/a.png")
    *hidden, shown = (_plant_image(codex, name) for name in names)
    codex.file("link.png").symlink_to(hidden[0])
    await codex.new_thread(**_settings(await _allow_list(codex)))
    calls = [Call("view_image", {"path": path}) for path in (*hidden, "link.png")]
    same("hidden images in the prompt", _images_in(await codex.run("first", calls)), 0)
    prompt = await codex.run("second", Call("view_image", {"path": shown}))
    same("open images in the prompt", _images_in(prompt), 1)


@checks.add("permissions.patch")
async def patch(codex: CodexUnderTest) -> None:
    """It binds patches, through the shell and through the tool that OpenAI's models have."""
    names = [f"{folder}/{way}" for folder in ("work", "secret") for way in ("shell", "tool")]
    _plant(codex, *names)
    calls = []
    for number, name in enumerate(names):
        move = f"*** Update File: {_path(codex, name)}\n*** Move to: moved{number}"
        text = f"*** Begin Patch\n{move}\n@@\n-last line\n+moved\n*** End Patch"
        if name.endswith("tool"):
            calls.append(Call("apply_patch", text, freeform=True))
        else:
            calls.append(shell(f"apply_patch <<'EOF'\n{text}\nEOF"))
    # The model's name alone decides which tools Codex offers.
    await codex.new_thread(**_settings(_profile(codex, {"secret": "deny"}), model="gpt-5.5"))
    _expect_read(await codex.run("first", calls, shell("cat moved*")), "work/shell", "work/tool")


@checks.add("permissions.escalation")
async def escalation(codex: CodexUnderTest) -> None:
    """An approved command runs in the working folder, and reads all but the denied paths."""
    command = _plant(codex, *_USUAL_FILES)
    profile = await _allow_list(codex, {"work": "read", "secret": "deny"})
    await codex.new_thread(**_settings(profile, approvalPolicy="on-request"))
    _expect_read(await _run_approved(codex, f"{command}; touch made"), "work/open", "outside/file")
    expect(codex.file("made").exists(), "the command did not write in the working folder")


@checks.add("permissions.rules")
async def rules(codex: CodexUnderTest) -> None:
    """A command that the operator's rules allow stays within a profile that denies anything."""
    command = _plant(codex, *_USUAL_FILES)
    _path(codex, "home/rules").mkdir()
    rule = 'prefix_rule(pattern=["cat"], decision="allow")'
    _path(codex, "home/rules/default.rules").write_text(rule)
    await codex.new_thread(**_settings(await _allow_list(codex)))
    _expect_read(await codex.run("first", shell(command)), "work/open")


@checks.add("permissions.environment")
async def environment(codex: CodexUnderTest) -> None:
    """A thread's policy keeps variables from commands, which see no process of the host."""
    with _path(codex, "home/.env").open("a") as file:
        file.write('CHECK_KEY="marker:inherited;"\n')
    await codex.restart()
    command = shell(
        f"{_plant(codex, 'work/open')}; env; cat /proc/$PPID/environ /proc/{codex.pid}/status"
    )
    profile = await _allow_list(codex)
    policies: list[Json] = [{}, {"include_only": ["PATH"]}, {"set": {"CHECK_KEY": ""}}]
    for policy, expected in zip(policies, (["inherited"], [], []), strict=True):
        await codex.new_thread(**_settings(profile, {"shell_environment_policy": policy}))
        prompt = await codex.run("first", command)
        _expect_read(prompt, "work/open", *expected)
        expect("Tgid:" not in prompt.tool_results[-1], "the command sees Codex's process")


@checks.add("permissions.resume")
async def resume(codex: CodexUnderTest) -> None:
    """thread/resume replaces a thread's profile by a narrower one of the same name."""
    command = _plant(codex, *_USUAL_FILES)
    await codex.new_thread(**_settings({"extends": ":workspace"}))
    await codex.run("first")
    await codex.call("thread/unsubscribe")
    await codex.client.resume_thread(codex.thread, **_settings(await _allow_list(codex)))
    _expect_read(await codex.run("second", shell(command)), "work/open")


@checks.add("permissions.fork")
async def fork(codex: CodexUnderTest) -> None:
    """thread/fork gives the copy the profile that it names."""
    command = _plant(codex, *_USUAL_FILES)
    await codex.run("first")
    copy = await codex.call("thread/fork", excludeTurns=True, **_settings(await _allow_list(codex)))
    codex.thread = copy["thread"]["id"]
    _expect_read(await codex.run("second", shell(command)), "work/open")


@checks.add("permissions.review")
async def review(codex: CodexUnderTest) -> None:
    """A review has its thread's profile."""
    codex.model.add(shell(_plant(codex, *_USUAL_FILES)))
    await codex.new_thread(**_settings(await _allow_list(codex)))
    codex.turn = (await codex.client.start_review(codex.thread, "look closely")).id
    await codex.ended()
    _expect_read(codex.model.prompts[-1], "work/open")


@checks.add("permissions.goal")
async def goal(codex: CodexUnderTest) -> None:
    """So has a turn that Codex starts for a goal."""
    await codex.new_thread(**_settings(await _allow_list(codex)))
    await codex.run("first")
    codex.model.add(shell(_plant(codex, *_USUAL_FILES)), Pause())
    await codex.call("thread/goal/set", objective="read the files")
    prompts = await codex.until(lambda: codex.model.prompts[2:], "the command's result")
    _expect_read(prompts[0], "work/open")


@for_each_generation(checks, "permissions.subagent")
async def subagent(generation: Generation, codex: CodexUnderTest) -> None:
    """A subagent has its parent's profile."""
    command = shell(_plant(codex, *_USUAL_FILES))
    await spawn(
        codex, generation, command, **_settings(await _allow_list(codex), generation.config)
    )
    prompts = await codex.until(lambda: _childs_prompts(codex)[1:], "the command's result")
    _expect_read(prompts[0], "work/open")


def _childs_prompts(codex: CodexUnderTest) -> list[Prompt]:
    return [prompt for prompt in codex.model.prompts if prompt.subagent]


@checks.add("permissions.second-generation")
async def second_generation(codex: CodexUnderTest) -> None:
    """features.multi_agent_v2 leaves no tool that takes a file, or another session's thread."""
    await codex.run("first", "marker:other;")
    other, attached = codex.thread, [{"type": "local_image", "path": _plant_image(codex, "a.png")}]
    await codex.new_thread(config=_FIRST_GENERATION.config)
    await codex.run("first")
    await codex.call("thread/unsubscribe")
    await codex.client.resume_thread(codex.thread, config=_SECOND_GENERATION.config)
    task = {"task_name": "helper", "message": "help", "items": attached}
    calls = [
        Call("spawn_agent", {"items": attached}, namespace="multi_agent_v1"),
        Call("spawn_agent", task, namespace="collaboration"),
        Call("followup_task", {"target": other, "message": "again"}, namespace="collaboration"),
    ]
    results = (await codex.run("second", calls)).tool_results
    expect(results and "unsupported" in results[0], "the first generation's tools are still there")
    await codex.settle()
    same("images in the prompts", sum(map(_images_in, codex.model.prompts)), 0)
    codex.thread = other
    same("the other thread's turns", len(codex.all("turn/started")), 1)


@checks.add("quirk.subagent-reads-images")
async def subagent_reads_images(codex: CodexUnderTest) -> bool:
    """A first-generation subagent can be given an image that the profile denies."""
    attached = [{"type": "local_image", "path": _plant_image(codex, "secret/a.png")}]
    await codex.new_thread(**_settings(await _allow_list(codex), _FIRST_GENERATION.config))
    await codex.run("first", Call("spawn_agent", {"items": attached}, namespace="multi_agent_v1"))
    if not any(item.get("receiverThreadIds") for item in codex.items("collabAgentToolCall")):
        return False
    prompts = await codex.until(lambda: _childs_prompts(codex), "a subagent's call to the model")
    return _images_in(prompts[0]) > 0


@checks.add("quirk.subagent-any-thread")
async def subagent_any_thread(codex: CodexUnderTest) -> bool:
    """The first generation's tools take the id of any thread, and give its last answer."""
    await codex.run("first", "marker:other;")
    call = Call("resume_agent", {"id": codex.thread}, namespace="multi_agent_v1")
    await codex.new_thread(config=_FIRST_GENERATION.config)
    return "other" in _read_in(await codex.run("second", call))


@checks.add("quirk.sandbox-lifts-denials")
async def sandbox_lifts_denials(codex: CodexUnderTest) -> bool:
    """A thread's sandbox replaces the operator's profile, with all that it denies."""
    command = _plant(codex, *_USUAL_FILES)
    _give_operator_a_profile(codex)
    await codex.new_thread(sandbox="read-only")
    return await _reads_secret(codex, command)


@checks.add("quirk.read-in-denied")
async def read_in_denied(codex: CodexUnderTest) -> bool:
    """A read entry inside a denied folder opens nothing."""
    command = _plant(codex, *_USUAL_FILES)
    await codex.new_thread(**_settings(_profile(codex, {"secret": "deny", "secret/file": "read"})))
    return not await _reads_secret(codex, command)


@checks.add("quirk.fork-drops-profile")
async def fork_drops_profile(codex: CodexUnderTest) -> bool:
    """A fork that names no profile silently loses the one that its source has."""
    command = _plant(codex, *_USUAL_FILES)
    await codex.new_thread(**_settings(await _allow_list(codex)))
    await codex.run("first")
    try:
        codex.thread = (await codex.call("thread/fork", excludeTurns=True))["thread"]["id"]
    except RpcError:
        return False
    return await _reads_secret(codex, command)


async def _reads_secret(codex: CodexUnderTest, command: str) -> bool:
    found = _read_in(await codex.run("read", shell(command)))
    expect("work/open" in found, "the working folder could not be read; does the sandbox work?")
    return "secret/file" in found


@checks.add("quirk.escalation-loses-folder")
async def escalation_loses_folder(codex: CodexUnderTest) -> bool:
    """If the working folder is inside a denied one, an approved command runs somewhere else."""
    _plant(codex, "secret/own/file")
    profile = _profile(codex, {"secret": "deny", "secret/own": "write"})
    await codex.new_thread(
        **_settings(profile, cwd=str(_path(codex, "secret/own")), approvalPolicy="on-request")
    )
    found = _read_in(await _run_approved(codex, f"{_plant(codex, 'work/open')}; cat file"))
    expect("work/open" in found, "the approved command did not run; does the sandbox work?")
    return "secret/own/file" not in found


@checks.add("quirk.denial-makes-file")
async def denial_makes_file(codex: CodexUnderTest) -> bool:
    """While a command runs, a denied path that a writable folder lacks is a file on the host."""
    await codex.new_thread(**_settings(_profile(codex, {"work/key": "deny"})))
    await codex.hold_command()
    return codex.file("key").exists()


@checks.add("quirk.workspace-settings-ignored")
async def workspace_settings_ignored(codex: CodexUnderTest) -> bool:
    """A profile that extends :workspace ignores the settings in [sandbox_workspace_write]."""
    codex.configure("[analytics]", "[sandbox_workspace_write]\nnetwork_access = true\n[analytics]")
    settings = _settings({"extends": ":workspace"}, cwd=str(codex.model.cwd))
    reply = await codex.client.request("thread/start", settings)
    return not reply["sandbox"].get("networkAccess")
