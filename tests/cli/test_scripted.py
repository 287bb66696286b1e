"""Each phrase of `--scripted` brings what the manual says, on both runtimes."""

from contextlib import asynccontextmanager

import pytest

from harness import Config, load_config
from harness.cli.scripted_trial import scripted_trial
from tests.runtimes.codex.agents import status_when
from tests.watching import watch_of

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("runtime", ["codex", "loop"]),
    pytest.mark.slow,
]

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


async def test_a_background_command_and_a_subagent_go_on_after_the_answer(runtime):
    async with trying(runtime) as r:
        phrases = "start a server", "use a subagent"
        receipts = [await r.say(phrase, phrase) for phrase in phrases]
        assert await r.settled(*receipts) == ["answered"] * 2
        if runtime == "loop":
            assert [each.reply for each in receipts] == [
                f"I can {p} only on Codex." for p in phrases
            ]
            return
        await status_when(r, lambda status: status.background, "start a server")
        await status_when(r, lambda status: status.subagents, "use a subagent")


async def test_a_profile_with_worktrees_gets_the_trials_repository_and_not_its_own(
    runtime, tmp_path
):
    file = tmp_path / "midturn.toml"
    file.write_text(f"""runtime = '{runtime}'\nstate_dir = '{tmp_path / "state"}'
        [profiles.web]\ncwd = '{tmp_path}'\nworktree = true\nsetup = 'touch {tmp_path}/ran'""")
    async with scripted_trial(load_config(file)) as trial, watch_of(trial.agent) as r:
        await r.agent.configure("s", profile="web")
        await r.say("change a file")
        await r.event("run.ended")
        assert (await r.agent.status("s")).worktree == (runtime == "codex")
        if runtime == "codex":
            assert "+A note" in await r.agent.diff("s")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["midturn.toml", "state"]
