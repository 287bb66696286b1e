"""Each phrase of `--scripted` brings what the manual says, on both runtimes."""

from contextlib import asynccontextmanager

import pytest

from harness import Config
from harness.cli.scripted_trial import scripted_trial
from tests.watching import watch_of

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("runtime", ["codex", "loop"])]

REQUESTS = {
    "ask for approval": ("command", {}),
    "ask to edit": ("file_change", {}),
    "ask for permissions": ("permissions", {}),
    "ask me a question": ("question", {"colour": "Blue"}),
    "ask me several questions": ("question", {"colour": "Blue", "size": "Small"}),
    "ask me a secret": ("question", {"password": "swordfish"}),
    "ask for a form": ("elicitation", {"day": "Monday", "notify": "true"}),
}


@asynccontextmanager
async def trying(runtime):
    async with scripted_trial(Config(runtime=runtime)) as trial, watch_of(trial.agent) as watch:
        yield watch


async def test_each_request_opens_with_its_message_seen(runtime):
    async with trying(runtime) as r:
        receipts = {phrase: await r.say(phrase, phrase) for phrase in REQUESTS}
        for phrase, (kind, answers) in REQUESTS.items():
            request = await r.event("approval.requested", session=phrase)
            assert (request.kind, {each.id for each in request.questions}) == (kind, set(answers))
            assert any(each.secret for each in request.questions) == ("secret" in phrase)
            assert r.all("receipt", session=phrase, state="seen"), phrase
            if answers:
                await r.agent.answer(phrase, request.request_id, answers)
            else:
                await r.agent.approve(phrase, request.request_id)
        assert set(await r.settled(*receipts.values())) == {"answered"}
    assert "swordfish" not in repr(r.events)


async def test_a_refusal_fails_its_own_message_alone(runtime):
    async with trying(runtime) as r:
        refused = await r.say("refuse this")
        await r.settled(refused)
        assert "The scripted model refuses" in refused.reason
        assert await r.settled(await r.say("write a long answer")) == ["answered"]
        assert "Paragraph 400 of 400" in (await r.event("reply")).text
