"""An app-server that writes frames encoded beforehand, so that the client is the bottleneck.

A turn does what its text says:

    flood TURNS DELTAS PACE_MS   once that many turns are open, share the deltas out among them
    hold                         stay open and silent, and take steers
    large CHARS                  answer in one frame of that size
    edit COUNT CHARS             report the whole diff twice after each of so many edits
    anything else                answer at once
"""

import itertools
import json
import sys
import threading
import time

WORD = "word "
DELTA = "item/agentMessage/delta"

ids = (f"00000000-0000-7000-8000-{number:012}" for number in itertools.count())
lock = threading.Lock()


def encode(**frame):
    return json.dumps(frame, separators=(",", ":")).encode() + b"\n"


def write(data):
    with lock:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


class Turn:
    def __init__(self, thread):
        self.thread, self.id, self.answer_id = thread, next(ids), next(ids)

    def state(self, status):
        return {"id": self.id, "items": [], "status": status}

    def mark(self, method, status):
        return encode(method=method, params={"threadId": self.thread, "turn": self.state(status)})

    def event(self, method, **params):
        return encode(method=method, params={"threadId": self.thread, "turnId": self.id, **params})

    def echo(self, params):
        client_id = params.get("clientUserMessageId")
        item = {"type": "userMessage", "id": next(ids), "clientId": client_id, "content": []}
        started = self.event("item/started", item=item, startedAtMs=0)
        return started + self.event("item/completed", item=item, completedAtMs=0)

    def begin_answer(self):
        item = {"type": "agentMessage", "id": self.answer_id, "text": ""}
        return self.event("item/started", item=item, startedAtMs=0)

    def delta(self):
        return self.event(DELTA, itemId=self.answer_id, delta=WORD)

    def edits(self, count, chars):
        diffs = ("x" * chars * done for done in range(1, count + 1))
        return b"".join(self.event("turn/diff/updated", diff=diff) * 2 for diff in diffs)

    def finish(self, text="Done."):
        item = {"type": "agentMessage", "id": self.answer_id, "text": text}
        answer = self.event("item/completed", item=item, completedAtMs=0)
        return answer + self.mark("turn/completed", "completed")


def flood(turns, deltas, pace_ms):
    time.sleep(0.3)  # Beginning and ending a turn are no part of a delta's cost.
    frames = [turn.delta() for turn in turns]
    if pace_ms:
        for frame in itertools.islice(itertools.cycle(frames), deltas):
            write(frame)
            time.sleep(pace_ms / 1000)
    else:
        write(b"".join(frames) * (deltas // len(turns)))
    time.sleep(0.3)
    write(b"".join(turn.finish() for turn in turns))


def new_thread(id):
    thread = {"id": id, "sessionId": id, "status": {"type": "idle"}, "turns": [], "cwd": "/"}
    thread |= {"createdAt": 0, "updatedAt": 0, "cliVersion": "0.167.0", "source": "vscode"}
    thread |= {"preview": "", "ephemeral": False, "modelProvider": "none", "projectId": None}
    policy = {
        "approvalPolicy": "never",
        "approvalsReviewer": "user",
        "sandbox": {"type": "readOnly"},
    }
    return {"thread": thread, "model": "none", "modelProvider": "none", "cwd": "/", **policy}


def serve():
    open_turns, gathering, steered_at = {}, [], []
    for line in sys.stdin.buffer:
        now, request = time.time(), json.loads(line)
        params, result, after = request.get("params") or {}, {"data": []}, b""
        match request["method"]:
            case "initialized":
                continue
            case "initialize":
                result = {"userAgent": "standin/0.167.0"}
            case "thread/start" | "thread/resume":
                result = new_thread(params.get("threadId") or next(ids))
                if "permissions" in params:
                    result["activePermissionProfile"] = {"id": params["permissions"]}
            case "turn/start":
                turn = Turn(params["threadId"])
                result = {"turn": turn.state("inProgress")}
                after = turn.mark("turn/started", "inProgress") + turn.echo(params)
                after += turn.begin_answer()
                match params["input"][0]["text"].split()[:4]:
                    case ["hold"]:
                        open_turns[turn.thread] = turn
                    case ["flood", count, deltas, pace_ms]:
                        open_turns[turn.thread] = turn
                        gathering.append(turn)
                        if len(gathering) == int(count):
                            order = gathering, int(deltas), float(pace_ms)
                            threading.Thread(target=flood, args=order, daemon=True).start()
                    case ["edit", count, chars]:
                        after += turn.edits(int(count), int(chars)) + turn.finish()
                    case ["large", chars]:
                        after += turn.finish("x" * int(chars))
                    case _:
                        after += turn.delta() * 5 + turn.finish()
            case "turn/steer":
                steered_at.append(now)
                result = {"turnId": params["expectedTurnId"]}
                turn = open_turns.get(params["threadId"])
                if turn:
                    after = turn.echo(params) + turn.begin_answer()
                else:
                    refusal = {"code": -32600, "message": "no active turn to steer"}
                    write(encode(id=request["id"], error=refusal))
                    steered_at.clear()
                    continue
            case "turn/interrupt" if params["threadId"] in open_turns:
                after = open_turns.pop(params["threadId"]).mark("turn/completed", "interrupted")
            case "bench/steered":
                result = steered_at
        write(encode(id=request["id"], result=result) + after)


if __name__ == "__main__":
    serve()
