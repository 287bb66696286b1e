"""Every name that Codex can send, and whether a chat hears of it.

A test holds these tables to the schema of each Codex under test, so that a new item, error,
notification or request cannot go by undecided. A name that is in none is logged, and ignored.
"""

from enum import Enum, auto

from msgspec import Struct

from harness.queue.model import End
from protocol import messages

ONE_PROVIDER = "This Codex serves one provider: upgrade it, or give the profile its own runtime"


class Ignored(Struct, frozen=True):
    reason: str


class ToolItem(Struct, frozen=True):
    name: str
    """For the events of a call whose item names no tool."""


class Use(Enum):
    OUTPUT = auto()
    """An item, other than a tool call, that only the model can have produced."""
    HANDLED = auto()
    """It has a part in following a turn, or gets an answer."""
    NOTICE = auto()
    """`notices.py` words it."""
    LIMITS = auto()
    """It says when a usage limit ends."""


def _ignored(reason: str, *names: str) -> dict[str, Ignored]:
    return dict.fromkeys(names, Ignored(reason))


ITEMS: dict[str, ToolItem | Use | Ignored] = {
    "agentMessage": Use.OUTPUT,
    "reasoning": Use.OUTPUT,
    "plan": Use.OUTPUT,
    "commandExecution": ToolItem("shell"),
    "fileChange": ToolItem("edit"),
    "mcpToolCall": ToolItem("mcp"),
    "dynamicToolCall": ToolItem("tool"),
    "collabAgentToolCall": ToolItem("subagent"),
    "webSearch": ToolItem("web_search"),
    "imageView": ToolItem("view_image"),
    "imageGeneration": ToolItem("generate_image"),
    "sleep": ToolItem("sleep"),
    "userMessage": Use.HANDLED,
    "exitedReviewMode": Use.HANDLED,
    "subAgentActivity": Use.HANDLED,
    "enteredReviewMode": Ignored("the run's start has said so"),
    "contextCompaction": Ignored("the conversation goes on, and nobody has to act"),
    "hookPrompt": Ignored("a hook's words to the model"),
    "functionCallOutput": Ignored("input that a client gave the model"),
}

TOOL_NAMES = {kind: use.name for kind, use in ITEMS.items() if isinstance(use, ToolItem)}

ERRORS: dict[str, End] = {
    # Every waiting message would fail alike, until somebody pays or logs in, or a limit ends.
    **dict.fromkeys(
        (
            "usageLimitExceeded",
            "apiKeySpendLimitExceeded",
            "projectSpendLimitExceeded",
            "organizationSpendLimitExceeded",
            "unauthorized",
        ),
        End.BLOCKED,
    ),
    # The provider's trouble may be over by the next message.
    **dict.fromkeys(
        (
            "rateLimitExceeded",
            "serverOverloaded",
            "flexUnavailable",
            "policyCapacityUnavailable",
            "internalServerError",
            "httpConnectionFailed",
            "responseStreamConnectionFailed",
            "responseStreamDisconnected",
            "responseTooManyFailedAttempts",
        ),
        End.FAILED,
    ),
    # The fault lies with this message, thread or setting, and waiting would not cure it.
    **dict.fromkeys(
        (
            "contextWindowExceeded",
            "sessionBudgetExceeded",
            "modelNotFound",
            "badRequest",
            "cyberPolicy",
            "bioPolicy",
            "misalignmentPolicyViolation",
            "inferenceHookDenied",
            "tooManyDenials",
            "sandboxError",
            "threadRollbackFailed",
            "activeTurnNotSteerable",
            "other",
        ),
        End.FAILED,
    ),
}

REQUESTS: dict[str, Use | Ignored] = {
    "item/commandExecution/requestApproval": Use.HANDLED,
    "item/fileChange/requestApproval": Use.HANDLED,
    "item/permissions/requestApproval": Use.HANDLED,
    "item/tool/requestUserInput": Use.HANDLED,
    "item/tool/call": Use.HANDLED,
    "mcpServer/elicitation/request": Use.HANDLED,
    "account/chatgptAuthTokens/refresh": Ignored("Codex holds the login, and Midturn no tokens"),
    "attestation/generate": Ignored("Midturn offers no attestation"),
    "currentTime/read": Ignored("Midturn offers no clock of its own"),
    **_ignored("it belongs to an older protocol", "applyPatchApproval", "execCommandApproval"),
}
"""An ignored request is refused, since Codex waits for an answer."""

NOTIFICATIONS: dict[str, Use | Ignored] = {
    **dict.fromkeys(messages.NOTIFICATIONS, Use.HANDLED),
    "fs/changed": Use.HANDLED,
    "account/rateLimits/updated": Use.LIMITS,
    "warning": Use.NOTICE,
    "configWarning": Use.NOTICE,
    "deprecationNotice": Use.NOTICE,
    "guardianWarning": Use.NOTICE,
    "hook/completed": Use.NOTICE,
    "mcpServer/startupStatus/updated": Use.NOTICE,
    "model/rerouted": Use.NOTICE,
    "windows/worldWritableWarning": Use.NOTICE,
    **_ignored(
        "progress, whose outcome is told whole",
        "hook/started",
        "item/commandExecution/outputDelta",
        "item/commandExecution/terminalInteraction",
        "item/fileChange/outputDelta",
        "item/fileChange/patchUpdated",
        "item/mcpToolCall/progress",
        "item/plan/delta",
        "item/reasoning/summaryPartAdded",
        "model/safetyBuffering/updated",
    ),
    **_ignored(
        "the automatic reviewer's verdict comes as a `guardianWarning` and as the tool's status",
        "autoApprovalReview/strictReviewRequired",
        "item/autoApprovalReview/completed",
        "item/autoApprovalReview/started",
    ),
    **_ignored(
        "a login that stays broken fails a turn, which is told",
        "account/gatewayOAuth/changed",
        "account/login/completed",
        "account/updated",
        "modelProvider/authRecoveryCompleted",
        "modelProvider/authRecoveryStarted",
    ),
    **_ignored(
        "the turn's own events say what matters of it",
        "thread/closed",
        "thread/compacted",
        "thread/environment/connected",
        "thread/environment/disconnected",
        "thread/settings/updated",
        "thread/started",
    ),
    **_ignored(
        "it keeps the lists and banners of Codex's own apps up to date",
        "app/list/updated",
        "model/verification",
        "project/changed",
        "remoteControl/status/changed",
        "skills/changed",
        "thread/archived",
        "thread/attachment/updated",
        "thread/deleted",
        "thread/name/updated",
        "thread/prediction/updated",
        "thread/project/updated",
        "thread/readState/changed",
        "thread/section/changed",
        "thread/unarchived",
        "turn/moderationMetadata",
    ),
    **_ignored(
        "it follows a request that no run makes",
        "command/exec/outputDelta",
        "externalAgentConfig/import/completed",
        "externalAgentConfig/import/progress",
        "fuzzyFileSearch/sessionCompleted",
        "fuzzyFileSearch/sessionUpdated",
        "mcpServer/event/stream/notification",
        "mcpServer/oauthLogin/completed",
        "process/exited",
        "process/outputDelta",
        "thread/queue/changed",
        "thread/reverted",
        "thread/sample/textDelta",
        "thread/search/partial",
        "windowsSandbox/setupCompleted",
    ),
    **_ignored(
        "Midturn starts no voice conversation",
        "thread/realtime/closed",
        "thread/realtime/error",
        "thread/realtime/item/completed",
        "thread/realtime/item/started",
        "thread/realtime/item/transcript/delta",
        "thread/realtime/itemAdded",
        "thread/realtime/outputAudio/delta",
        "thread/realtime/sdp",
        "thread/realtime/started",
        "thread/realtime/transcript/delta",
        "thread/realtime/transcript/done",
    ),
}

IGNORED_NOTIFICATIONS = [name for name, use in NOTIFICATIONS.items() if isinstance(use, Ignored)]
"""Codex is asked not to send these, unless somebody else wants every frame."""
