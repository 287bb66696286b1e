"""Turns that nothing disturbs."""

from harness.conformance.suite import Checks, expect, same
from harness.conformance.under_test import PIXEL, CodexUnderTest
from harness.testing import Fail, Say
from protocol import ImageInput, TextInput

checks = Checks[CodexUnderTest]()


async def fail_login(codex: CodexUnderTest) -> tuple[bool, str]:
    """Whether the turn's error names the login in `codexErrorInfo`, and the error's text."""
    await codex.start("first", Fail(401))
    error = (await codex.ended("failed"))["error"]
    info = error.get("codexErrorInfo")
    coded = info == "unauthorized"
    if isinstance(info, dict):
        causes = [cause for cause in info.values() if isinstance(cause, dict)]
        coded = any(cause.get("httpStatusCode") == 401 for cause in causes)
    return coded, error["message"]


@checks.add("turn.lifecycle")
async def lifecycle(codex: CodexUnderTest) -> None:
    """A turn starts once and completes once, under the id in the reply."""
    await codex.run("first")
    await codex.client.read_thread(codex.thread)
    for method in ("turn/started", "turn/completed"):
        same(f"the ids in {method}", [p["turn"]["id"] for p in codex.all(method)], [codex.turn])
    same(
        "the turn ids of its items",
        {p["turnId"] for p in codex.all("item/completed")},
        {codex.turn},
    )


@checks.add("turn.input")
async def input_parts(codex: CodexUnderTest) -> None:
    """The model gets each input part unchanged and in order."""
    texts = ['ana: naïve "quotes" \\ 你好 🙂', "ben: two\nlines\u2028and a separator"]
    prompt = await codex.run([TextInput(text) for text in texts])
    same("the prompt", prompt.user_texts, texts)


@checks.add("turn.image")
async def image(codex: CodexUnderTest) -> None:
    """An image in a data URL reaches the model."""
    prompt = await codex.run([TextInput("look"), ImageInput(PIXEL)])
    same("images in the prompt", len(prompt.images), 1)


@checks.add("turn.echo")
async def echo(codex: CodexUnderTest) -> None:
    """A turn's input comes back once, with the client's id."""
    await codex.run("first", id="mine")
    same("the echoes", codex.echoes(), ["mine"])


@checks.add("turn.stream")
async def stream(codex: CodexUnderTest) -> None:
    """An answer's deltas add up to its completed item."""
    text = "one two three four"
    await codex.run("first", text)
    same("the deltas", "".join(p["delta"] for p in codex.all("item/agentMessage/delta")), text)
    same("the answers", [item["text"] for item in codex.items("agentMessage")], [text])


@checks.add("turn.phase")
async def phase(codex: CodexUnderTest) -> None:
    """Commentary and the final answer can be told apart."""
    phases = ["commentary", "final_answer"]
    await codex.run("first", [Say("some words", phase=phase) for phase in phases])
    same("the phases", [item.get("phase") for item in codex.items("agentMessage")], phases)


@checks.add("turn.usage")
async def usage(codex: CodexUnderTest) -> None:
    """The tokens of a model call are reported."""
    await codex.run("first")
    updates = await codex.until(lambda: codex.all("thread/tokenUsage/updated"), "the token usage")
    last = updates[-1]["tokenUsage"]["last"]
    same("the tokens in and out", (last["inputTokens"], last["outputTokens"]), (10, 5))


@checks.add("turn.history")
async def history(codex: CodexUnderTest) -> None:
    """A turn's prompt holds the earlier turns."""
    await codex.run("first")
    same("the prompt", (await codex.run("second")).user_texts, ["first", "second"])


@checks.add("turn.continue")
async def continuation(codex: CodexUnderTest) -> None:
    """A turn with no input calls the model on the history as it stands."""
    await codex.run("first")
    same("the prompt", (await codex.run([])).user_texts, ["first"])


@checks.add("turn.isolation")
async def isolation(codex: CodexUnderTest) -> None:
    """One thread runs while another waits, and neither sees the other."""
    gate = await codex.hold()
    held = codex.thread, codex.turn
    await codex.new_thread()
    same(
        "the other thread's prompt",
        (await codex.run("other", "other answer")).user_texts,
        ["other"],
    )
    codex.thread, codex.turn = held
    gate.release()
    await codex.ended()
    same("the answers", [item["text"] for item in codex.items("agentMessage")], ["held answer"])


@checks.add("turn.failure")
async def failure(codex: CodexUnderTest) -> None:
    """A model error fails the turn with a reason, and the thread can go on."""
    await codex.start("first", Fail(400, "the model broke"))
    error = (await codex.ended("failed"))["error"]
    expect("the model broke" in error["message"], f"the reason is missing from {error}")
    same("the next prompt", (await codex.run("second")).user_texts, ["first", "second"])


@checks.add("turn.usage-limit")
async def usage_limit(codex: CodexUnderTest) -> None:
    """A usage limit can be told from other failures."""
    await codex.start("first", Fail(429, code="usage_limit_reached"))
    error = (await codex.ended("failed"))["error"]
    same("codexErrorInfo", error.get("codexErrorInfo"), "usageLimitExceeded")


@checks.add("turn.login-failure")
async def login_failure(codex: CodexUnderTest) -> None:
    """A failed login can be told from other failures."""
    coded, text = await fail_login(codex)
    expect(coded or text.startswith("unexpected status 401 "), f"no sign of the login in {text!r}")


@checks.add("turn.review")
async def review(codex: CodexUnderTest) -> None:
    """A review follows its instructions and ends, with a result, under the id in the reply."""
    (await codex.hold("review")).release()
    await codex.ended()
    same("the instructions in the prompt", codex.model.prompts[-1].count("look closely"), 1)
    same(
        "the result", [item["review"] for item in codex.items("exitedReviewMode")], ["held answer"]
    )


@checks.add("turn.compact")
async def compact(codex: CodexUnderTest) -> None:
    """A compaction runs as a turn, and later prompts hold its summary."""
    (await codex.hold("compact")).release()
    await codex.ended()
    same("contextCompaction items", len(codex.items("contextCompaction")), 1)
    same("the summary in the next prompt", (await codex.run("second")).count("held answer"), 1)
