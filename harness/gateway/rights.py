"""What a token may do, what an operation needs, and the checks that hold a token to its roles."""

from enum import Enum, auto
from functools import partial
from typing import Literal, TypeAlias, get_args

from msgspec import Struct

from harness.agent import Harness
from harness.conversations import check_may_change_goal, check_may_undo
from harness.errors import ConfigError, NotAllowed
from harness.queue.commands import Command
from harness.queue.model import Route
from harness.receipts import Receipt
from harness.sessions.publishing import only_reads
from harness.store.records import SessionRecord
from harness.team import MessageAction, with_channel


class Need(Enum):
    """An operation's session, if its path has one, must also be within the token's prefix."""

    NO_TOKEN = auto()
    READ = auto()
    """Any token. With no session in the path, the handler keeps to the prefix itself."""
    READ_ALL = auto()
    """A token with no prefix, since the answer tells of every session."""
    ACT = auto()
    """A token that may write. The handler holds it to its roles."""
    MANAGE = auto()
    """A token that may write and is held to no roles: the host of its sessions."""
    FULL = auto()


class Rights(Struct, frozen=True, kw_only=True):
    """The defaults are those of the server's own token, which has no name and no limit."""

    name: str | None = None
    roles: tuple[str, ...] = ()
    prefix: str = ""
    read_only: bool = False

    @property
    def is_limited(self) -> bool:
        return bool(self.roles or self.prefix or self.read_only)

    def require(self, need: Need) -> None:
        """Raise `NotAllowed` unless the token has what an operation needs."""
        if self.read_only and need in (Need.ACT, Need.MANAGE, Need.FULL):
            raise NotAllowed("this token may only read")
        if self.roles and need in (Need.MANAGE, Need.FULL):
            raise NotAllowed("this is for the host, and this token may only act in its roles")
        if self.prefix and need in (Need.READ_ALL, Need.FULL):
            raise NotAllowed("this reaches every session, and this token has a prefix")

    def sees(self, session: str) -> bool:
        """Whether `session` is within the token's prefix."""
        return session.startswith(self.prefix)

    def require_session(self, session: str) -> None:
        """The answer is the same whether that session exists or not."""
        if not self.sees(session):
            raise NotAllowed(f"this token is for the sessions that begin with {self.prefix!r}")

    def signed(self, person: str | None) -> str | None:
        """The name to record. Only a token with full rights is taken at its word."""
        if not self.is_limited:
            return person
        if not person:
            return self.name
        return f"{person} (via {self.name})"


Action: TypeAlias = Literal[
    "approve", "deny", "answer", "answer_form", "stop", "edit", "retry", "cancel", "promote"
]


class Allowed(Struct):
    """What a role may do in one session now. A host's `authorize` can still refuse a command."""

    commands: list[Command]
    actions: dict[str, list[Action]]
    """What it may do to the requests, runs and messages of each role. `""` stands for no role."""


class RoleChecks:
    """Holds a limited token to what its roles could do from a chat. Each check raises `NotAllowed`.

    `Harness` trusts its caller, who is the host, so whatever only a host may choose is refused
    here. That takes a look behind the harness's public face.
    """

    def __init__(self, agent: Harness) -> None:
        self._agent = agent
        self._team = agent._options.team

    def role(self, caller: Rights, asked: str | None, command: Command | None = None) -> str | None:
        """The role to act in. `command` is the chat command that would do the same."""
        if not caller.roles:
            return asked
        role = asked
        if role is None and len(caller.roles) == 1:
            role = caller.roles[0]
        elif role is None:
            role = self._team.roles.default
        if role is None or role not in caller.roles:
            raise NotAllowed(f"`role` must be one of this token's: {', '.join(caller.roles)}")
        if role not in self._team.roles.by_name:
            raise NotAllowed(f"this token's role {role} is not one of the server's")
        if not self._may_use(role, command):
            raise NotAllowed(f"the role {role} may not use /{command}")
        return role

    def require_command(self, caller: Rights, command: Command) -> None:
        """Require that one of `caller`'s roles may use `command`."""
        if caller.roles and not self._roles_with(caller, command):
            raise NotAllowed(f"no role of this token's may use /{command}")

    def role_to_change(
        self, caller: Rights, asked: str | None, message: Receipt, action: MessageAction
    ) -> str | None:
        """The role in which to act on `message`. Unless one is asked for, any that may will do."""
        if asked is not None or not caller.roles:
            return self.role(caller, asked)
        roles = self._team.roles
        for role in sorted(caller.roles, key=lambda role: role != message.role):
            if role in roles.by_name and roles.may_change(role, message.role, action):
                return role
        raise NotAllowed(f"no role of this token's may {action} that message")

    def require_lane(self, caller: Rights, lane: str | None) -> None:
        """Each made-up lane would be one more run at once, past the host's limits."""
        if caller.is_limited and lane is not None and lane not in self._agent._options.lanes:
            raise NotAllowed("a limited token may name only a lane that the host has set up")

    async def require_same_profile(self, caller: Rights, session: str, route: Route | None) -> None:
        """A channel can give a session its profile, and with it a folder and a sandbox."""
        if not caller.roles or route is None or route.channel not in self._team.channels:
            return
        store = await self._agent._flushed_store()
        now = (await store.session(session) or SessionRecord()).choices
        then = with_channel(self._team, now, route.channel)
        if then.by_channel not in (now.by_channel, now.granted):
            raise NotAllowed(
                f"the channel {route.channel!r:.60} would choose this session's profile, "
                "which only the host can do"
            )

    async def allowed(self, caller: Rights, session: str, asked: str | None) -> Allowed:
        """Tell what the checks would say, so that a page can offer nothing that must fail."""
        role, roles = self.role(caller, asked), self._team.roles
        record = await (await self._agent._flushed_store()).session(session) or SessionRecord()
        # With no role, a call is the host's own, but a chat command gets the default role.
        speaker = role or roles.default
        commands = []
        if speaker or not roles:
            commands = [each for each in Command if self._may_use_in(record, speaker, each)]
        owners = (None, *roles.by_name)
        return Allowed(commands, {owner or "": self._actions(role, owner) for owner in owners})

    def _may_use_in(self, record: SessionRecord, role: str | None, command: Command) -> bool:
        if not self._may_use(role, command):
            return command is Command.HELP
        try:
            if command is Command.GOAL:
                check_may_change_goal(self._team.roles.reach, role, record.work)
            elif command is Command.UNDO:
                check_may_undo(self._team.roles.reach, role, record)
            elif command in (Command.SYNC, Command.PUBLISH) and role:
                return not only_reads(self._team.plan(record.choices, role))
        except (NotAllowed, ConfigError):
            return False
        return True

    def _actions(self, role: str | None, owner: str | None) -> list[Action]:
        if role is None:
            return list(get_args(Action))
        roles = self._team.roles
        may_use, may_settle = partial(self._may_use, role), partial(roles.may_settle, role, owner)
        verdicts: dict[Action, bool] = {
            "approve": may_use(Command.APPROVE) and may_settle("command", "approve"),
            "deny": may_use(Command.DENY) and may_settle("command", "deny"),
            "answer": may_settle("question", "answer"),
            "answer_form": may_settle("elicitation", "answer"),
            "stop": may_use(Command.STOP) and roles.reach.may_end(role, owner),
        }
        for action in get_args(MessageAction):
            verdicts[action] = roles.may_change(role, owner, action)
        return [action for action, is_allowed in verdicts.items() if is_allowed]

    def _roles_with(self, caller: Rights, command: Command) -> list[str]:
        known = [role for role in caller.roles if role in self._team.roles.by_name]
        return [role for role in known if self._may_use(role, command)]

    def _may_use(self, role: str | None, command: Command | None) -> bool:
        listed = self._team.roles.get(role).commands
        return command is None or listed is None or command in listed
