"""The driver for the official Python SDK, with its default settings and as its examples use it.

It adds nothing of its own. An error from the SDK is reported and not retried, and a steer that the
SDK has accepted shares the result of its turn.
"""

import json
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

try:
    from openai_codex import Codex, CodexConfig, JsonRpcError, Thread, TurnHandle, __version__
except ImportError:
    sys.exit("This driver needs the SDK: pip install openai-codex")

NO_APPROVALS = "Its public API has no way to put an approval to a person."
UNSUPPORTED = {
    "client.approval.decided": NO_APPROVALS,
    "client.approval.other-session": NO_APPROVALS,
    "client.crash.resume": "It leaves restarting Codex and resuming threads to the application.",
}


def tell(type: str, **members: object) -> None:
    # One write, since several threads print.
    sys.stdout.write(json.dumps({"type": type, **members}) + "\n")
    sys.stdout.flush()


def run_turn(session: str, turn: TurnHandle) -> dict[str, str]:
    """Return the outcome of the turn's messages."""
    try:
        result = turn.run()
    except Exception as error:  # A failed turn is a plain RuntimeError.
        return {"status": "failed", "detail": str(error)}
    if result.final_response:
        tell("reply", session=session, text=result.final_response)
    if result.status.value == "completed":
        return {"status": "answered"}
    return {"status": "failed", "detail": result.status.value}


def report(id: str, ending: Future[dict[str, str]]) -> None:
    tell("outcome", id=id, **ending.result())


def main() -> None:
    start = json.loads(sys.stdin.readline())
    threads: dict[str, Thread] = {}
    turns: dict[str, tuple[TurnHandle, Future[dict[str, str]]]] = {}

    def is_busy(session: str) -> bool:
        return session in turns and not turns[session][1].done()

    def send(order: dict[str, Any]) -> None:
        session = order["session"]
        if session not in threads:
            threads[session] = codex.thread_start(cwd=start["cwd"])
        if is_busy(session):
            turns[session][0].steer(order["text"])
        else:
            turn = threads[session].turn(order["text"])
            turns[session] = turn, pool.submit(run_turn, session, turn)
        turns[session][1].add_done_callback(partial(report, order["id"]))

    with ThreadPoolExecutor(8) as pool, Codex(CodexConfig(codex_bin=start["codex"])) as codex:
        tell("ready", version=1, name=f"openai-codex {__version__}", unsupported=UNSUPPORTED)
        for order in map(json.loads, sys.stdin):
            if order["type"] == "send":
                try:
                    send(order)
                except JsonRpcError as error:
                    tell("outcome", id=order["id"], status="undelivered", detail=str(error))
                except Exception as error:
                    tell("outcome", id=order["id"], status="failed", detail=str(error))
            elif order["type"] == "stop":
                try:
                    if is_busy(order["session"]):
                        turns[order["session"]][0].interrupt()
                except JsonRpcError as error:
                    print(f"The interrupt was refused: {error}", file=sys.stderr)
                tell("stopped", session=order["session"])


if __name__ == "__main__":
    main()
