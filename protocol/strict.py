"""Strict mode: hold every frame to the schemas that the Codex binary itself generates."""

import json
import os
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal, TypeAlias

import anyio

from protocol.errors import CodexError, ProtocolViolation
from protocol.transports.base import Opener, Transport, TransportWrapper
from protocol.transports.stdio import find_codex

Side: TypeAlias = Literal["Client", "Server"]

KINDS = ("ClientRequest", "ClientNotification", "ServerRequest", "ServerNotification")
_BUNDLE = "codex_app_server_protocol.schemas.json"
_GENERATE_S = 30
_OTHER_SIDE: dict[Side, Side] = {"Client": "Server", "Server": "Client"}


class ProtocolSchema:
    """A bundle of schemas, by method. It defines each of `KINDS` as one variant a method."""

    def __init__(self, bundle: dict[str, Any]) -> None:
        self._bundle = bundle
        self._validators: dict[int, Any] = {}
        self.frames: dict[tuple[str, str], dict[str, Any]] = {
            (kind, variant["properties"]["method"]["enum"][0]): variant
            for kind in KINDS
            for variant in bundle["definitions"][kind]["oneOf"]
        }

    def resolve(self, reference: str) -> Any:
        """What a `$ref` points at, or `None`."""
        node: Any = self._bundle
        for key in reference.split("/")[1:]:
            node = node and node.get(key)
        return node

    def result(self, kind: str, method: str) -> Any:
        """The schema of a request's result, or `None`.

        Codex ties no result to its method, except by name: `FooParams` goes with `FooResponse`.
        """
        properties = self.frames.get((kind, method), {}).get("properties", {})
        reference = properties.get("params", {}).get("$ref", "")
        if reference.endswith("Params"):
            return self.resolve(reference.removesuffix("Params") + "Response")
        return properties.get("result")

    def mismatch(self, schema: Any, value: object) -> str | None:
        """How `value` breaks a schema of this bundle, or `None`."""
        from jsonschema import Draft7Validator
        from jsonschema.exceptions import best_match
        from referencing import Registry

        if id(schema) not in self._validators:
            # An empty registry keeps a remote `$ref` from being fetched.
            root = Draft7Validator(self._bundle, registry=Registry())
            self._validators[id(schema)] = root.evolve(schema=schema)
        error = best_match(self._validators[id(schema)].iter_errors(value))
        if error is None:
            return None
        text = error.message
        if len(text) >= 300:
            text = f"{text[:200]}…{text[-100:]}"
        return f"{error.json_path}: {text}"


async def generate_schema(binary: str | os.PathLike[str] | None = None) -> ProtocolSchema:
    """Ask a binary for its schemas, with the experimental part. Raises `CodexError`."""
    path = find_codex(binary)
    with tempfile.TemporaryDirectory(prefix="midturn-") as folder:
        command = [path, "app-server", "generate-json-schema", "--experimental", "--out", folder]
        try:
            with anyio.fail_after(_GENERATE_S):
                await anyio.run_process(
                    list(map(str, command)),
                    env=os.environ | {"CODEX_HOME": folder},
                    stdin=subprocess.DEVNULL,
                    check=False,
                )
            return ProtocolSchema(json.loads(Path(folder, _BUNDLE).read_bytes()))
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise CodexError(
                f"`{path} app-server generate-json-schema` gave no usable schemas"
                f" ({type(error).__name__}): check that it is Codex"
            ) from error


class FrameChecker:
    """Follows one connection, so that each reply is held to the schema of its request."""

    def __init__(self, schema: ProtocolSchema, *, complete: bool = True) -> None:
        """A schema that is not `complete` lets the methods that it does not know pass."""
        self._schema = schema
        self._complete = complete
        self._open: dict[tuple[Side, str], str] = {}

    def problem(self, sender: Side, data: bytes) -> str | None:
        """What is wrong with the frame, or `None`."""
        try:
            frame = json.loads(data)
        except (ValueError, RecursionError):
            frame = None
        if not isinstance(frame, dict):
            return f"a frame that is no JSON object: {data[:200]!r}"
        if "method" not in frame:
            return self._reply(_OTHER_SIDE[sender], frame)
        method = str(frame["method"])
        kind = f"{sender}Notification"
        if "id" in frame:
            kind = f"{sender}Request"
            self._open[sender, repr(frame["id"])] = method
        schema = self._schema.frames.get((kind, method))
        if schema is None and self._complete:
            return f"{method}, which is no {kind} in the schema"
        if schema is None:
            return None
        found = self._schema.mismatch(schema, frame)
        return found and f"a malformed {method}: {found}"

    def _reply(self, asker: Side, frame: dict[str, Any]) -> str | None:
        method = self._open.pop((asker, repr(frame.get("id"))), None)
        if method is None:
            return f"a reply to id {frame.get('id')!r}, which no open request has"
        if ("result" in frame) == ("error" in frame):
            return f"a reply to {method} that needs exactly one of result and error"
        if "error" in frame:
            schema, value = self._schema.resolve("#/definitions/JSONRPCError"), frame
        else:
            schema, value = self._schema.result(f"{asker}Request", method), frame["result"]
        if not schema:
            return None
        found = self._schema.mismatch(schema, value)
        return found and f"a malformed reply to {method}: {found}"


class Tap(TransportWrapper):
    """A transport that shows each frame to `look` before it passes it on."""

    def __init__(self, inner: Transport, look: Callable[[Side, bytes], None]) -> None:
        super().__init__(inner)
        self._look = look

    async def send(self, frame: bytes) -> None:
        self._look("Client", frame)
        await self._inner.send(frame)

    async def receive(self) -> Sequence[bytes]:
        frames = await self._inner.receive()
        for frame in frames:
            self._look("Server", frame)
        return frames


@asynccontextmanager
async def validated(
    transport: Opener, binary: str | os.PathLike[str] | None = None
) -> AsyncIterator[Transport]:
    """Validate the frames of `transport`, both ways, against the schemas that `binary` generates.

    The first bad frame is not passed on: it ends the connection with a `ProtocolViolation` that
    names the method and the field.
    """
    checker = FrameChecker(await generate_schema(binary))

    def look(sender: Side, frame: bytes) -> None:
        problem = checker.problem(sender, frame)
        if problem:
            raise ProtocolViolation(f"strict mode: the {sender.lower()} sent {problem}")

    async with transport as opened:
        yield Tap(opened, look)
