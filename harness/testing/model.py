"""A Responses endpoint on loopback that follows a script."""

import glob
import itertools
import json
import re
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import anyio
import h11
from anyio.abc import SocketAttribute, SocketStream

from harness.testing.script import (
    WAIT_S,
    Call,
    Fail,
    Gate,
    Pause,
    Prompt,
    Responder,
    Response,
    Say,
    Step,
)
from protocol.tasks import Signal, background

# With this, Codex connects to the model's port and to nothing else. The user's home folder is
# untrusted, or a thread that works there would take `~/.codex` for a project's settings.
_CONFIG = """\
model = "scripted"
model_provider = "local"
check_for_update_on_startup = false
sqlite_home = "."
[analytics]
enabled = false
[features]
plugins = false
apps = false
remote_plugin = false
shell_snapshot = false
[projects.{users_home}]
trust_level = "untrusted"
{users_skills}\
[model_providers.local]
name = "local"
base_url = "{base_url}"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 0
"""
# Codex sets these for itself and for its commands, so that neither reads the user's files: skills,
# git's settings, or a shell's start-up files. Even `bash -c` reads those when SHLVL is unset, since
# the sandbox's refusal of `getpeername` makes it take its input for a remote login.
_DOTENV = """\
HOME="${CODEX_HOME}"
ZDOTDIR="${CODEX_HOME}"
XDG_CACHE_HOME="${CODEX_HOME}/.cache"
XDG_CONFIG_HOME="${CODEX_HOME}/.config"
XDG_DATA_HOME="${CODEX_HOME}/.local/share"
XDG_STATE_HOME="${CODEX_HOME}/.local/state"
GIT_CONFIG_GLOBAL="${CODEX_HOME}/.gitconfig"
BASH_ENV=
ENV=
SHLVL=1
NO_PROXY="127.0.0.1,${NO_PROXY},${no_proxy}"
no_proxy="${NO_PROXY}"
"""
_HUNG_UP = (anyio.BrokenResourceError, anyio.EndOfStream, h11.ProtocolError, OSError)
_SKILL_DEPTH = 6


def _config(base_url: str) -> str:
    """A thread that works in the user's home finds the skills there even if it is untrusted, so
    each is turned off by its path."""
    home = Path.home().resolve()
    users_skills = ""
    for folder in ".codex/skills", ".agents/skills":
        # Links are followed, as Codex does. The bound on the depth ends a loop of them.
        for depth in range(_SKILL_DEPTH + 1):
            for name in glob.glob(f"{folder}/{'*/' * depth}SKILL.md", root_dir=home):
                path = _toml((home / name).resolve())
                users_skills += f"[[skills.config]]\npath = {path}\nenabled = false\n"
    return _CONFIG.format(base_url=base_url, users_home=_toml(home), users_skills=users_skills)


def _toml(path: Path) -> str:
    return json.dumps(str(path), ensure_ascii=False)


class Exchange:
    """One HTTP request, and its answer as JSON or a stream of events."""

    def __init__(self, stream: SocketStream) -> None:
        self._stream = stream
        self._http = h11.Connection(h11.SERVER)
        self.method = self.target = ""
        self.body = bytearray()
        self.streaming = False
        self._items_sent = 0

    @classmethod
    async def serve(cls, answer: Callable[[Self], Awaitable[None]], stream: SocketStream) -> None:
        """Read a request and call `answer`, which is cancelled if the client hangs up."""
        exchange = cls(stream)
        with suppress(*_HUNG_UP):
            async with stream, background() as tasks:
                await exchange._read()
                tasks.start_soon(exchange._cancel_on_hang_up, tasks.cancel_scope)
                await answer(exchange)

    async def _read(self) -> None:
        while True:
            event = self._http.next_event()
            if isinstance(event, h11.EndOfMessage):
                break
            if isinstance(event, h11.Request):
                self.method, self.target = event.method.decode(), event.target.decode()
            elif isinstance(event, h11.Data):
                self.body += event.data
            else:
                self._http.receive_data(await self._stream.receive(1 << 20))

    async def reply(self, status: int, value: object) -> None:
        await self._head(status, "application/json")
        await self._send(h11.Data(json.dumps(value).encode()))
        await self.end()

    async def fail(self, failure: Fail) -> None:
        error: dict[str, Any] = {
            "message": failure.message,
            "type": failure.code,
            "code": failure.code,
        }
        if failure.resets_at is not None:
            error["resets_at"] = failure.resets_at
        if self.streaming:
            await self.event("response.failed", response={"status": "failed", "error": error})
            await self.end()
        else:
            await self.reply(failure.status, {"error": error})

    async def event(self, kind: str, **fields: Any) -> None:
        if not self.streaming:
            self.streaming = True
            await self._head(200, "text/event-stream")
            await self.event("response.created", response={"id": "resp"})
        if kind.startswith("response.output_"):
            fields["output_index"] = self._items_sent
        if kind == "response.output_item.done":
            self._items_sent += 1
        data = json.dumps({"type": kind, **fields})
        await self._send(h11.Data(f"event: {kind}\ndata: {data}\n\n".encode()))

    async def end(self) -> None:
        await self._send(h11.EndOfMessage())

    async def _cancel_on_hang_up(self, scope: anyio.CancelScope) -> None:
        with suppress(*_HUNG_UP):
            await self._stream.receive()
        scope.cancel()

    async def _head(self, status: int, content_type: str) -> None:
        headers = [("content-type", content_type), ("connection", "close")]
        await self._send(h11.Response(status_code=status, headers=headers))

    async def _send(self, event: h11.Event) -> None:
        data = self._http.send(event)
        if data:
            await self._stream.send(data)


class ScriptedModel(anyio.AsyncContextManagerMixin):
    """Answers each request with the next response of its `script`, and records the prompts.

    A response is a step, a list of steps, or a function from the prompt to either. When the script
    has run out, `default` answers. Inside `async with`, give `home` to Codex, or `base_url` to any
    Responses client.
    """

    base_url: str
    home: Path
    """A throwaway `CODEX_HOME` that points at this model, and hides the user's own home."""
    cwd: Path
    """A throwaway, empty folder for the agent to work in."""

    def __init__(self, *script: Response | Responder, default: Response | Responder = "OK") -> None:
        self.prompts: list[Prompt] = []
        self.default = default
        self.is_aside: Callable[[Prompt], bool] = lambda _: False
        """Picks the calls that an agent makes for itself, as for a title. They are refused, are
        not recorded, and take nothing from the script."""
        self._is_hidden: Callable[[Prompt], bool] = lambda _: False
        """Picks the calls that a fault undoes. They are like asides, but get an empty answer."""
        self._script = deque(script)
        self._ids = itertools.count(1)

    def add(self, *script: Response | Responder) -> None:
        """Append the responses in `script` to the script."""
        self._script.extend(script)

    async def prompt(self, index: int) -> Prompt:
        """Wait for request number `index`, from 0. Raises `TimeoutError` after a minute."""
        with anyio.fail_after(WAIT_S):
            await self._prompted.until(lambda: len(self.prompts) > index)
        return self.prompts[index]

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        self._prompted = Signal()
        with tempfile.TemporaryDirectory(prefix="midturn-", ignore_cleanup_errors=True) as folder:
            listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
            async with listener, background() as tasks:
                self.base_url = f"http://127.0.0.1:{listener.extra(SocketAttribute.local_port)}/v1"
                self.home, self.cwd = (Path(folder).resolve() / name for name in ("home", "work"))
                self.home.mkdir()
                self.cwd.mkdir()
                config = await anyio.to_thread.run_sync(_config, self.base_url)
                (self.home / "config.toml").write_text(config, encoding="utf-8")
                (self.home / ".env").write_text(_DOTENV)
                tasks.start_soon(listener.serve, partial(Exchange.serve, self._answer))
                yield self

    async def _answer(self, exchange: Exchange) -> None:
        if exchange.target.endswith("/responses"):
            await self._respond(exchange, self._next(Prompt(json.loads(exchange.body))))
        else:
            await exchange.fail(Fail(404, "the scripted model serves /v1/responses only"))

    def _next(self, prompt: Prompt) -> Sequence[Step]:
        if self.is_aside(prompt):
            return [Fail(400, "the scripted model answers no aside")]
        if self._is_hidden(prompt):
            return []
        self.prompts.append(prompt)
        self._prompted.notify()
        response = self.default
        if self._script:
            response = self._script.popleft()
        if callable(response):
            response = response(prompt)
        if isinstance(response, Step):
            return [response]
        return response

    async def _respond(self, exchange: Exchange, steps: Sequence[Step]) -> None:
        for step in steps:
            match step:
                case Gate():
                    await step._hold()
                case Pause():
                    await anyio.sleep(step.seconds)
                case Fail():
                    await exchange.fail(step)
                    return
                case Call():
                    await self._call(exchange, step)
                case str():
                    await self._say(exchange, Say(step))
                case _:
                    await self._say(exchange, step)
        usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
        response = {"id": f"resp_{next(self._ids)}", "status": "completed", "usage": usage}
        await exchange.event("response.completed", response=response)
        await exchange.end()

    async def _call(self, exchange: Exchange, call: Call) -> None:
        text = call.arguments
        if not isinstance(text, str):
            text = json.dumps(text)
        item = {"call_id": f"call_{next(self._ids)}", "name": call.name}
        if call.freeform:
            item |= {"type": "custom_tool_call", "input": text}
        else:
            item |= {"type": "function_call", "arguments": text}
        if call.namespace:
            item["namespace"] = call.namespace
        item |= {"id": f"fc_{item['call_id']}", "status": "completed"}
        await exchange.event("response.output_item.done", item=item)

    async def _say(self, exchange: Exchange, say: Say) -> None:
        item = {"type": "message", "role": "assistant", "id": f"msg_{next(self._ids)}"}
        if say.phase:
            item["phase"] = say.phase
        await exchange.event("response.output_item.added", item={**item, "content": []})
        for index, word in enumerate(re.findall(r"\S+\s*|\s+", say.text)):
            await exchange.event("response.output_text.delta", item_id=item["id"], delta=word)
            if say.gate and index == 0:
                await say.gate._hold()
            if say.word_delay_s:
                await anyio.sleep(say.word_delay_s)
        content = [{"type": "output_text", "text": say.text}]
        await exchange.event("response.output_item.done", item={**item, "content": content})
