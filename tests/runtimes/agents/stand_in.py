"""An ACP agent for what the real ones will not do on demand. A prompt's last word says what.

It declares nothing, unless `LISTS` has its answers to `session/list`: then every load fails as on
OpenCode. `HELLO` adds to its answer to `initialize`. With `GUARDED`, it refuses those methods until
it is authenticated with `cached`, or the file `LOGIN` exists. It appends each method that it gets
to the file `LOG`.
The protocol's own package judges each frame that it gets.
"""

import json
import os
import subprocess
import sys
import time

from acp import schema

MODELS = {
    "initialize": schema.InitializeRequest,
    "session/new": schema.NewSessionRequest,
    "session/load": schema.LoadSessionRequest,
    "authenticate": schema.AuthenticateRequest,
    "session/resume": schema.ResumeSessionRequest,
    "session/list": schema.ListSessionsRequest,
    "session/prompt": schema.PromptRequest,
    "session/cancel": schema.CancelNotification,
}


def send(flush=True, **frame):
    print(json.dumps({"jsonrpc": "2.0", **frame}), flush=flush)


def receive():
    frame = json.loads(sys.stdin.readline() or sys.exit())
    assert frame["jsonrpc"] == "2.0"
    if "method" in frame:
        MODELS[frame["method"]].model_validate(frame["params"])
    return frame


def update(kind, /, **fields):
    params = {"sessionId": "s1", "update": {"sessionUpdate": kind, **fields}}
    schema.SessionNotification.model_validate(params)
    send(method="session/update", params=params)


def say(text, **fields):
    update("agent_message_chunk", content={"type": "text", "text": text}, **fields)


def ask(method, **params):
    send(id="mine", method=method, params={"sessionId": "s1", **params})
    return receive()


def ask_permission(*kinds):
    diff = {"type": "diff", "path": "/a.txt", "oldText": "old", "newText": "new"}
    call = {"toolCallId": "c", "kind": "edit", "title": "Edit a.txt", "content": [diff]}
    options = [{"optionId": kind, "name": kind, "kind": kind} for kind in kinds]
    result = ask("session/request_permission", toolCall=call, options=options)["result"]
    schema.RequestPermissionResponse.model_validate(result)
    say(result["outcome"].get("optionId", "cancelled"))


def play(word, hello):
    match word:
        case "files":
            asked = [ask(method) for method in ("fs/read_text_file", "terminal/create")]
            say(json.dumps([hello["clientCapabilities"], [a["error"]["code"] for a in asked]]))
        case "draw":
            update("agent_thought_chunk", content={"type": "text", "text": "Hm."})
            image = {"type": "image", "mimeType": "image/png", "data": "cG5n"}
            update("agent_message_chunk", content=image)
            print("not JSON", flush=True)
            say("Drawn.")
        case "edit":
            ask_permission("allow_always", "allow_once", "reject_always", "reject_once")
        case "always":
            ask_permission("allow_always", "reject_once")
        case "run" | "sloppy":
            update("tool_call", toolCallId="c", title="sleep", kind="execute", status="in_progress")
            assert receive()["method"] == "session/cancel"
            update("tool_call_update", toolCallId="c", status="completed")
            if word == "run":
                return "cancelled"
        case "spawn":
            quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            helper = subprocess.Popen(["sleep", "300"], stdout=subprocess.DEVNULL, **quiet)
            orphan = subprocess.check_output("sleep 300 >/dev/null & echo $!", shell=True, **quiet)
            say(f"{helper.pid} {int(orphan)}")
        case "hang":
            say("Working")
            time.sleep(300)
        case "die":
            sys.exit("out of memory")
        case "late":
            say("do ")
        case "refuse":
            return "refusal"
        case _:
            say("OK")
    return "end_turn"


def go_on(word):
    """What it does by itself, after it has answered the prompt."""
    if word == "late":
        time.sleep(0.02)
        say("not deploy.")
    elif word == "aside":
        say("A new version is out.", messageId="other")
    elif word in ("later", "later-edit", "later-run"):
        while not os.path.exists(os.environ["GO"]):
            time.sleep(0.01)
        os.remove(os.environ["GO"])
        if word == "later":
            say("The build ")
            say("has passed.")
        elif word == "later-edit":
            update("tool_call", toolCallId="c", title="Edit a.txt", kind="edit")
            ask_permission("allow_once", "reject_once")
            update("tool_call_update", toolCallId="c", status="completed")
        else:
            play("run", {})


def main(version="1"):
    lists = json.loads(os.environ.get("LISTS", "[]"))
    guarded = os.environ.get("GUARDED", "").split()
    if os.path.exists("logged-in"):  # Like some real agents, it looks only when it starts.
        guarded.clear()
    while True:
        frame = receive()
        with open(os.environ.get("LOG", os.devnull), "a") as log:
            print(frame["method"], file=log)
        if os.path.exists(os.environ.get("LOGIN", "")):
            guarded.clear()
        match frame["method"]:
            case method if method in guarded:
                send(id=frame["id"], error={"code": -32000, "message": "Authentication required"})
            case "authenticate" if frame["params"]["methodId"] == "cached":
                guarded.clear()
                send(id=frame["id"], result={})
            case "authenticate":
                send(id=frame["id"], error={"code": -32603, "message": "no browser"})
            case "session/resume":
                send(id=frame["id"], result={})
            case "initialize":
                hello = frame["params"]
                agent = {"protocolVersion": int(version)}
                agent |= json.loads(os.environ.get("HELLO", "{}"))
                if lists:
                    agent["agentCapabilities"] = {"loadSession": True}
                send(id=frame["id"], result=agent)
            case "session/load":
                error = {"code": -32603, "message": "it failed", "data": {"service": "session"}}
                send(id=frame["id"], error=error)
            case "session/list":
                send(id=frame["id"], **lists.pop(0))
            case "session/new":
                send(id=frame["id"], result={"sessionId": "s1"})
            case "session/prompt":
                word = frame["params"]["prompt"][-1]["text"].split()[-1]
                result = {"stopReason": play(word, hello)}
                # An aside is written with the reply, so the client reads both at once.
                send(id=frame["id"], result=result, flush=word != "aside")
                go_on(word)


if __name__ == "__main__":
    main(*sys.argv[1:])
