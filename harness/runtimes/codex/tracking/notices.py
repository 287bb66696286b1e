"""Words Codex's warnings, and keeps each until the threads that it concerns have a run to tell."""

from collections import OrderedDict
from typing import Any

from msgspec import Struct, field

from harness.runtimes.codex.tracking.recent import remember

MAX_THREADS = 4096
MAX_WARNINGS = 32
"""For each thread, and for the server."""

_FOR_THE_OPERATOR = (
    # Said at every turn with any model that is not OpenAI's, and the turn goes on.
    "Model metadata for ",
    # How the sandbox is installed. A command that fails for it says so itself.
    "bubblewrap",
    # It follows each `model/rerouted`, which has the true names of the models.
    "this request was routed to ",
)


class Caution(Struct, frozen=True):
    code: str | None
    """The notice's code, or `None` for what only the log is told."""
    text: str
    quotes_chat: bool = False
    """The text may hold a message or a command, which the log must not."""


def word(method: str, params: dict[str, Any]) -> Caution | None:
    """`None` if nothing is amiss. It trusts `params` to have the shape that the schema gives."""
    match method:
        case "warning":
            return _warning("codex_warning", params["message"])
        case "configWarning":
            return _warning("config_warning", _summary(params))
        case "deprecationNotice":
            return Caution(None, _summary(params))
        case "windows/worldWritableWarning":
            paths = ", ".join(params["samplePaths"])
            return Caution(None, f"The sandbox cannot protect folders that all may write: {paths}")
        case "guardianWarning":
            return Caution("approval_review", str(params["message"]), quotes_chat=True)
        case "hook/completed":
            return _hook(params["run"])
        case "mcpServer/startupStatus/updated" if params["status"] == "failed":
            text = f"The MCP server {params['name']} did not start, so its tools are missing."
            return Caution("mcp_failed", f"{text} {params.get('error') or ''}".strip())
        case "model/rerouted":
            text = f"The provider sent a request for {params['fromModel']} to {params['toModel']}"
            return Caution("model_rerouted", f"{text} ({params['reason']}).")
    return None


def _warning(code: str, text: str) -> Caution:
    if any(sign in text for sign in _FOR_THE_OPERATOR):
        return Caution(None, text)
    return Caution(code, text)


def _summary(params: dict[str, Any]) -> str:
    return " ".join(filter(None, (params["summary"], params.get("details"))))


def _hook(run: dict[str, Any]) -> Caution | None:
    """Feedback is for the model, as the guard's is. On a prompt, it says why that was refused."""
    kinds = {"warning", "stop", "error"}
    if run["eventName"] == "userPromptSubmit":
        kinds.add("feedback")
    said = " ".join(entry["text"] for entry in run["entries"] if entry["kind"] in kinds)
    if not said:
        return None
    return Caution("hook", f"Codex's {run['eventName']} hook: {said}", quotes_chat=True)


class _Audience(Struct):
    """By text, since Codex gives one warning both to the server's clients and to each thread."""

    waiting: OrderedDict[str, Caution] = field(default_factory=OrderedDict)
    told: OrderedDict[str, None] = field(default_factory=OrderedDict)


class Noticeboard:
    """Each thread is told each caution once: its own, and the server's."""

    def __init__(self) -> None:
        self._for_all: OrderedDict[str, Caution] = OrderedDict()
        self._threads: OrderedDict[str, _Audience] = OrderedDict()

    def post(self, thread: str | None, caution: Caution) -> None:
        if thread is None:
            remember(self._for_all, caution.text, caution, MAX_WARNINGS)
        else:
            remember(self._audience(thread).waiting, caution.text, caution, MAX_WARNINGS)

    def forget_server(self) -> None:
        """The next server says again what still holds."""
        self._for_all.clear()

    def take(self, thread: str) -> list[Caution]:
        if not self._for_all and thread not in self._threads:
            return []
        audience = self._audience(thread)
        due = audience.waiting | self._for_all
        audience.waiting.clear()
        untold = [caution for text, caution in due.items() if text not in audience.told]
        for text in due:
            remember(audience.told, text, None, 2 * MAX_WARNINGS)
        return untold

    def _audience(self, thread: str) -> _Audience:
        audience = self._threads.get(thread) or _Audience()
        remember(self._threads, thread, audience, MAX_THREADS)
        return audience
