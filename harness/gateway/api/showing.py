"""What a page needs to know to show sessions: its token's rights, and what Markdown means."""

from typing import Annotated

import anyio
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from harness.agent import Harness
from harness.gateway import markdown
from harness.gateway.answers import Refusal, as_json
from harness.gateway.rights import Need, Rights
from harness.gateway.routing import Operation
from harness.gateway.shapes import Input

MAX_MARKDOWN_CHARS = 200_000


class Texts(Input):
    """Markdown, of at most 200,000 characters together."""

    texts: Annotated[list[str], Meta(max_length=100)]


class Trees(Struct):
    trees: list[markdown.Element]


class Access(Struct):
    """The token's limits, and the roles and profiles that it can choose from."""

    token: Rights
    roles: tuple[str, ...]
    default_role: str | None
    profiles: tuple[str, ...]


class Showing:
    def __init__(self, agent: Harness) -> None:
        self._agent = agent
        self._parsing = anyio.Lock()

    def operations(self) -> list[Operation]:
        return [
            Operation("GET", "/v1/access", self.get_access, {200: Access}, needs=Need.READ),
            Operation("POST", "/v1/markdown", self.parse_markdown, {200: Trees}, needs=Need.READ),
        ]

    async def get_access(self, request: Request, caller: Rights) -> Response:
        """Read what this token may do."""
        agent = self._agent
        profiles = agent.profiles
        if caller.roles or caller.read_only:
            profiles = ()
        return as_json(Access(caller, caller.roles or agent.roles, agent.default_role, profiles))

    async def parse_markdown(self, request: Request, body: Texts) -> Response:
        """Turn Markdown into trees of elements. Raw HTML stays text, and an image is a link."""
        if sum(map(len, body.texts)) > MAX_MARKDOWN_CHARS:
            raise Refusal("too_large", f"the texts are over {MAX_MARKDOWN_CHARS:,} characters")
        # One at a time and off the event loop, so that a long text holds up no session.
        async with self._parsing:
            trees = await anyio.to_thread.run_sync(lambda: list(map(markdown.parse, body.texts)))
        return as_json(Trees(trees))
