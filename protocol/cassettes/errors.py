"""What recording and replay raise."""

from protocol.errors import AgentError


class CassetteError(AgentError):
    """A cassette cannot be read or written. For a damaged one, the message names the line."""


class ReplayMismatch(CassetteError):
    """The client did not do what the cassette recorded: it sent another frame, or left some out."""

    needs_traceback = False
