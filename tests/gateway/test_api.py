import base64
import io
import os
import re
import signal
from functools import partial

import PIL.Image
import pytest

from harness import QueueSettings
from harness.testing import Call, Gate, Say, shell
from tests.gateway.clients import Client, at, refusal, site
from tests.watching import HOLD, codex_children, codex_on, loop_on

pytestmark = pytest.mark.anyio

asking_codex = partial(codex_on, approval_policy="on-request")


@pytest.mark.parametrize("runtime", [codex_on, loop_on])
async def test_a_message_steers_the_run(runtime):
    async with site(HOLD, "The plan", runtime=runtime) as s, s.http.follow() as stream:
        task = await s.http.say("Fix it", sender="ana", route={"channel": "web", "to": "7"})
        assert (task["state"], task["sender"]) == ("queued", "ana")
        await stream.until("tool.started")
        note = await s.http.say("Plan first", message_id="note")
        if runtime is codex_on:
            await stream.until("receipt", id="note", state="sent")
        s.hold.release()
        reply = await stream.until("reply")
        note = await s.http.outcome(note)
    assert (note["state"], note["via"], note["reply"]) == ("answered", "steer", "The plan")
    assert [message["id"] for message in reply["messages"]] == [task["id"], "note"]
    assert reply["routes"] == [{"channel": "web", "to": "7"}]
    assert "".join(e["text"] for e in stream.events if e["type"] == "text.delta") == "The plan"
    assert [prompt.count("Plan first") for prompt in s.model.prompts] == [0, 1]


async def test_waiting_gives_the_outcome_or_else_the_receipt_as_it_stands():
    async with site("Done", HOLD) as s:
        assert (await s.http.say("One", wait_s=60))["reply"] == "Done"
        late = await s.http.post(at("s", "messages?wait_s=0.05"), json={"text": "Two"})
        assert late.status_code == 202
        s.hold.release()
        assert (await s.http.outcome(late.json()))["state"] == "answered"


async def test_a_repeated_id_gives_the_first_receipt():
    async with site() as s:
        first = await s.http.say("Once", message_id="m", wait_s=60)
        assert await s.http.say("Twice", message_id="m") == first
        assert len(s.model.prompts) == 1


async def test_commands_are_carried_out_unless_switched_off():
    async with site() as s:
        assert (await s.http.say("/queue collect"))["state"] == "handled"
        assert (await s.http.get(at("s", "status"))).json()["settings"]["mode"] == "collect"
        await s.http.say("/stop", commands=False, wait_s=60)
        assert s.model.prompts[0].user_texts == ["/stop"]


async def test_an_image_is_data_and_never_a_path_or_an_address(tmp_path):
    PIL.Image.new("RGB", (2, 2)).save(data := io.BytesIO(), "PNG")
    (path := tmp_path / "secret.png").write_bytes(data.getvalue())
    url = f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
    async with site() as s:
        for image in (str(path), path.as_uri(), f"{s.url}/healthz"):
            answer = await s.http.post(at("s", "messages"), json={"images": [image]})
            assert refusal(answer) == (422, "bad_image")
        await s.http.post(at("s", "messages?wait_s=60"), json={"images": [url]})
        assert [prompt.images for prompt in s.model.prompts] == [[url]]


async def test_any_text_is_a_session_key_or_a_message_id():
    keys = ["telegram:-100123/topic 7", "a/messages", "a/events", "100%25?#", "чат\n🙂", "/"]
    async with site() as s:
        for key in keys:
            async with s.http.follow(at(key, "events")) as stream:
                receipt = await s.http.say("Hi", key, message_id=key)
                assert (await stream.until("reply"))["session"] == key
            assert (await s.http.outcome(receipt))["id"] == key
        bare = await s.http.get("/v1/sessions/telegram:-100123/topic 7/status")
        assert bare.json()["session"] == keys[0]


async def test_sessions_are_listed_in_pages():
    async with site(HOLD) as s:
        await s.http.say("Work", "a")
        await s.event("tool.started")
        await s.http.say("Later", "a", mode="followup")
        for key in "cb":
            await s.http.say("/queue collect", key)
        await s.http.get(at("only-looked-at", "status"))
        first = (await s.http.get("/v1/sessions?limit=2")).json()
        last = (await s.http.get("/v1/sessions", params={"after": first["next"]})).json()
    assert first["sessions"] == [
        {"session": "a", "state": "running", "waiting": 1, "approvals": 0},
        {"session": "b", "state": "idle", "waiting": 0, "approvals": 0},
    ]
    assert ([each["session"] for each in last["sessions"]], last["next"]) == (["c"], None)


async def test_cancel_and_stop():
    async with site(HOLD) as s:
        await s.http.say("Work", message_id="work")
        await s.event("tool.started")
        for name in ("one", "two"):
            await s.http.say(name, message_id=name, mode="followup")
        for _ in range(2):
            assert (await s.http.delete(at("s", "messages/one"))).json()["state"] == "cancelled"
        assert refusal(await s.http.delete(at("s", "messages/work"))) == (409, "not_waiting")
        assert refusal(await s.http.delete(at("s", "messages/none"))) == (404, "not_found")
        status = (await s.http.get(at("s", "status"))).json()
        assert [(m["id"], m["why"]) for m in status["waiting"]] == [("two", "run_active")]
        report = (await s.http.post(at("s", "stop"))).json()
        assert (report["was_running"], report["cancelled"]) == (True, ["two"])
        assert (await s.http.get(at("s", "messages/work"))).json()["state"] == "interrupted"
        assert len(s.model.prompts) == 1


async def test_review_compaction_and_a_subagents_result():
    async with site(runtime=codex_on) as s:
        for route, body in (
            ("results", {"text": "42 files", "run_id": "r1", "metadata": {"task": "count"}}),
            ("review", {"instructions": "Look at the locking"}),
            ("compact", None),
        ):
            answer = await s.http.post(at("s", f"{route}?wait_s=60"), json=body)
            assert (answer.status_code, answer.json()["state"]) == (200, "answered")
        assert [run.kind for run in s.all("run.started")] == ["turn", "review", "compact"]
        assert s.model.prompts[0].count("42 files") == 1
        assert s.model.prompts[1].count("Look at the locking") == 1


@pytest.mark.parametrize("decision", ["approve", "deny"])
async def test_an_approval_is_settled_once_and_only_in_its_session(decision):
    touch = shell("touch made", sandbox_permissions="require_escalated", justification="Why")
    async with site(touch, runtime=asking_codex) as s, s.http.follow() as stream:
        await s.http.say("Go")
        path = f"approvals/{(await stream.until('approval.requested'))['request_id']}"
        body = {"decision": decision}
        assert refusal(await s.http.post(at("other", path), json=body)) == (404, "unknown_request")
        assert refusal(await s.http.post(at("s", path))) == (422, "invalid")
        assert (await s.http.post(at("s", path), json=body)).status_code == 204
        assert refusal(await s.http.post(at("s", path), json=body)) == (404, "unknown_request")
        await stream.until("run.ended")
        assert (s.model.cwd / "made").exists() == (decision == "approve")


async def test_a_question_is_answered():
    options = [{"label": name, "description": name} for name in ("Green", "Blue")]
    question = {"id": "colour", "header": "Colour", "question": "Which?", "options": options}
    ask = Call("request_user_input", {"questions": [question]})
    runtime = partial(codex_on, config={"features.default_mode_request_user_input": True})
    async with site(ask, runtime=runtime) as s:
        await s.http.say("Go")
        path = at("s", f"approvals/{(await s.event('approval.requested')).request_id}")
        for body in ({"decision": "approve"}, {"decision": "answer"}):
            assert refusal(await s.http.post(path, json=body)) == (422, "invalid")
        await s.http.post(path, json={"decision": "answer", "answers": {"colour": "Blue"}})
        assert "Blue" in (await s.model.prompt(1)).tool_results[0]


async def test_a_stream_resumes_exactly_where_it_was_left():
    async with site("One", "Two\u2028lines", "Three") as s:
        async with s.http.follow() as first:
            await s.http.say("1", wait_s=60)
            await first.until("reply")
        await s.http.say("2", wait_s=60)
        await s.http.say("3", "other", wait_s=60)
        async with s.http.follow(at("s", "events?after=0"), first.last_id) as rest:
            await rest.until("reply", text="Two\u2028lines")
            last = await rest.until("run.ended")
        async with s.http.follow("/v1/events?after=0") as everything:
            await everything.until("reply", session="other")
    whole = [event for event in everything.stored() if event["seq"] <= last["seq"]]
    assert first.stored() + rest.stored() == whole


async def test_a_stream_that_cannot_resume_says_where_it_can():
    async with site() as s:
        answer = await s.http.get("/v1/events", headers={"last-event-id": "99"})
        assert refusal(answer) == (410, "events_missed")
        assert answer.json()["error"]["resume_after"] == 0
        answer = await s.http.get("/v1/events", headers={"last-event-id": "soon"})
        assert refusal(answer) == (422, "invalid")


async def test_a_cursor_from_another_store_is_gone():
    async with site() as earlier, earlier.http.stream("GET", "/v1/events") as answer:
        foreign = answer.headers["midturn-store-id"]
    async with site() as s:
        await s.http.say("/status")
        second = await s.http.say("/status")
        for path in ("/v1/events", at("s", "events")):
            answer = await s.http.get(path, params={"after": 1, "store_id": foreign})
            assert refusal(answer) == (410, "events_missed")
            assert answer.json()["error"]["resume_after"] == 0
            async with s.http.follow(f"{path}?store_id={s.agent.store_id}", last_id=1) as stream:
                assert (await stream.until("receipt"))["id"] == second["id"]


async def test_metrics_count_what_happened():
    gate = Gate()
    async with site("Hello", Say("A summary", gate=gate), runtime=codex_on) as s:
        await s.http.say("One", wait_s=60)
        await s.http.post(at("s", "compact"))
        await gate.reached()
        note = await s.http.say("Two")
        await s.event("receipt", id=note["id"], fallback="compact")
        during = await s.http.metrics()
        gate.release()
        await s.http.outcome(note)
        after = await s.http.metrics()
        os.kill(*codex_children(), signal.SIGKILL)
        await s.http.say("Three", wait_s=60)
        restarted = await s.http.metrics()
    assert (during["midturn_queue_depth"], during["midturn_active_runs"]) == (1, 1)
    assert after["midturn_queue_depth"] == after["midturn_runtime_restarts_total"] == 0
    assert after['midturn_outcomes_total{state="answered"}'] == 3
    assert after['midturn_fallbacks_total{reason="compact"}'] == 1
    assert after['midturn_time_until_seen_seconds_count{via="followup"}'] == 1
    assert after['midturn_time_until_seen_seconds_sum{via="followup"}'] > 0
    assert restarted["midturn_runtime_restarts_total"] == 1


async def test_a_full_queue_refuses_with_the_receipt():
    async with site(HOLD, queue=QueueSettings("followup", 0, cap=1, drop="new")) as s:
        await s.http.say("Work")
        await s.event("tool.started")
        await s.http.say("Waits")
        answer = await s.http.post(at("s", "messages"), json={"text": "Too many"})
    assert refusal(answer) == (429, "queue_full")
    assert "retry-after" not in answer.headers
    assert answer.json()["error"]["receipt"]["state"] == "rejected"


async def test_the_consoles_files_need_no_token_and_allow_nothing_from_elsewhere():
    async with site() as s, Client(s.url, token=None) as stranger:
        page = await stranger.get("/")
        policy = page.headers["content-security-policy"]
        assert set(re.findall(r"-src ([^;]+)", policy)) == {"'none'", "'self'", "'self' blob:"}
        assert "default-src 'none'" in policy and "trusted-types 'none'" in policy
        linked = re.findall(r'(?:src|href)="([^"]+)"', page.text)
        assert "console/main.js" in linked
        for path in linked:
            assert (await stranger.get(f"/{path}")).status_code == 200
