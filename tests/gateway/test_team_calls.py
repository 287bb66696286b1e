"""The routes for a team's work, judged by the model's prompts and by files."""

import base64
import re
from pathlib import Path

import pytest

from harness import Profile, Role
from harness.gateway.bodies import MAX_BODY_BYTES
from harness.intake.limits import MAX_FILE_BYTES, MAX_IMAGE_BYTES
from harness.testing import shell
from protocol.messages import MAX_INPUT_CHARS
from tests.gateway.clients import at, refusal, site
from tests.sessions.toy import Toy
from tests.watching import HOLD, codex_on, texts
from tests.workspaces.repos import make_repository, sh

pytestmark = pytest.mark.anyio

MESSAGES = at("s", "messages")
SCHEMA = {"type": "object", "required": ["ok"]}


def file(name, data):
    return {"name": name, "data": base64.b64encode(data).decode()}


async def test_a_file_a_worktree_and_an_undo_on_codex(tmp_path):
    def copy_the_file(prompt):
        path = re.search(r'/[^ "]+build.log', prompt.user_texts[-1])[0]
        return shell(f"cp {path} copy.txt")

    sh(tmp_path, "git init -q repo && cd repo && git commit -q --allow-empty -m first")
    web = Profile(cwd=tmp_path / "repo", worktree=True)
    async with site(copy_the_file, runtime=codex_on, profiles={"web": web}) as s:
        http = s.http
        assert refusal(await http.get(at("s", "diff"))) == (422, "invalid")
        assert (await http.post(at("s", "configure"), json={"profile": "web"})).status_code == 204
        await http.say("", files=[file("../build.log", b"it is red\n")], wait_s=60)
        assert "+it is red" in (await http.get(at("s", "diff"))).json()["patch"]
        copy = Path((await http.get(at("s", "status"))).json()["cwd"], "copy.txt")
        undone = (await http.post(at("s", "undo"))).json()
        assert (undone["changed_files"], copy.exists()) == ([str(copy)], False)
        back = await http.post(at("s", "attach"), json={"thread": undone["kept_thread"]})
        assert back.status_code == 204
        await http.say("And now?", wait_s=60)
    assert "build.log" in s.model.prompts[-1].user_texts[-2]


async def test_a_worktree_is_read_synced_and_published(tmp_path):
    repo = make_repository(tmp_path / "repo")
    web = Profile(cwd=repo, worktree=True, publish="echo See $MIDTURN_BRANCH")
    async with site(shell("echo hi > made"), runtime=codex_on, profiles={"web": web}) as s:
        http = s.http
        assert refusal(await http.post(at("s", "sync"))) == (422, "invalid")
        await http.post(at("s", "configure"), json={"profile": "web"})
        await http.say("Make it", wait_s=60)
        sh(repo, "git commit -q --allow-empty -m second")
        found = (await http.get(at("s", "worktree"))).json()
        assert (found["base"], found["behind"]) == ("main", 1)
        assert found["files"] == [{"path": "made", "added": 1, "removed": 0, "old_path": None}]
        synced = (await http.post(at("s", "sync"))).json()
        assert synced == {"base": "main", "commits": 1, "conflicts": []}
        assert refusal(await http.post(at("s", "publish"), json={"title": " "})) == (422, "invalid")
        made = (await http.post(at("s", "publish"), json={"title": "Hi", "by": "ann"})).json()
    assert (made["branch"], made["output"]) == ("midturn/hi", "See midturn/hi")
    assert sh(repo, f"git log -1 --format=%b {made['commit']}") == "Requested-by: ann"


async def test_waiting_messages_are_edited_and_promoted():
    async with site(HOLD) as s:
        await s.http.say("start", message_id="first")
        await s.hold.reached()
        later = await s.http.say("later", mode="followup")
        await s.http.say("typo", mode="followup", message_id="m")
        edited = await s.http.patch(f"{MESSAGES}/m", json={"text": "mended"})
        assert edited.json()["preview"] == "mended"
        assert (await s.http.post(f"{MESSAGES}/m/promote")).status_code == 200
        late = await s.http.patch(f"{MESSAGES}/first", json={"text": "x"})
        assert refusal(late) == (409, "not_waiting")
        assert refusal(await s.http.post(f"{MESSAGES}/first/promote")) == (409, "not_waiting")
        assert refusal(await s.http.post(f"{MESSAGES}/none/promote")) == (404, "not_found")
        s.hold.release()
        await s.http.outcome(later)
    assert texts(s.model.prompts[-1]) == ["start", "mended", "later"]


async def test_a_conversation_is_retried_read_forked_and_forgotten():
    async with site("Not JSON", '{"ok": 1}') as s:
        http = s.http
        await http.post(at("s", "configure"), json={"model": "big", "effort": "high"})
        await http.post(at("s", "configure"), json={"effort": None})
        asked = await http.say("Check", sender="ana", output_schema=SCHEMA, wait_s=60)
        again = await http.post(f"{MESSAGES}/{asked['id']}/retry?wait_s=60")
        assert (asked["state"], again.json()["output"]) == ("failed", {"ok": 1})
        assert s.model.prompts[-1].body["model"] == "big"
        assert "high" not in str(s.model.prompts[-1].body)
        [used] = (await http.get(at("s", "usage"))).json()["usage"]
        assert (used["sender"], used["model"]) == ("ana", "big")
        [first] = (await http.get(at("s", "history?limit=1"))).json()["items"]
        rest = (await http.get(at("s", f"history?after={first['seq']}"))).json()["items"]
        assert [each["text"] for each in (first, *rest)] == [
            "Check",
            "Not JSON",
            "Check",
            '{"ok": 1}',
        ]
        await http.post(at("s", "fork"), json={"new_session": "t", "before": again.json()["id"]})
        assert (await http.post(at("s", "forget"))).status_code == 204
        assert (await http.get(at("s", "history"))).json() == {"items": []}
        await http.say("Go on", "t", wait_s=60)
    assert texts(s.model.prompts[-1]) == ["Check", "Go on"]


async def test_lanes_load_and_drain():
    async with site(HOLD) as s:
        await s.http.say("first", lane="cron")
        await s.hold.reached()
        await s.http.say("second", "t", lane="cron", priority="foreground")
        [waiting] = (await s.http.get(at("t", "status"))).json()["waiting"]
        assert (waiting["why"], waiting["priority"]) == ("lane", "foreground")
        assert (await s.http.get("/v1/load")).json()["waiting"] == 1
        assert (await s.http.post("/v1/lanes/cron/clear")).json() == {"cleared": 1}
        s.hold.release()
        load = (await s.http.post("/v1/drain", json={"timeout_s": 60})).json()
        assert (load["accepting"], load["runs"]) == (False, 0)
    assert len(s.model.prompts) == 2


async def test_a_role_is_taken_wherever_work_is_given_or_stopped():
    async with site(HOLD, roles={"lead": Role(), "guest": Role()}) as s:
        assert refusal(await s.http.post(MESSAGES, json={"text": "x"})) == (422, "unknown_role")
        await s.http.say("work", role="lead")
        await s.hold.reached()
        for route, body in (("review", {}), ("compact", {}), ("results", {"text": "found"})):
            answer = await s.http.post(at("s", route), json=body | {"role": "guest"})
            assert answer.json()["role"] == "guest"
        by_query = (await s.http.post(at("s", "stop?role=guest"))).json()
        by_body = (await s.http.post(at("s", "stop"), json={"role": "guest"})).json()
        assert (len(by_query["cancelled"]), by_query["spared"], by_body["spared"]) == (
            3,
            True,
            True,
        )


async def test_bad_files_and_schemas_are_refused_by_name():
    deep = b"[" * 100_000 + b"]" * 100_000
    async with site(runtime=lambda model: Toy()) as s:
        for body, status, code, cause in (
            (b'{"files": ["/etc/hostname"]}', 422, "invalid", "$.files[0]"),
            (b'{"files": [{"name": "a", "data": "%"}]}', 422, "invalid", "base64"),
            (b'{"files": [{"name": "a", "data": ""}]}', 422, "unsupported", "files"),
            (b'{"text": "a", "output_schema": []}', 422, "invalid", "output_schema"),
            (b'{"text": "a", "output_schema": {"type": 5}}', 422, "invalid", "output_schema"),
            (b'{"output_schema": {"a": "\xff"}}', 422, "invalid", "output_schema"),
            (b'{"output_schema": %b}' % deep, 422, "invalid", "too deeply"),
            (b'{"output_schema": [%b1]}' % (b" " * 1_200_000), 413, "too_large", "output_schema"),
        ):
            answer = await s.http.post(MESSAGES, content=body)
            assert refusal(answer) == (status, code)
            assert cause in answer.json()["error"]["message"]


def test_the_body_limit_holds_a_message_at_all_its_own_limits():
    escaped_text = MAX_INPUT_CHARS * len(r"\ud83d\ude00")
    assert (MAX_FILE_BYTES + MAX_IMAGE_BYTES) * 4 / 3 + escaped_text + 2**21 < MAX_BODY_BYTES


async def test_context_and_a_name_reach_the_model():
    async with site() as s:
        context = [{"text": "E4711", "source": "replied to"}]
        await s.http.say("fix this", sender_name="Ben", context=context, wait_s=60)
        text = s.model.prompts[0].user_texts[0]
    assert '{"source":"replied to"}]\n> E4711\n' in text and '"name":"Ben"' in text
