"""The config file's shape. A key that is left out keeps the default of the class that takes it."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct, structs

from harness.agent import Harness
from harness.errors import ConfigError
from harness.queue.settings import MAX_CAP, Drop, Mode, QueueSettings
from harness.runtimes import Runtime
from harness.runtimes.acp import AcpRuntime
from harness.runtimes.codex import CodexRuntime
from harness.runtimes.loop import ChatModel, LoopRuntime, Model, ResponsesModel
from harness.runtimes.pi import PiRuntime
from harness.sessions.lanes import Lane
from harness.team import Profile, Role

FORMAT_VERSION = 1
API_KEY_VARIABLE = "MIDTURN_API_KEY"
TOKEN_VARIABLE = "MIDTURN_CODEX_TOKEN"

_OPENAI = "https://api.openai.com/v1"
_YEAR_S = 365 * 86_400

Text: TypeAlias = Annotated[str, Meta(pattern=r"^[^\x00]+$", description="text that is not empty")]
Urls: TypeAlias = Annotated[list[Text], Meta(min_length=1, description="a list of URLs")]
Count: TypeAlias = Annotated[int, Meta(ge=1, description="a whole number from 1")]
Tries: TypeAlias = Annotated[int, Meta(ge=0, description="a whole number from 0")]
Seconds: TypeAlias = Annotated[
    float, Meta(gt=0, le=_YEAR_S, description="a number of seconds, above 0 and up to a year")
]
Wait: TypeAlias = Annotated[
    float, Meta(ge=0, le=_YEAR_S, description="a number of seconds, from 0 up to a year")
]
Duration: TypeAlias = (
    Annotated[float, Meta(ge=0, description="milliseconds")]
    | Annotated[str, Meta(description="a number with ms, s, m, h or d")]
)
Names: TypeAlias = Annotated[list[str], Meta(description="a list of names")]
Words: TypeAlias = Annotated[
    list[str], Meta(min_length=1, description='a list of words, such as ["opencode", "acp"]')
]
RuntimeName: TypeAlias = Literal["codex", "loop", "acp", "pi"]
Sandbox: TypeAlias = Literal["read-only", "workspace-write", "danger-full-access"]
ApprovalPolicy: TypeAlias = Literal["untrusted", "on-request", "never"] | dict[str, Any]


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    def given(self, *omitted: str) -> dict[str, Any]:
        """The keys that are set, except `omitted`, as keyword arguments."""
        values = structs.asdict(self).items()
        return {key: value for key, value in values if value is not None and key not in omitted}


class QueueSection(Section, frozen=True):
    """What happens to a message that arrives while its session is busy."""

    mode: Mode | None = None
    debounce_ms: Duration | None = None
    max_wait_ms: Duration | None = None
    cap: Annotated[int, Meta(ge=1, le=MAX_CAP)] | None = None
    drop: Drop | None = None


class ChannelSection(QueueSection, frozen=True):
    """Queue settings for a channel's messages, and the profile of the sessions that it opens."""

    profile: Text | None = None


class ProfileSection(Section, frozen=True):
    """Where and how a session works. What is left out is the runtime's."""

    runtime: RuntimeName | None = None
    cwd: Text | None = None
    model: Text | None = None
    effort: Text | None = None
    sandbox: Sandbox | None = None
    approval_policy: ApprovalPolicy | None = None
    instructions: str | None = None
    config: dict[str, Any] | None = None
    tools: Names | None = None
    worktree: bool | None = None
    setup: Text | None = None
    """A shell command that readies a new worktree."""
    publish: Text | None = None
    """A shell command that hands a published commit on."""
    readable: Annotated[list[Text], Meta(description="a list of paths")] | None = None
    env: Names | None = None


class RoleSection(Section, frozen=True):
    """What a sender may do."""

    sandbox: Sandbox | None = None
    approval_policy: ApprovalPolicy | None = None
    tools: Names | None = None
    commands: Names | None = None
    steers: Names | None = None
    approves: Names | None = None
    reads: Literal["folder", "host"] | None = None
    profiles: Names | None = None
    mcp_servers: Names | None = None
    tokens_per_day: Count | None = None


class LaneSection(Section, frozen=True):
    """How many runs a lane holds at once, and how long each may take."""

    limit: Count
    timeout_s: Seconds | None = None


class LimitsSection(Section, frozen=True):
    """Bounds on the harness as a whole."""

    max_concurrent: Count | None = None
    run_timeout_s: Seconds | None = None
    approval_timeout_s: Seconds | None = None
    ageing_s: Seconds | None = None
    drain_s: Wait | None = None
    keep_events: Count | None = None
    keep_receipts_s: Seconds | None = None
    keep_history_s: Wait | None = None
    lease_s: Seconds | None = None


class CodexSection(Section, frozen=True):
    """The Codex runtime. What is left out comes from Codex's own configuration."""

    binary: Text | None = None
    home: Text | None = None
    url: Text | Urls | None = None
    cwd: Text | None = None
    model: Text | None = None
    sandbox: Sandbox | None = None
    approval_policy: ApprovalPolicy | None = None
    guard: bool | None = None
    config: dict[str, Any] | None = None
    request_timeout_s: Seconds | None = None
    interrupt_timeout_s: Seconds | None = None
    restart_wait_s: Seconds | None = None
    reconnect_s: Wait | None = None
    probe_s: Seconds | None = None
    idle_s: Seconds | None = None
    background_s: Seconds | None = None


class LoopSection(Section, frozen=True):
    """The in-process loop, and its model."""

    model: Text | None = None
    api: Literal["responses", "chat"] = "responses"
    base_url: Text = _OPENAI
    options: dict[str, Any] | None = None
    max_retries: Tries | None = None
    instructions: str | None = None
    execution: Literal["sequential", "parallel"] | None = None
    on_steer: Literal["skip", "finish"] | None = None
    max_steps: Count | None = None


class ChatSection(Section, frozen=True):
    """What the connectors to chat products share."""

    users: (
        dict[str, Text] | Annotated[list[Text | int], Meta(description="a list of ids")] | None
    ) = None
    rooms: dict[str, Text] | None = None
    groups: Literal["addressed", "all"] | None = None
    context_from: Literal["users", "everyone"] | None = None
    progress_s: Seconds | None = None


class MatrixSection(ChatSection, frozen=True, kw_only=True):
    """A bot on a Matrix homeserver."""

    homeserver: Text
    token_env: Text = "MIDTURN_MATRIX_TOKEN"


class SlackSection(ChatSection, frozen=True):
    """A Slack app, in Socket Mode."""

    token_env: Text = "MIDTURN_SLACK_TOKEN"
    app_token_env: Text = "MIDTURN_SLACK_APP_TOKEN"
    api: Text | None = None


class TelegramSection(ChatSection, frozen=True):
    """A Telegram bot."""

    token_env: Text = "MIDTURN_TELEGRAM_TOKEN"
    api: Text | None = None


class ConnectorsSection(Section, frozen=True):
    """The bots that `midturn serve` runs. Each key names a module of `harness.connectors`."""

    matrix: MatrixSection | None = None
    slack: SlackSection | None = None
    telegram: TelegramSection | None = None


class WebhookSection(Section, frozen=True, kw_only=True):
    """An address to which `midturn serve` sends posts."""

    url: Text
    secret_env: Text
    channel: Text | None = None


class AcpSection(Section, frozen=True):
    """An agent that speaks the Agent Client Protocol."""

    command: Words | None = None
    cwd: Text | None = None
    env: dict[str, str] | None = None
    auth_method: Text | None = None
    """The id of one of the agent's ways to log in."""


class PiSection(Section, frozen=True):
    """The Pi coding agent. What is left out comes from Pi's own settings."""

    binary: Text | None = None
    home: Text | None = None
    cwd: Text | None = None
    provider: Text | None = None
    model: Text | None = None
    env: dict[str, str] | None = None


class Config(Section, frozen=True, dict=True):
    """Midturn's settings.

    Attributes:
        version: The file's format. A newer one is refused.
        runtime: The runtime of every session whose profile names no other.
        state_dir: The folder that keeps messages and threads over restarts.
        openclaw: An OpenClaw file to read first.
        queue: The default mode, quiet window and cap.
        channels: The queue settings and the profile for the messages of each channel.
        lanes: The limit on runs at once in each lane, and perhaps their timeout.
        limits: The limits, timeouts and retention of the harness.
        codex: The arguments of `CodexRuntime`.
        loop: The arguments of `LoopRuntime` and of its model.
        bot_name: The bot's own name, as `Harness` takes it.
        profiles: Where and how sessions can work, by name.
        roles: What senders may do, by name.
        default_role: The role of a message that names none.
        connectors: The bots that `midturn serve` runs.
        webhooks: The URLs that are sent posts, by name.
        acp: The arguments of `AcpRuntime`.
        pi: The arguments of `PiRuntime`.
        store: A `postgresql://` URL, for several hosts.
    """

    version: Literal[1] = 1
    runtime: RuntimeName = "codex"
    state_dir: Text | None = None
    openclaw: Text | None = None
    queue: QueueSection = QueueSection()
    channels: dict[str, ChannelSection] = {}
    lanes: dict[str, Count | LaneSection] = {}
    limits: LimitsSection = LimitsSection()
    codex: CodexSection = CodexSection()
    loop: LoopSection = LoopSection()
    bot_name: Text | None = None
    profiles: dict[str, ProfileSection] = {}
    roles: dict[str, RoleSection] | None = None
    default_role: Text | None = None
    connectors: ConnectorsSection = ConnectorsSection()
    webhooks: dict[str, WebhookSection] = {}
    acp: AcpSection = AcpSection()
    pi: PiSection = PiSection()
    store: Text | None = None

    @property
    def files(self) -> tuple[str, ...]:
        """The files that it was read from. They are no setting, so equality ignores them."""
        return tuple(self.__dict__.get("files", ()))

    def changed(self, files: Sequence[str] | None = None, **settings: Any) -> "Config":
        """Return a copy with these `settings`, which remembers its `files`."""
        copy = structs.replace(self, **settings)
        copy.__dict__["files"] = files or self.files
        return copy

    @property
    def runtimes(self) -> list[RuntimeName]:
        """Those that are in use, the file's own first."""
        named = [profile.runtime for profile in self.profiles.values() if profile.runtime]
        return list(dict.fromkeys([self.runtime, *named]))

    def folder_of(self, runtime: RuntimeName) -> str | None:
        """Return the `cwd` in the table of `runtime`."""
        return {"codex": self.codex.cwd, "acp": self.acp.cwd, "pi": self.pi.cwd}.get(runtime)

    def make_harness(self, runtime: Runtime | None = None, **arguments: Any) -> Harness:
        """Make the harness, not yet open, on `runtime` or else on the one that is configured.

        `arguments`, such as `tools`, go to `Harness` and override the settings.
        """
        settings = {
            "queue": QueueSettings(**self.queue.given()),
            "channels": {name: channel.given() for name, channel in self.channels.items()},
            "lanes": {name: _make_lane(lane) for name, lane in self.lanes.items()},
            "state_dir": self.state_dir,
            "store": self.store,
            **self.limits.given(),
        }
        if self.bot_name is not None:
            settings["bot_name"] = self.bot_name
        if "profiles" not in arguments:
            settings["profiles"] = self.make_profiles()
        if self.roles is not None:
            settings["roles"] = self.make_roles()
        settings["default_role"] = self.default_role
        agent = Harness(runtime or self.make_runtime(), **settings | arguments)
        agent.hide(*self.files)
        return agent

    def make_runtime(self, **arguments: Any) -> CodexRuntime | LoopRuntime | AcpRuntime | PiRuntime:
        """`arguments` go to the runtime's class and win. Secrets are read here, and never kept."""
        if self.runtime == "codex":
            token = None
            if self.codex.url:
                token = os.environ.get(TOKEN_VARIABLE) or None
            return CodexRuntime(**{"token": token, **self.codex.given()} | arguments)
        if self.runtime == "pi":
            return PiRuntime(**self.pi.given() | arguments)
        if self.runtime == "acp":
            if not (self.acp.command or "command" in arguments):
                raise ConfigError(
                    'an ACP agent needs a command: set one under [acp], such as ["opencode", "acp"]'
                )
            return AcpRuntime(**self.acp.given() | arguments)
        settings = self.loop.given("model", "api", "base_url", "options", "max_retries")
        model = arguments.pop("model", None) or _make_model(self.loop)
        return LoopRuntime(model, **settings | arguments)

    def make_roles(self) -> dict[str, Role] | None:
        """Make the `roles` of `Harness` and of its `reload`."""
        if self.roles is None:
            return None
        return {name: Role(**role.given()) for name, role in self.roles.items()}

    def make_profiles(self, made: Mapping[str, Runtime] | None = None) -> dict[str, Profile]:
        """Those that name another runtime share one: that in `made`, or else a new one."""
        runtimes: dict[str, Runtime | None] = {**(made or {}), self.runtime: None}
        profiles = {}
        for name, profile in self.profiles.items():
            kind = profile.runtime or self.runtime
            if kind not in runtimes:
                runtimes[kind] = structs.replace(self, runtime=kind).make_runtime()
            profiles[name] = Profile(runtime=runtimes[kind], **profile.given("runtime"))
        return profiles


def _make_lane(lane: int | LaneSection) -> int | Lane:
    if isinstance(lane, int):
        return lane
    return Lane(**lane.given())


def _make_model(loop: LoopSection) -> Model:
    if loop.model is None:
        raise ConfigError("the loop needs a model: give --model, or set model under [loop]")
    key = os.environ.get(API_KEY_VARIABLE)
    # OpenAI's key is for OpenAI alone, whatever else `base_url` is pointed at.
    if not key and loop.base_url.rstrip("/") == _OPENAI:
        key = os.environ.get("OPENAI_API_KEY")
        if not key:
            raise ConfigError(f"the loop needs a key: set {API_KEY_VARIABLE} or OPENAI_API_KEY")
    settings = loop.given("model", "api", "instructions", "execution", "on_steer", "max_steps")
    if loop.api == "responses":
        return ResponsesModel(loop.model, api_key=key, **settings)
    return ChatModel(loop.model, api_key=key, **settings)
