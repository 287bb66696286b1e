"""Gives the loop and the real Pi the same scripts: `python -m tests.trials.loop_and_pi [COUNT]`.

A script is the responses of one turn, the messages that arrive during its model calls and its
tools, and how it ends. What is compared is each prompt that the model received.

The loop differs from Pi on purpose:

- By default it runs a message's calls in turn, since a host's tools need not be safe side by side.
- By default it skips calls that have not started when a steer waits, so that "don't deploy" comes
  before the deploy. The trial turns both of these defaults off.
- It adds a `<turn_aborted>` note after a stop, or the model would take the request as still open.
- If the model fails while a steer waits, the run fails and the steer is a followup, so that the
  sender learns of the failure. Pi goes on with the steer.
- Its wording of a failed or stopped call says whether the call may have had an effect.
"""

import json
import logging
import random
import re
import sys
from collections import Counter, defaultdict
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

import anyio

from harness import PiRuntime, QueueSettings, Tool
from harness.testing import Call, Fail, Gate, Say
from tests.agents import pi_on
from tests.watching import loop_on, scripted_harness

loop_like_pi = partial(loop_on, execution="parallel", on_steer="finish")
PI_FOR_MODE = {"queue": pi_on, "steer": partial(pi_on, steeringMode="all")}
FIRST, LAST, STOP_NOTE = "<first message>", "<last message>", "<turn_aborted>"


class Step(NamedTuple):
    text: str = ""
    calls: tuple[str, ...] = ()
    """Each `works`, `raises`, is `unknown`, or has `bad` arguments."""
    while_thinking: tuple[str, ...] = ()
    while_working: tuple[str, ...] = ()
    """The messages that arrive during the first call that `works`."""
    cut: str | None = None
    """`stop in model`, `stop in tools` or `model fails`, once the messages have arrived."""


def script_of(seed):
    rng, steps = random.Random(seed), []
    notes = (f"<note {seed}.{number}>" for number in range(100))

    def some_notes():
        return tuple(next(notes) for _ in range(rng.choice([0, 0, 1, 1, 2])))

    for number in range(rng.randint(1, 4)):
        kinds = ["works", "raises", "unknown", "bad"]
        calls = tuple(rng.choices(kinds, [5, 1, 1, 1], k=rng.randint(0, 3)))
        text = "" if calls and rng.random() < 0.5 else f"Text {number}."
        thinking = some_notes()
        steps.append(Step(text, calls, thinking, some_notes() if "works" in calls else ()))
        if not (calls or thinking):
            break
    last = steps.pop()
    # Without text, the loop would try a failed call again.
    cuts = ["stop in model"] + ["stop in tools"] * ("works" in last.calls)
    cuts += ["model fails"] * bool(last.text)
    return [*steps, last._replace(cut=rng.choice([None, rng.choice(cuts)]))]


def shape_of(prompt):
    """Who said what, in order. Labels, ids and the wording of errors are each runtime's own."""
    items, calls = [], {}
    for item in prompt.input:
        if item.get("type") == "function_call":
            calls[item["call_id"]] = json.loads(item["arguments"])["n"]
            items.append(f"call {calls[item['call_id']]}")
        elif item.get("type") == "function_call_output":
            text = next(iter(re.findall(r"done \d+|Skipped", str(item["output"]))), "error")
            items.append(f"result of {calls[item['call_id']]}: {text}")
        elif item["role"] == "user":
            items += re.findall(r"<[a-z]+[ _][\w.]+>", json.dumps(item["content"]))
        elif item["role"] == "assistant":
            content = item["content"]
            items.append(content if isinstance(content, str) else content[0]["text"])
    return items


@asynccontextmanager
async def stage(make_runtime, mode):
    """A harness whose tool `work` waits at `.gates[n]`."""
    gates = defaultdict(Gate)

    async def work(arguments):
        if arguments["kind"] == "raises":
            raise RuntimeError("it broke")
        await gates[arguments["n"]]._hold()
        return f"done {arguments['n']}"

    schema = {"type": "object", "required": ["n", "kind"]}
    options = {"tools": [Tool("work", "Works.", schema, work)]}
    options["queue"] = QueueSettings(mode=mode, debounce_ms=0)
    async with scripted_harness(make_runtime, **options) as r:
        r.gates = gates
        yield r


def response_to(step, first_number, thinking):
    def respond(prompt):
        steps = [Say(step.text, gate=thinking) if step.text else thinking]
        if step.cut == "model fails":
            return [*steps, Fail()]
        for n, kind in enumerate(step.calls, first_number):
            call = prompt.call("work", {"n": n} if kind == "bad" else {"n": n, "kind": kind})
            steps.append(Call("missing", call.arguments) if kind == "unknown" else call)
        return steps

    return respond


async def play(r, script, *, in_parallel=True):
    """Return the shape of each prompt, and the outcome of each message.

    Parallel calls are released in reverse. A last message shows what the history has kept.
    """
    await r.settled(await r.say("/new"))
    r.model.prompts.clear()
    r.gates.clear()
    thinking = [Gate() for _ in script]
    r.model.add(*(response_to(s, 10 * i, thinking[i]) for i, s in enumerate(script)))
    receipts = [await r.say(FIRST)]

    async def arrive(notes):
        for note in notes:
            receipts.append(await r.say(note))
            if isinstance(r.agent.runtime, PiRuntime):
                await r.reach(receipts[-1], "sent")

    for index, step in enumerate(script):
        await thinking[index].reached()
        await arrive(step.while_thinking)
        if step.cut == "stop in model":
            await r.say("/stop")
            break
        thinking[index].release()
        working = [r.gates[n] for n, kind in enumerate(step.calls, 10 * index) if kind == "works"]
        if step.cut == "model fails" or not working:
            continue
        for gate in working if in_parallel else working[:1]:
            await gate.reached()
        await arrive(step.while_working)
        if step.cut == "stop in tools":
            await r.say("/stop")
            break
        for gate in reversed(working):
            gate.release()
    outcomes = await r.settled(*receipts)
    await r.settled(await r.say(LAST))
    return [shape_of(prompt) for prompt in r.model.prompts], outcomes


async def trial(mode, count):
    """Return a tally, and the scripts on which the two differ by more than the note of a stop."""
    scripts, seen = [script_of(seed) for seed in range(count)], []
    for make_runtime in (loop_like_pi, PI_FOR_MODE[mode]):
        async with stage(make_runtime, mode) as r:
            seen.append([(await play(r, script))[0] for script in scripts])
    tally, differences = Counter(script[-1].cut or "whole" for script in scripts), {}
    for seed, (ours, theirs) in enumerate(zip(*seen, strict=True)):
        tally["prompts"] += len(theirs)
        tally["calls"] += sum(item.startswith("call") for item in theirs[-1])
        tally["steers"] += sum(item.startswith("<note") for item in theirs[-1])
        if (scripts[seed][-1].cut or "").startswith("stop"):
            theirs[-1].insert(-1, STOP_NOTE)
        if ours != theirs:
            differences[seed] = ours, theirs
    return tally, differences


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # Of the runs that are meant to fail.
    status = 0
    for name in PI_FOR_MODE:
        counts, differing = anyio.run(trial, name, int(sys.argv[1]) if sys.argv[1:] else 100)
        print(f"{name}: {dict(counts)}, {len(differing)} scripts differ", flush=True)
        for number, (loops, pis) in differing.items():
            print(f"seed {number}: {script_of(number)}\n  loop: {loops}\n  Pi:   {pis}")
            status = 1
    sys.exit(status)
