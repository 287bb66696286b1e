"""A model to try by hand: it works slowly, and then quotes what it has read.

Every command that it runs is a constant, and none holds a word that a user typed.
"""

import json
import os
import re
import signal
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, CalledProcessError
from typing import Any, TypeAlias

import anyio

from harness.agent import Harness
from harness.cli.display import count
from harness.cli.scripted_scenes import (
    APPROVAL_COMMAND,
    CODEX_CONFIG,
    SECRET_PHRASE,
    ask,
    loop_tools,
    scene,
)
from harness.config import Config
from harness.errors import StartupError
from harness.queue.text import clip
from harness.runtimes.codex import CodexRuntime
from harness.runtimes.loop import ResponsesModel
from harness.runtimes.tools import Tool
from harness.team import Profile
from harness.testing import Pause, Prompt, Say, ScriptedModel, shell
from harness.testing.script import Response

QUICK_PHRASE = "answer now"

SLOW_COMMAND = "sleep 4; echo 3 tests passed"

_ASIDE = "I will run the tests first. Send more while they run, and I will read it next."
_SUMMARY = "A summary of a scripted conversation."
_LABEL = re.compile(r"\A\[midturn message .*\n")
_WORD_DELAY_S = 0.06
_QUOTED = 20

_Item: TypeAlias = dict[str, Any]


def respond(prompt: Prompt) -> Response:
    """The next step follows from the prompt alone, so any number of sessions can share it."""
    if not prompt.body.get("tools"):
        return [Pause(3), _SUMMARY]
    unanswered = _since_last(prompt.input, _is_answer)
    fresh = _since_last(unanswered, lambda item: "output" in item)
    special = scene(prompt, _texts(fresh))
    if special:
        return special
    asked = " ".join(_texts(fresh)).lower()
    results = Prompt({"input": unanswered}).tool_results
    if not results and QUICK_PHRASE not in asked:
        return [Say(_ASIDE, "commentary", word_delay_s=_WORD_DELAY_S), shell(SLOW_COMMAND)]
    texts = _texts(unanswered)
    lines = [f"I read {count(len(texts), 'message')} for this answer:"]
    lines += [f'{n}. "{_short(text)}"' for n, text in enumerate(texts[:_QUOTED], 1)]
    if len(texts) > _QUOTED:
        lines.append(f"and {len(texts) - _QUOTED} more.")
    if results and not any(SECRET_PHRASE in text.lower() for text in texts):
        lines.append("\nMy tool said: " + _short(results[-1].strip().rpartition("\n")[2]))
    return Say("\n".join(lines), "final_answer", word_delay_s=_WORD_DELAY_S)


def _is_answer(item: _Item) -> bool:
    """A compaction's summary counts, since it stands for the answers that it replaced."""
    text = json.dumps(item.get("content"))
    if item.get("role") == "assistant":
        return _ASIDE not in text
    return _SUMMARY in text


def _since_last(items: list[_Item], marks: Callable[[_Item], bool]) -> list[_Item]:
    return items[max((n + 1 for n, item in enumerate(items) if marks(item)), default=0) :]


def _texts(items: list[_Item]) -> list[str]:
    return [unlabelled(text) for text in Prompt({"input": items}).user_texts]


def unlabelled(text: str) -> str:
    """A message of a prompt, without the line that names its sender and route."""
    return _LABEL.sub("", text)


def _short(text: str) -> str:
    return clip(" ".join(text[:1000].split()), 160)


def loop_model(model: ScriptedModel) -> ResponsesModel:
    """The loop's client. This process talks to nothing else, so it turns the user's proxy off."""
    os.environ["no_proxy"] = "*"
    return ResponsesModel("scripted", base_url=model.base_url)


def shell_tool(folder: Path, *commands: str) -> Tool:
    """Codex's shell tool for the loop, which has no sandbox: it runs these commands, no others."""

    async def run(arguments: dict[str, Any]) -> str:
        command = arguments["cmd"]
        why = arguments.get("justification")
        if why:
            summary = f"Run a command: {why}"
            decision = await ask(kind="command", summary=summary, detail=command)
            if decision.outcome != "approved":
                raise PermissionError(f"the request was {decision.outcome}")
        return await _run_in_shell(command, folder)

    schema = {"type": "object", "properties": {"cmd": {"enum": [*commands]}}, "required": ["cmd"]}
    return Tool("exec_command", "Run a shell command.", schema, run)


async def _run_in_shell(command: str, folder: Path) -> str:
    """A stop ends the whole process group, since the shell's children would outlive it."""
    async with await anyio.open_process(
        command, cwd=folder, stdin=DEVNULL, stderr=DEVNULL, start_new_session=True
    ) as process:
        assert process.stdout
        try:
            output = b"".join([chunk async for chunk in process.stdout])
        except anyio.get_cancelled_exc_class():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        raise CalledProcessError(process.returncode, command)
    return output.decode()


class _HomedCodex(CodexRuntime):
    """Codex in a home that outlives the model's port."""

    def __init__(self, template: Path, home: Path, **arguments: Any) -> None:
        super().__init__(home=home, **arguments)
        self._template, self._home = template, home

    @asynccontextmanager
    async def open(self, tools: Sequence[Tool]) -> AsyncIterator[None]:
        # Only now is the state directory known to be ours, and not another live trial's.
        self._home.mkdir(exist_ok=True)
        for name in ("config.toml", ".env"):
            (self._home / name).write_bytes((self._template / name).read_bytes())
        async with super().open(tools):
            yield


@dataclass(frozen=True)
class Trial:
    """A harness, not yet open, and the only folder in which it works."""

    agent: Harness
    folder: Path


@asynccontextmanager
async def scripted_trial(config: Config, **arguments: Any) -> AsyncIterator[Trial]:
    """Of the runtime's settings, only those that cannot reach a real model or folder apply."""

    def forgetfully(prompt: Prompt) -> Response:
        model.prompts.clear()
        return respond(prompt)

    async with ScriptedModel(default=forgetfully) as model:
        state, home, folder = None, model.home, model.cwd
        if config.state_dir:
            base = Path(config.state_dir).expanduser().resolve()
            state = base / f"scripted-{config.runtime}"
            home, folder = state / "codex-home", state / "work"
            try:
                for path in (base, state, folder):
                    path.mkdir(mode=0o700, parents=True, exist_ok=True)
            except OSError as error:
                raise StartupError(f"cannot use {error.filename}: {error.strerror}") from error
        arguments["state_dir"] = state
        arguments["profiles"] = _harmless_profiles(config)
        if config.runtime == "loop":
            tools = [shell_tool(folder, SLOW_COMMAND, APPROVAL_COMMAND), *loop_tools()]
            loop = config.make_runtime(model=loop_model(model))
            yield Trial(config.make_harness(loop, tools=tools, **arguments), folder)
            return
        settings = {"sandbox": "workspace-write", "approval_policy": "on-request"}
        settings |= config.codex.given("home", "url", "cwd", "model", "config")
        runtime = _HomedCodex(model.home, home, cwd=folder, config=CODEX_CONFIG, **settings)
        yield Trial(config.make_harness(runtime, **arguments), folder)


def _harmless_profiles(config: Config) -> dict[str, Profile]:
    profiles = {}
    for name, profile in config.profiles.items():
        settings = profile.given("runtime", "cwd", "config", "worktree", "tools")
        if profile.runtime not in (None, config.runtime):
            settings = {"instructions": profile.instructions}
        profiles[name] = Profile(**settings)
    return profiles
