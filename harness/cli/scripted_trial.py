"""`--scripted`: a harness on a model that needs no account, to try by hand.

The model works slowly, and then quotes what it has read. Certain phrases make it show each kind of
request, answer and failure. Every command that it runs is a constant, and none holds a word that a
user typed.
"""

import json
import os
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, CalledProcessError
from typing import Any, TypeAlias

import anyio

from harness.agent import Harness
from harness.cli import scripted_mcp_server
from harness.cli.display import count
from harness.config import Config
from harness.errors import StartupError
from harness.events import ApprovalRequested, Question
from harness.queue.text import clip
from harness.runtimes import Decision
from harness.runtimes.codex import CodexRuntime
from harness.runtimes.loop import ResponsesModel
from harness.runtimes.tools import Tool
from harness.sessions.run import current_run
from harness.team import Profile
from harness.testing import Call, Fail, Pause, Prompt, Say, ScriptedModel, shell
from harness.testing.script import Response
from harness.workspaces.git import EMAIL

APPROVAL_PHRASE = "ask for approval"
QUESTION_PHRASE = "ask me a question"
SECRET_PHRASE = "ask me a secret"
APPROVAL_COMMAND = "echo approved | tee approved.txt"

CODEX_CONFIG = {
    "features.default_mode_request_user_input": True,
    "features.multi_agent_v2": True,
    "features.request_permissions_tool": True,
    "suppress_unstable_features_warning": True,
    "mcp_servers.calendar": {
        "command": sys.executable,
        "args": ["-I", "-S", scripted_mcp_server.__file__],
        "required": True,
    },
}

_WHY = "Write approved.txt in the trial's own folder"
_NETWORK = {"network": {"enabled": True}}
# Codex asks before an edit in this folder, which its sandbox protects.
_EDITED = ".codex/notes.txt"
_ADD_FILE = "apply_patch <<'EOF'\n*** Begin Patch\n*** Add File: {}\n+A note\n*** End Patch\nEOF"
_SUBAGENT = {"message": "Run the slow tests", "task_name": "tests", "fork_turns": "none"}
_SUBAGENT_COMMAND = "sleep 20; echo 40 slow tests passed"
_ON_CODEX: dict[str, Callable[[Prompt], Response]] = {
    "change a file": lambda _: shell(_ADD_FILE.format("notes.txt")),
    "start a server": lambda _: shell("echo Listening; sleep 600", yield_time_ms=250),
    "use a subagent": lambda prompt: prompt.call("spawn_agent", _SUBAGENT),
}
_WORKTREE_PROFILE = "worktree"

_COLOUR = Question("colour", "Which colour should the button be?", ("Green", "Blue"))
_SIZE = Question("size", "How large should it be?", ("Small", "Large"))
_PASSWORD = Question("password", "What is the made-up password?", ("None", "Skip"), secret=True)
_QUESTIONS = {
    QUESTION_PHRASE: [_COLOUR],
    "ask me several questions": [_COLOUR, _SIZE],
    SECRET_PHRASE: [_PASSWORD],
}

_REPORT = """## The failing test

`parse_date` drops the **time zone**. This keeps it:

```diff
-    return datetime.fromisoformat(text[:19])
+    return datetime.fromisoformat(text)
```

| Suite | Passed | Failed |
| --- | ---: | ---: |
| dates | 41 | 1 |
| api | 17 | 0 |
"""
_LONG = "\n\n".join(f"Paragraph {n} of 400. {'It goes on. ' * 12}" for n in range(1, 401))
_ENDINGS: dict[str, Response] = {
    "write a report": Say(_REPORT, "final_answer", word_delay_s=0.03),
    "write a long answer": Say(_LONG, "final_answer"),
    "refuse this": Fail(400, "The scripted model refuses this request.", "invalid_prompt"),
    "overflow the context": [
        Say("Reading on.", "commentary"),
        Fail(400, "The input is too long.", "context_length_exceeded"),
    ],
    "hit the usage limit": Fail(429, "The usage limit is reached.", "usage_limit_reached"),
    "fail the login": Fail(401, "The key is not valid.", "invalid_api_key"),
}

QUICK_PHRASE = "answer now"

SLOW_COMMAND = "sleep 4; echo 3 tests passed"

_ASIDE = "I will run the tests first. Send more while they run, and I will read it next."
_SUMMARY = "A summary of a scripted conversation."
_LABEL = re.compile(r"\A(?:\[midturn (?:context|quote).*\n(?:> .*\n)*)*\[midturn message .*\n")
_WORD_DELAY_S = 0.06
_QUOTED = 20

_Item: TypeAlias = dict[str, Any]


def scene(prompt: Prompt, texts: list[str]) -> Response | None:
    """`texts` are the messages that the model has not acted on yet."""
    asked = " ".join(texts).lower()
    if APPROVAL_PHRASE in asked:
        return shell(APPROVAL_COMMAND, sandbox_permissions="require_escalated", justification=_WHY)
    for phrase, questions in _QUESTIONS.items():
        if phrase in asked:
            return Call("request_user_input", {"questions": list(map(_as_argument, questions))})
    if "ask for permissions" in asked:
        return prompt.call("request_permissions", {"permissions": _NETWORK, "reason": "To try it"})
    if "ask for a form" in asked:
        return prompt.call(scripted_mcp_server.TOOL)
    on_loop = any(tool.get("name") == "edit" for tool in prompt.body["tools"])
    if "ask to edit" in asked:
        return Call("edit") if on_loop else shell(_ADD_FILE.format(_EDITED))
    for phrase, act in _ON_CODEX.items():
        if phrase in asked:
            return f"I can {phrase} only on Codex." if on_loop else act(prompt)
    # A message that failed stays in the prompt, and must not fail the next one too.
    newest = "".join(texts[-1:]).lower()
    for phrase, ending in _ENDINGS.items():
        if phrase in newest:
            return ending
    return None


def _as_argument(question: Question) -> dict[str, Any]:
    return {
        "id": question.id,
        "header": question.id.title(),
        "question": question.text,
        "options": [{"label": label, "description": label} for label in question.options],
        "isSecret": question.secret,
    }


async def ask(**request: Any) -> Decision:
    """Put a request to the session from inside a tool. `request` has its fields."""
    run = current_run.get()
    assert run
    return await run.ask(ApprovalRequested(**request))


def loop_tools() -> list[Tool]:
    """They ask as Codex would, and do nothing with the decision but report it."""
    day, notify = scripted_mcp_server.FIELDS.values()
    form = (
        Question("day", day["title"], tuple(day["enum"])),
        Question("notify", notify["title"], ("true", "false")),
    )
    edit, network = f"--- {_EDITED}\n+A note", json.dumps(_NETWORK, indent=2)
    return [
        Tool("request_user_input", "Ask the user.", {"type": "object"}, _ask_questions),
        _asking("edit", kind="file_change", summary="Edit files", detail=edit),
        _asking("request_permissions", kind="permissions", summary="Go online", detail=network),
        _asking(
            scripted_mcp_server.TOOL,
            kind="elicitation",
            summary=scripted_mcp_server.MESSAGE,
            questions=form,
        ),
    ]


async def _ask_questions(arguments: dict[str, Any]) -> str:
    wanted = [question["id"] for question in arguments["questions"]]
    questions = tuple(each for each in (_COLOUR, _SIZE, _PASSWORD) if each.id in wanted)
    summary = " ".join(question.text for question in questions)
    decision = await ask(kind="question", summary=summary, questions=questions)
    # A tool's result is stored and shown, so it must not repeat a secret.
    answers = {each.id: decision.answers.get(each.id) for each in questions if not each.secret}
    return json.dumps({"answers": answers})


def _asking(name: str, **request: Any) -> Tool:
    async def run(arguments: dict[str, Any]) -> str:
        decision = await ask(**request)
        return json.dumps({"outcome": decision.outcome, "answers": decision.answers})

    return Tool(name, "Ask the user.", {"type": "object"}, run)


def respond(prompt: Prompt) -> Response:
    """The next step follows from the prompt alone, so any number of sessions can share it."""
    if not prompt.body.get("tools"):
        return [Pause(3), _SUMMARY]
    if prompt.subagent and not prompt.tool_results:
        return shell(_SUBAGENT_COMMAND, yield_time_ms=30_000)
    if prompt.subagent:
        return "The slow tests have passed."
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
    with anyio.CancelScope(shield=True):  # asyncio loses a process whose start is cancelled.
        process = await anyio.open_process(
            command, cwd=folder, stdin=DEVNULL, stderr=DEVNULL, start_new_session=True
        )
    async with process:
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
    """A harness, not yet open, and the folder in which its sessions work without a worktree."""

    agent: Harness
    folder: Path
    make_profiles: Callable[[Config], dict[str, Profile]]


@asynccontextmanager
async def scripted_trial(config: Config, **arguments: Any) -> AsyncIterator[Trial]:
    """Of the runtime's settings, only those that cannot reach a real model or folder apply."""

    def forgetfully(prompt: Prompt) -> Response:
        model.prompts.clear()
        return respond(prompt)

    async with ScriptedModel(default=forgetfully) as model:
        state, home, folder, repository = None, model.home, model.cwd, None
        if config.state_dir:
            base = Path(config.state_dir).expanduser().resolve()
            state = base / f"scripted-{config.runtime}"
            home, folder = state / "codex-home", state / "work"
            try:
                for path in (base, state, folder):
                    path.mkdir(mode=0o700, parents=True, exist_ok=True)
            except OSError as error:
                raise StartupError(f"cannot use {error.filename}: {error.strerror}") from error
        if state and config.runtime != "loop" and shutil.which("git"):
            repository = state / "repository"
            await _make_repository(repository)
        profiles = partial(_harmless_profiles, repository)
        arguments["state_dir"] = state
        arguments["profiles"] = profiles(config)
        if config.runtime == "loop":
            tools = [shell_tool(folder, SLOW_COMMAND, APPROVAL_COMMAND), *loop_tools()]
            loop = config.make_runtime(model=loop_model(model))
            yield Trial(config.make_harness(loop, tools=tools, **arguments), folder, profiles)
            return
        settings = {"sandbox": "workspace-write", "approval_policy": "on-request"}
        settings |= config.codex.given("home", "url", "cwd", "model", "config")
        runtime = _HomedCodex(model.home, home, cwd=folder, config=CODEX_CONFIG, **settings)
        yield Trial(config.make_harness(runtime, **arguments), folder, profiles)


async def _make_repository(path: Path) -> None:
    """Make a repository with one commit. It appears whole, since hosts may start together."""
    if await anyio.Path(path).exists():
        return
    env = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1"}
    git = "git", "-c", "user.name=Midturn", "-c", f"user.email={EMAIL}"
    with tempfile.TemporaryDirectory(dir=path.parent) as draft:
        try:
            for command in ("init --initial-branch=main", "commit --allow-empty --message=Start"):
                await anyio.run_process([*git, *command.split()], cwd=draft, env=env)
        except CalledProcessError as error:
            raise StartupError(f"cannot make {path}: {error.stderr.decode().strip()}") from error
        with suppress(OSError):  # Another host was first.
            os.rename(draft, path)


def _harmless_profiles(repository: Path | None, config: Config) -> dict[str, Profile]:
    """The config's profiles, kept to the trial's folders, and one with which to try worktrees."""
    profiles = {}
    if repository:
        profiles[_WORKTREE_PROFILE] = Profile(cwd=repository, worktree=True)
    for name, profile in config.profiles.items():
        settings = profile.given(
            "runtime", "cwd", "config", "worktree", "setup", "publish", "tools"
        )
        if profile.runtime not in (None, config.runtime):
            settings = {"instructions": profile.instructions}
        if repository and profile.worktree:
            settings |= {"cwd": repository, "worktree": True}
        profiles[name] = Profile(**settings)
    return profiles
