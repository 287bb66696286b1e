"""The handshake, the schemas, and turns that nothing disturbs."""

import re

from harness.conformance.bench import PIXEL, Bench, refused
from harness.conformance.drift import find_drift
from harness.conformance.suite import Checks, expect, same
from harness.testing import Fail, Say
from protocol import ImageInput, RpcError, TextInput

checks = Checks[Bench]()


async def fail_login(b: Bench) -> tuple[bool, str]:
    """Whether the turn's error names the login in `codexErrorInfo`, and the error's text."""
    await b.start("first", Fail(401))
    error = (await b.ended("failed"))["error"]
    info = error.get("codexErrorInfo")
    causes = info.values() if isinstance(info, dict) else ()
    statuses = [cause.get("httpStatusCode") for cause in causes if isinstance(cause, dict)]
    return info == "unauthorized" or 401 in statuses, error["message"]


@checks.add("schema.drift")
async def drift(b: Bench) -> None:
    """Every method, field and value that Midturn relies on is in the binary's schemas."""
    lines = find_drift(b.target.schema)
    expect(not lines, "; ".join(lines))


@checks.add("handshake.version")
async def version(b: Bench) -> None:
    """The reply to initialize names the version."""
    server = b.client.server
    expect(re.match(r"\d+\.\d+", server.version), f"no version in {server.user_agent!r}")


@checks.add("handshake.experimental")
async def experimental(b: Bench) -> None:
    """A client that opts in may call experimental methods."""
    await b.new_thread()
    await b.client.request("thread/backgroundTerminals/clean", {"threadId": b.thread})


@checks.add("handshake.unknown-method")
async def unknown_method(b: Bench) -> None:
    """An unknown method gets an error, and the connection lives on."""
    b.rude = True
    await refused(RpcError, b.client.request("midturn/noSuchMethod"))
    await b.new_thread()


@checks.add("turn.lifecycle")
async def lifecycle(b: Bench) -> None:
    """A turn starts once and completes once, under the id in the reply."""
    await b.run("first")
    await b.client.read_thread(b.thread)
    for method in ("turn/started", "turn/completed"):
        same(f"the ids in {method}", [p["turn"]["id"] for p in b.all(method)], [b.turn])
    same("the turn ids of its items", {p["turnId"] for p in b.all("item/completed")}, {b.turn})


@checks.add("turn.input")
async def input_parts(b: Bench) -> None:
    """The model gets each input part unchanged and in order."""
    texts = ['ana: naïve "quotes" \\ 你好 🙂', "ben: two\nlines\u2028and a separator"]
    prompt = await b.run([TextInput(text) for text in texts])
    same("the prompt", prompt.user_texts, texts)


@checks.add("turn.image")
async def image(b: Bench) -> None:
    """An image in a data URL reaches the model."""
    prompt = await b.run([TextInput("look"), ImageInput(PIXEL)])
    same("images in the prompt", len(prompt.images), 1)


@checks.add("turn.echo")
async def echo(b: Bench) -> None:
    """A turn's input comes back once, with the client's id."""
    await b.run("first", id="mine")
    same("the echoes", b.echoes(), ["mine"])


@checks.add("turn.stream")
async def stream(b: Bench) -> None:
    """An answer's deltas add up to its completed item."""
    await b.run("first", text := "one two three four")
    same("the deltas", "".join(p["delta"] for p in b.all("item/agentMessage/delta")), text)
    same("the answers", [item["text"] for item in b.items("agentMessage")], [text])


@checks.add("turn.phase")
async def phase(b: Bench) -> None:
    """Commentary and the final answer can be told apart."""
    phases = ["commentary", "final_answer"]
    await b.run("first", [Say("some words", phase=phase) for phase in phases])
    same("the phases", [item.get("phase") for item in b.items("agentMessage")], phases)


@checks.add("turn.usage")
async def usage(b: Bench) -> None:
    """The tokens of a model call are reported."""
    await b.run("first")
    updates = await b.until(lambda: b.all("thread/tokenUsage/updated"), "the token usage")
    last = updates[-1]["tokenUsage"]["last"]
    same("the tokens in and out", (last["inputTokens"], last["outputTokens"]), (10, 5))


@checks.add("turn.history")
async def history(b: Bench) -> None:
    """A turn's prompt holds the earlier turns."""
    await b.run("first")
    same("the prompt", (await b.run("second")).user_texts, ["first", "second"])


@checks.add("turn.continue")
async def continuation(b: Bench) -> None:
    """A turn with no input calls the model on the history as it stands."""
    await b.run("first")
    same("the prompt", (await b.run([])).user_texts, ["first"])


@checks.add("turn.isolation")
async def isolation(b: Bench) -> None:
    """One thread runs while another waits, and neither sees the other."""
    gate = await b.hold()
    held = b.thread, b.turn
    await b.new_thread()
    same("the other thread's prompt", (await b.run("other", "other answer")).user_texts, ["other"])
    b.thread, b.turn = held
    gate.release()
    await b.ended()
    same("the answers", [item["text"] for item in b.items("agentMessage")], ["held answer"])


@checks.add("turn.failure")
async def failure(b: Bench) -> None:
    """A model error fails the turn with a reason, and the thread can go on."""
    await b.start("first", Fail(400, "the model broke"))
    error = (await b.ended("failed"))["error"]
    expect("the model broke" in error["message"], f"the reason is missing from {error}")
    same("the next prompt", (await b.run("second")).user_texts, ["first", "second"])


@checks.add("turn.usage-limit")
async def usage_limit(b: Bench) -> None:
    """A usage limit can be told from other failures."""
    await b.start("first", Fail(429, code="usage_limit_reached"))
    error = (await b.ended("failed"))["error"]
    same("codexErrorInfo", error.get("codexErrorInfo"), "usageLimitExceeded")


@checks.add("turn.login-failure")
async def login_failure(b: Bench) -> None:
    """A failed login can be told from other failures."""
    coded, text = await fail_login(b)
    expect(coded or text.startswith("unexpected status 401 "), f"no sign of the login in {text!r}")


@checks.add("turn.review")
async def review(b: Bench) -> None:
    """A review follows its instructions and ends, with a result, under the id in the reply."""
    (await b.hold("review")).release()
    await b.ended()
    same("the instructions in the prompt", b.model.prompts[-1].count("look closely"), 1)
    same("the result", [item["review"] for item in b.items("exitedReviewMode")], ["held answer"])


@checks.add("turn.compact")
async def compact(b: Bench) -> None:
    """A compaction runs as a turn, and later prompts hold its summary."""
    (await b.hold("compact")).release()
    await b.ended()
    same("contextCompaction items", len(b.items("contextCompaction")), 1)
    same("the summary in the next prompt", (await b.run("second")).count("held answer"), 1)
