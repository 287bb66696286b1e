"""Modes, events and stops on the real programs, judged by the prompts that the model received."""

import functools
import uuid

import pytest

from harness import ConfigError, Profile, Role, Tool, UnknownRequest
from harness.testing import Call, Fail, Gate, Pause, Say
from tests.agents import MAKERS, codex_acp_on, hold, opencode_on, pi_on, run_command
from tests.watching import eventually, picture, processes, scripted_harness

pytestmark = [pytest.mark.agents, pytest.mark.anyio]


async def test_all_six_modes(agent_name):
    steers = agent_name != "opencode"
    async with scripted_harness(MAKERS[agent_name]) as r:
        for mode in ("steer", "queue", "steer-backlog", "followup", "collect", "interrupt"):
            gate, earlier = Gate(), len(r.model.prompts)
            r.model.add([gate, "First answer."])
            first = await r.say(f"Work before {mode}.")
            await gate.reached()
            note = await r.say(f"<{mode}>", mode=mode)
            steering = mode.startswith(("steer", "queue"))
            if steering and steers:
                await r.reach(note, "sent")
            elif steering:
                await r.event("receipt", id=note.id, fallback="refused")
            if mode != "interrupt":
                gate.release()
            await r.settled(first, note)

            assert (note.state, note.reply) == ("answered", "OK"), mode
            twice = steers and mode == "steer-backlog"
            copies = [prompt.count(f"<{mode}>") for prompt in r.model.prompts[earlier:]]
            assert copies == [0, 1, 2][: 2 + twice], mode
            if mode == "interrupt":
                # Its prompt had no output yet, so it is answered together with the newer one.
                assert r.model.prompts[-1].count(f"Work before {mode}.") == 1
            else:
                assert first.state == "answered"
            if mode in ("steer", "queue"):
                assert (note.via, note.fallback) == [("followup", "refused"), ("steer", None)][
                    steers
                ]


@pytest.mark.parametrize("make", [pi_on, codex_acp_on])
async def test_the_model_is_told_of_an_output_schema(make):
    async with scripted_harness(make, '{"stars": 3}') as r:
        asked = await r.say("Count them.", output_schema={"required": ["stars"]})
        await r.settled(asked)
    assert asked.output == {"stars": 3}
    assert r.model.prompts[-1].count('JSON Schema: {"required":["stars"]}') == 1


@pytest.mark.parametrize("make", [pi_on, codex_acp_on])
async def test_a_steer_is_seen_only_by_the_output_that_follows_its_entry(make):
    gate = Gate()
    async with scripted_harness(make, hold, [gate, "Both done."]) as r:
        first = await r.say("yes")
        await r.hold.reached()
        second = await r.say("yes")
        await r.reach(second, "sent")
        r.hold.release()
        await gate.reached()
        assert second.state == "sent"
        gate.release()
        assert await r.settled(first, second) == ["answered", "answered"]
        assert r.model.prompts[-1].count("yes") == 2
        assert [len(reply.messages) for reply in r.all("reply")] == [2]


async def test_a_turns_events(agent_name):
    command = run_command("echo $((6 * 7))")
    script = [lambda prompt: ["Let me look.", command(prompt)], "It is 42."]
    async with scripted_harness(MAKERS[agent_name], *script) as r:
        # Agents have commands of these names.
        receipt = await r.say("/logout /init", images=[picture()])
        await r.settled(receipt)
    assert (receipt.state, receipt.reply) == ("answered", "It is 42.")
    assert (r.model.prompts[0].count("/logout /init"), len(r.model.prompts[0].images)) == (1, 1)
    assert [event.text for event in r.all("commentary")] == ["Let me look."]
    [started], [ended] = r.all("tool.started"), r.all("tool.ended")
    assert started.detail == ended.detail == "echo $((6 * 7))"
    assert (ended.status, ended.output.strip()) == ("completed", "42")
    # OpenCode gives the tokens of a turn's last call alone.
    calls = 1 if agent_name == "opencode" else 2
    usage = r.all("usage")
    assert sum(each.input_tokens for each in usage) == 10 * calls
    assert sum(each.output_tokens for each in usage) == 5 * calls


async def test_a_stop_ends_the_runs_commands_and_spares_earlier_ones(agent_name):
    old, new = (f"midturn-{uuid.uuid4().hex}" for _ in "ab")

    def running(marker):
        return processes(lambda _, line: line.startswith("sh -c") and line.endswith(f"{marker} "))

    def detached(marker):
        program = f"setsid sh -c 'touch $0; sleep 300; :' {marker} >/dev/null 2>&1 </dev/null"
        return f"{program} & until [ -e {marker} ]; do sleep 0.05; done"

    script = [run_command(detached(old)), "Left running."]
    script += [run_command(f"{detached(new)}; sleep 300"), hold]
    async with scripted_harness(MAKERS[agent_name], *script) as r:
        await r.settled(await r.say("Start a server."))
        receipt = await r.say("Start another.")
        await eventually(lambda: running(new))
        await r.event("tool.started", 2)
        await r.say("/stop")
        assert await r.settled(receipt) == ["interrupted"]
        await eventually(lambda: not running(new))
        assert running(old)
        assert r.all("tool.ended")[-1].status == "cancelled"

        r.hold.release()
        assert await r.settled(await r.say("Use a tool.")) == ["answered"]
        assert "held" in r.model.prompts[-1].tool_results[-1]
    await eventually(lambda: not running(old))


@pytest.mark.parametrize("name", ["codex-acp", "opencode"])
async def test_a_command_that_needs_permission_runs_only_if_approved(name):
    make = {
        "codex-acp": functools.partial(codex_acp_on, mode="read-only"),
        "opencode": functools.partial(opencode_on, permission={"bash": "ask"}),
    }[name]
    escalated = {"sandbox_permissions": "require_escalated", "justification": "To write."}
    async with scripted_harness(make) as r:
        for number, approved in enumerate([False, True, False], 1):
            r.model.add(run_command("touch made", **escalated))
            receipt = await r.say("Make it.")
            request = await r.event("approval.requested", number)
            assert (request.kind, "touch made" in request.detail) == ("command", True)
            await (r.agent.approve if approved else r.agent.deny)("s", request.request_id)
            await r.settled(receipt)
            assert (r.model.cwd / "made").exists() == approved
            (r.model.cwd / "made").unlink(missing_ok=True)
        assert [e.status for e in r.all("tool.ended")] == ["declined", "completed", "declined"]


@pytest.mark.parametrize(
    ("make", "path"), [(pi_on, "path"), (opencode_on, "filePath")], ids=["pi", "opencode"]
)
async def test_an_edit_names_its_file(make, path):
    async with scripted_harness(make) as r:
        file = str(r.model.cwd / "notes.txt")
        r.model.add(Call("write", {path: file, "content": "hello"}))
        await r.settled(await r.say("Write."))
        assert (r.model.cwd / "notes.txt").read_text() == "hello"
    assert r.all("tool.ended")[0].changed_files == (file,)


async def test_an_answer_that_broke_off_and_was_tried_again_is_no_reply():
    async with scripted_harness(opencode_on, ["Half an", Fail()], "The whole answer.") as r:
        await r.settled(await r.say("Go."))
    assert [reply.text for reply in r.all("reply")] == ["The whole answer."]


async def test_a_plan_is_an_event():
    def make(model):
        with (model.home / "config.toml").open("a") as config:
            config.write("[tools.update_plan]\nenabled = true\n")
        return codex_acp_on(model)

    plan = {"plan": [{"step": "Look", "status": "in_progress"}]}
    async with scripted_harness(make, lambda prompt: prompt.call("update_plan", plan)) as r:
        await r.settled(await r.say("Plan."))
    [step] = r.all("plan")[0].steps
    assert (step.text, step.status) == ("Look", "in_progress")


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_role_is_offered_its_own_tools_alone_and_keeps_the_history(anyio_backend):
    async def deploy(arguments):
        return "deployed"

    options = {
        "tools": [Tool("deploy", "Deploys.", {"type": "object", "required": ["to"]}, deploy)],
        "roles": {"lead": Role(reads="host"), "guest": Role(tools=["hold"], reads="host")},
    }
    async with scripted_harness(pi_on, lambda p: p.call("deploy", {"to": "prod"}), **options) as r:
        await r.settled(await r.say("<lead>", role="lead"))
        assert r.model.prompts[-1].tool_results == ["deployed"]
        await r.settled(await r.say("<guest>", role="guest"))
        prompt = r.model.prompts[-1]
    offered = [tool["name"] for tool in prompt.body["tools"] if "midturn" in tool["name"]]
    assert (offered, prompt.count("<lead>")) == (["mcp__midturn__hold"], 1)


async def test_pi_takes_a_profiles_settings_and_goes_back_to_its_own(tmp_path):
    profile = Profile(model="other", effort="high", instructions="<use pnpm>")
    profiles = {"web": profile, "plain": Profile()}
    async with scripted_harness(pi_on, profiles=profiles) as r:
        await r.agent.configure("s", profile="web")
        await r.settled(await r.say("<first>"))
        with_image = await r.say("Look.", images=[picture()])
        assert await r.settled(with_image) == ["rejected"]
        await r.agent.configure("s", profile="plain")
        await r.settled(await r.say("<second>"))
        await r.settled(await r.say("/new"))
        await r.settled(await r.say("<third>"))
    first, second, third = r.model.prompts
    assert (first.body["model"], first.body["reasoning"]["effort"]) == ("other", "high")
    assert "<use pnpm>" in str(first.body)
    assert (second.body["model"], second.count("<first>")) == ("scripted", 1)
    assert (third.count("<first>"), "<use pnpm>" in str(third.body)) == (0, False)


async def test_a_dialog_of_one_of_pis_extensions_is_a_request():
    guard = """export default (pi) => pi.on("tool_call", async (event, context) => {
        if (!(await context.ui.confirm("Run it?", event.input.command))) return { block: true };
    });"""

    async with scripted_harness(pi_with_extension(guard)) as r:
        for number, approved in enumerate([False, True], 1):
            r.model.add(run_command("touch made"), Say("Done."))
            receipt = await r.say("Make it.")
            request = await r.event("approval.requested", number)
            assert (request.summary, request.detail) == ("Run it?", "touch made")
            await (r.agent.approve if approved else r.agent.deny)("s", request.request_id)
            await r.settled(receipt)
            assert (r.model.cwd / "made").exists() == approved


async def test_a_choice_in_a_dialog_of_pis_takes_only_its_options():
    guard = """export default (pi) => pi.on("tool_call", async (event, context) => {
        if ((await context.ui.select("Run it?", ["Yes", "No"])) === "No") return { block: true };
    });"""
    async with scripted_harness(pi_with_extension(guard)) as r:
        r.model.add(run_command("touch made"), Say("Done."))
        receipt = await r.say("Make it.")
        request = await r.event("approval.requested")
        with pytest.raises(ConfigError, match="must be one of: Yes, No"):
            await r.agent.answer("s", request.request_id, {"answer": "Never"})
        await r.agent.answer("s", request.request_id, {"answer": "no"})
        await r.settled(receipt)
        assert not (r.model.cwd / "made").exists()


def pi_with_extension(source):
    def make(model):
        (model.home / "extension.js").write_text(source)
        return pi_on(model, extensions=[str(model.home / "extension.js")])

    return make


async def test_a_dialog_of_pis_expires_before_pi_stops_waiting_for_it():
    guard = """export default (pi) => pi.on("tool_call", async (event, context) => {
        if (!(await context.ui.confirm("Run it?", "", { timeout: 1000 }))) return { block: true };
    });"""
    async with scripted_harness(pi_with_extension(guard)) as r:
        gate = Gate()
        r.model.add(run_command("touch made"), [gate, Say("Done.")])
        receipt = await r.say("Make it.")
        request = await r.event("approval.requested")
        await gate.reached()
        with pytest.raises(UnknownRequest):
            await r.agent.approve("s", request.request_id)
        gate.release()
        await r.settled(receipt)
        assert (request.timeout_s, r.all("approval.resolved")[0].outcome) == (0.5, "expired")
        assert not (r.model.cwd / "made").exists()


WATCHER = """import { existsSync, rmSync } from "node:fs";
export default (pi) => { setInterval(() => {
    if (!existsSync("go")) return;
    rmSync("go");
    const message = { customType: "build", content: "The build ended.", display: true };
    pi.sendMessage(message, { triggerTurn: true });
}, 10).unref(); };"""


async def test_a_turn_that_one_of_pis_extensions_begins_after_a_stop_is_stopped():
    async with scripted_harness(pi_with_extension(WATCHER), default=Pause()) as r:
        await r.say("Build it.")
        await r.model.prompt(0)
        await r.agent.stop("s")
        (r.model.cwd / "go").touch()
        assert (await r.event("run.ended", 2)).status == "interrupted"


async def test_a_turn_that_one_of_pis_extensions_begins_is_a_reply_to_no_message():
    async with scripted_harness(pi_with_extension(WATCHER)) as r:
        r.model.add(Say("Building."), run_command("echo checked"), Say("It passed."), Say("Bye."))
        await r.settled(await r.say("Build it."))
        (r.model.cwd / "go").touch()
        await r.event("tool.started")
        following = await r.say("Thanks.")
        await r.settled(following)
    replies = [(each.text, len(each.messages)) for each in r.all("reply")]
    assert replies == [("Building.", 1), ("It passed.", 0), ("Bye.", 1)]


async def test_codex_acp_is_authenticated_with_the_key_in_its_environment():
    def make(model):
        config = model.home / "config.toml"
        table = "[model_providers.local]\n"
        assert table in config.read_text()
        config.write_text(
            config.read_text().replace(table, f"{table}requires_openai_auth = true\n")
        )
        return codex_acp_on(model, env={"CODEX_API_KEY": "sk-scripted-key"})

    async with scripted_harness(make) as r:
        receipt = await r.say("Hello.")
        assert await r.settled(receipt) == ["answered"]
        assert "sk-scripted-key" in (r.model.home / "auth.json").read_text()
