"""How to say no to each request from the server, in the shape that it expects."""

from typing import Any

from protocol.errors import RpcError
from protocol.messages import ServerRequest

_REFUSALS: dict[str, dict[str, Any]] = {
    "item/commandExecution/requestApproval": {"decision": "decline"},
    "item/fileChange/requestApproval": {"decision": "decline"},
    "item/permissions/requestApproval": {"permissions": {}},
    "item/tool/requestUserInput": {"answers": {}},
    "mcpServer/elicitation/request": {"action": "decline"},
    "item/tool/call": {
        "success": False,
        "contentItems": [{"type": "inputText", "text": "This tool is not available."}],
    },
    "applyPatchApproval": {"decision": "abort"},
    "execCommandApproval": {"decision": "abort"},
}


async def refuse(request: ServerRequest) -> dict[str, Any]:
    """The default request handler: nothing is approved, and no turn is left hanging."""
    if request.method not in _REFUSALS:
        raise RpcError(-32601, f"this client does not handle {request.method}")
    return _REFUSALS[request.method]
