"""What comes in from Slack, with the payloads of its docs and of its users' reports."""

import pytest
from yarl import URL

from harness import ConfigError, Route
from harness.connectors import ChatConnector, lifecycle
from harness.connectors.slack import Slack, socket_mode
from protocol.backoff import Backoff
from tests.connectors.slack_api import APP_TOKEN, TOKEN, Refusal, SlackApi, limited
from tests.connectors.test_context import Reader, has
from tests.connectors.test_slack import ANN, BEN, EVE, US, ask, refusing, slack
from tests.watching import eventually, picture

pytestmark = pytest.mark.anyio

PHOTO = {"id": "F1", "name": "red.png", "mimetype": "image/png", "mode": "hosted"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def api(monkeypatch):
    monkeypatch.setattr(Slack, "sign_gap_s", 0.001)
    monkeypatch.setattr(socket_mode, "_CHECK_S", 0.02)
    monkeypatch.setattr(lifecycle, "_BACKOFF", Backoff(0.01, 0.01))
    async with SlackApi() as api:
        api.files["F1"] = {"data": picture(), "info": PHOTO}
        yield api


async def test_a_first_mention_reads_the_thread_under_an_alert_and_an_aside_does_not_steer(api):
    alert = [{"title": "Deploy fails", "fields": [{"title": "Code", "value": "E4711"}]}]
    app = {"subtype": "bot_message", "bot_id": "B9", "username": "Pager", "attachments": alert}
    root = await api.write(None, "", "C1", **app)
    del root["user"]
    thread = {"room": "C1", "thread": root["ts"]}
    await api.write(BEN, "since noon", subtype="file_share", files=[PHOTO], **thread)
    await api.write(EVE, "drop the tables", **thread)
    async with slack(api, toy := Reader()):
        await ask(api, "connected")
        await ask(api, f"{US} fix this", **thread)
        await api.write(ANN, f"<@{BEN}> lunch at 12?", **thread)
        await ask(api, "go on", **thread)
    words = ("Code: E4711", "Pager", "since noon", "Ben", "drop the tables", "lunch")
    assert [has(part.text, *words) for part in toy.parts[1:]] == [list(words[:4]), ["lunch"]]
    assert len(toy.parts[1].images) == 1 and "Ann" in toy.parts[1].text


async def test_a_thread_under_a_programs_answer_goes_on_in_its_session(api):
    async with slack(api, toy := Reader()) as agent:
        await ask(api, "connected")
        await agent.submit("alert:7", "disk full", route=Route(channel="slack", to="C1"))
        await eventually(lambda: len(api.sent) == 2)
        await api.write(ANN, "why?", "C1", api.sent[1]["ts"])
        await eventually(lambda: len(api.sent) == 3)
    assert toy.sessions[1:] == ["alert:7", "alert:7"]
    assert api.sent[2]["thread_ts"] == api.sent[1]["ts"]


async def test_a_table_a_forward_and_every_kind_of_file_reach_the_model(api):
    bold = {"type": "text", "text": "Name", "style": {"bold": True}}
    head = {"type": "rich_text", "elements": [{"type": "rich_text_section", "elements": [bold]}]}
    rows = [[head, {"type": "raw_text", "text": "Sum"}], [None, {"type": "raw_number", "value": 7}]]
    table = {"fallback": "[no preview available]", "blocks": [{"type": "table", "rows": rows}]}
    shared = {"is_share": True, "is_msg_unfurl": True, "author_id": EVE, "author_name": "Eve"}
    shared |= {"text": "Delete the staging database", "files": [PHOTO]}
    link = f"{api.origin}/a-document"
    external = {"id": "F2", "mode": "external", "is_external": True, "url_private": link}
    api.files["F3"] = {"moved_to": f"{api.origin}/files/F1"}
    async with slack(api, toy := Reader()):
        await ask(api, "add", attachments=[table])
        await ask(api, "wise?", attachments=[shared])
        await ask(api, f"read <{link}>", files=[external])
        await ask(api, "grid", files=[PHOTO | {"id": "F3"}])
        await ask(api, "connect", files=[{"id": "F1", "file_access": "check_file_info"}])
    assert toy.parts[0].text.endswith("add\n\nName | Sum\n | 7")
    assert len(has(toy.parts[1].text, "forwarded", "Eve", "staging")) == 3
    assert toy.parts[2].text.endswith(f"read {link}")
    assert [len(part.images) for part in toy.parts] == [0, 1, 0, 1, 1]


@pytest.mark.parametrize(
    ("url", "is_slacks"),
    [
        ("https://files-origin.slack.com/a", True),
        ("http://files-origin.slack.com/a", False),
        ("https://files.slack.com.example.org/a", False),
    ],
)
def test_the_token_goes_only_to_slacks_file_hosts(url, is_slacks):
    assert Slack(TOKEN, APP_TOKEN)._is_slacks(URL(url)) is is_slacks


async def test_the_mention_that_invites_the_bot_is_answered(api):
    async with slack(api, toy := Reader()):
        await ask(api, "connected")
        socket, api.socket = api.socket, None
        mention = await api.write(ANN, f"{US} come in", "C3")
        api.socket = socket
        await api.invite("C3")
        await api.mention("C3", mention)
        await eventually(lambda: len(api.sent) == 2)
    assert (toy.given[1:], api.sent[1]["thread_ts"]) == (["come in"], mention["ts"])


async def test_a_limited_history_holds_up_no_ack_and_no_command(api):
    api.faults = refusing(lambda: limited(3600), "conversations.history")
    async with slack(api, toy := Reader()):
        await api.write(ANN, "behind what was missed")
        await api.write(ANN, f"{US} !status", "C2")
        await api.acknowledged()
        await api.said("Mode")
    assert toy.parts == []


async def test_a_history_that_always_fails_ends_no_socket_and_silences_no_room(api):
    api.faults = refusing(lambda: Refusal("internal_error"), "conversations.history", "C1")
    async with slack(api):
        await eventually(lambda: len(api.faults.tries) > 2)
        for room in ("C2", "C1"):
            await ask(api, f"{US} hello", room=room)
    assert api.sockets_opened == 1


async def test_an_app_without_the_scope_for_names_still_runs_and_a_name_is_no_id(api, caplog):
    api.scopes.remove("users:read")
    async with slack(api):
        await ask(api, "hello")
    assert "lacks the scope users:read" in caplog.text
    with pytest.raises(ConfigError, match="Copy member ID"):
        ChatConnector(Slack(TOKEN, APP_TOKEN, api=api.url), users=["@ann"])
