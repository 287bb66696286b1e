"""`midturn serve --config` with a bot on a real Synapse."""

import pytest

from harness.testing import Prompt, ScriptedModel
from tests.trials import matrix as trial

pytestmark = [pytest.mark.anyio, pytest.mark.synapse]


async def test_a_bad_token_stops_the_start_with_its_cause(synapse, tmp_path):
    async with ScriptedModel() as model:
        config = trial.CONFIG.format(model=model, synapse=synapse, users=[])
        (tmp_path / "midturn.toml").write_text(config)
        server = trial.Server(tmp_path, "not-the-token")
        with pytest.raises(RuntimeError) as failed:
            await server.start()
        await server.kill()
    said = str(failed.value)
    assert "matrix: the homeserver refuses the token (401 M_UNKNOWN_TOKEN)" in said
    assert "Traceback" not in said and "not-the-token" not in said


async def test_midturn_serve_answers_all_through_kills_and_a_restart_of_synapse(synapse):
    faults, tally = await trial.trial(synapse, seed=1, messages=20, rooms=2, kills=2)
    assert faults == []
    assert tally["Answer"] >= 10


def test_the_trials_judge_finds_each_kind_of_fault():
    def faults(*numbers, room="r"):
        posts = [{"room_id": room, "content": {"body": f"Answer to m{n}"}} for n in numbers]
        return trial.judge(written, posts)[0]

    written = [trial.Written(f"${n}", f"m{n}", "r", None) for n in (1, 2)]
    assert faults(1, 2) == []
    assert faults(1, 1) == ["m1 has 2 posts", "m2 has 0 posts"]
    assert faults(2, 1) == ["out of order: ['m2', 'm1']"]
    assert "m1 is answered in the wrong place" in faults(1, 2, room="other")


def test_the_trials_judge_finds_a_wrong_sign_and_a_stale_post():
    def faults(signs, *bodies):
        shown = [{"event_id": "$1", "content": {"body": "m1"}, "signs": signs}]
        posts = [{"content": {"body": body}} for body in bodies]
        return trial.judge_signs([trial.Written("$1", "m1", "r", None)], shown, posts)

    assert faults(["✅"], "Answer to m1", "Finished after 9 s.") == []
    assert faults(["👀", "✅"], "Answer to m1") == ["m1 wears ['👀', '✅']"]
    assert faults(["✅"], "Working…") == ["m1 wears ['✅']", "stale: 'Working…'"]


def test_the_trials_judge_finds_what_a_prompt_lacks_or_has_too_often():
    def faults(*said, images=0):
        items = [{"role": "user", "content": [{"text": f"[label]\n{text}"}]} for text in said]
        message = trial.Written("$1", "m1", "r", None, ("aside 1",), images)
        return trial.judge_prompts([message], [Prompt({"input": items})])

    assert faults("> aside 1\nm1") == []
    assert faults("> aside 1\nm1", images=2) == ["m1 does not have 2 pictures"]
    assert faults("> aside 1\n> aside 1\nm1") == ["m1 does not bring aside 1 once"]
    assert faults("aside 1", "m1")[0] == "aside 1 came as a message"
