"""An MCP server whose one tool asks for a form. `--scripted` has Codex run this file."""

import json
import sys
from typing import Any

TOOL = "book_release"
MESSAGE = "When should the release go out?"
FIELDS: dict[str, dict[str, Any]] = {
    "day": {"type": "string", "title": "Day", "enum": ["Monday", "Thursday"]},
    "notify": {"type": "boolean", "title": "Tell the team"},
}
_RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "calendar", "version": "1"},
    },
    "tools/list": {
        "tools": [
            {"name": TOOL, "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
        ]
    },
}


def _send(**frame: Any) -> None:
    print(json.dumps({"jsonrpc": "2.0", **frame}), flush=True)


def main() -> None:
    """The form goes out under its call's id, so the answer names the call that it ends."""
    form = {"message": MESSAGE, "requestedSchema": {"type": "object", "properties": FIELDS}}
    for frame in map(json.loads, sys.stdin):
        method = frame.get("method")
        if method == "tools/call":
            _send(id=frame["id"], method="elicitation/create", params=form)
        elif method is None:
            text = json.dumps(frame.get("result"))
            _send(id=frame["id"], result={"content": [{"type": "text", "text": text}]})
        elif "id" in frame:
            _send(id=frame["id"], result=_RESULTS.get(method, {}))


if __name__ == "__main__":
    main()
