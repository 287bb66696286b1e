"""Holds a limited token to what its roles could do from a chat. Each check raises `NotAllowed`.

`Harness` trusts its caller, who is the host, so whatever only a host may choose is refused here.
This is the one part of the gateway that looks behind the harness's public face.
"""

from harness.agent import Harness
from harness.errors import NotAllowed
from harness.gateway.rights import Rights
from harness.queue.commands import Command
from harness.queue.model import Route
from harness.receipts import Receipt
from harness.store.records import SessionRecord
from harness.team import with_channel


class Acting:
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
        if caller.roles and not self._roles_with(caller, command):
            raise NotAllowed(f"no role of this token's may use /{command}")

    def require_own(self, caller: Rights, message: Receipt) -> None:
        """For an edit or a retry, whose text runs with the message's role."""
        if caller.roles and message.role not in caller.roles:
            raise NotAllowed("that message has a role which is not this token's")

    def require_reach(self, caller: Rights, message: Receipt, command: Command) -> None:
        if not caller.roles:
            return
        reach = self._team.roles.reach
        for role in self._roles_with(caller, command):
            if reach.may_end(role, message.role):
                return
        raise NotAllowed(f"no role of this token's may use /{command} on that message")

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

    def _roles_with(self, caller: Rights, command: Command) -> list[str]:
        known = [role for role in caller.roles if role in self._team.roles.by_name]
        return [role for role in known if self._may_use(role, command)]

    def _may_use(self, role: str, command: Command | None) -> bool:
        listed = self._team.roles.get(role).commands
        return command is None or listed is None or command in listed
