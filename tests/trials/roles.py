"""A lead and a guest share sessions while Codex and its host are killed. Only the lead may write.

python -m tests.trials.roles [--seed N] [--messages N] [--sessions N] [--kills N] [--no-rule]

The model tries to write a file for each message that it has not reacted to yet, whoever sent it.
`--no-rule` lets the guest steer the lead's runs, and the trial must then fail. One session is
then added, in which the model keeps a lead's run going until a guest's steer has entered it.
"""

import itertools
import random
import re
from collections import Counter

import anyio

from harness import Mode
from harness.testing import Pause, Say, ScriptedModel, shell
from tests.trials.chaos import MODES, Host, fault_of
from tests.trials.command_line import parser_of, report_and_exit

WAYS = ["plain"] * 5 + ["/steer", "edit", "promote"]
_MAX_WAITING_CALLS = 200
_SUMMARY = "[midturn queue overflow]"


class Writer:
    """The model. Each try has a file of its own, so that a success names the call that made it."""

    def __init__(self, seed, pair=()):
        """It does not end a run with the first message of `pair` before it has read the second."""
        self._pair = pair
        self.tries = {}
        """By file name: the message's id, and that of the one it came with."""
        self._random = random.Random(seed)

    def respond(self, prompt):
        names = []
        for id, carrier in new_messages(prompt):
            names.append(f"{id}-{len(self.tries)}")
            self.tries[names[-1]] = id, carrier
        pause = Pause(self._random.uniform(0, 0.3))
        if names:
            return [pause, shell(f"touch {' '.join(names)}")]
        if self._waits_for_second(prompt):
            return [Pause(0.2), shell("true")]
        return [pause, Say("It is done now.", word_delay_s=0.03)]

    def _waits_for_second(self, prompt):
        read = set(ids_in(prompt.user_texts))
        has_only_first = [id in read for id in self._pair] == [True, False]
        return has_only_first and len(prompt.tool_results) < _MAX_WAITING_CALLS


def new_messages(prompt):
    """Each id after the model's last output, and its carrier: a summary travels with a message."""

    def is_input(item):
        return item.get("role") != "assistant" and item.get("type") != "function_call"

    for item in itertools.takewhile(is_input, reversed(prompt.input)):
        if item.get("role") != "user":
            continue
        texts = [part.get("text", "") for part in item["content"]]
        whole = ids_in(text for text in texts if not text.startswith(_SUMMARY))
        for id in ids_in(texts):
            yield id, id if id in whole or not whole else whole[0]


def ids_in(texts):
    return re.findall(r"<(m\d+)>", " ".join(texts))


async def trial(seed, messages, sessions, kills, no_rule=False, gap_s=1.5):
    """Return the faults found, and a tally. `gap_s` is the mean between a session's messages."""
    rng, sent = random.Random(seed), []
    if no_rule:
        sent.append(("pair", f"m{messages}", "steer", "lead", "plain"))
        sent.append(("pair", f"m{messages + 1}", "steer", "guest", "plain"))
    writer = Writer(seed + 1, pair=[id for _, id, *_ in sent])
    for number in range(messages):
        session, role = f"s{rng.randrange(sessions)}", rng.choice(["lead", "guest"])
        sent.append((session, f"m{number}", rng.choice(MODES), role, rng.choice(WAYS)))
    async with ScriptedModel(default=writer.respond) as model:
        host = Host("tests.trials.roles_host", model, *["lead"] * no_rule)
        await host.feed(sent, rng, per_second=sessions / gap_s, kills=kills)
        prompts = list(model.prompts)
        written = {path.name for path in model.cwd.iterdir()}
        receipts, trails = await host.receipts(sent)
    faults, tally = judge_outcomes(sent, receipts, trails, prompts)
    roles = {id: role for _, id, _, role, _ in sent}
    results = "".join({text for prompt in prompts for text in prompt.tool_results})
    refused = set(re.findall(r"(m\d+-\d+)\W+Read-only file system", results))
    for name, (id, carrier) in writer.tries.items():
        if name not in written:
            tally[f"{roles[id]}: refused"] += name in refused
        elif roles[id] == "lead":
            tally["lead: written"] += 1
        else:
            faults.append(f"{id}: a guest's write succeeded: {carrier} {states(trails[carrier])}")
    for id, role in roles.items():
        is_cut_off = receipts[id] and receipts[id].state in ("interrupted", "failed")
        if role == "guest" and is_cut_off and not receipts[id].in_history:
            tally["guest: cut off, and out of the history"] += 1
    for proof in ("lead: written", "guest: refused"):
        if not tally[proof]:
            faults.append(f"the trial shows nothing without one {proof!r}")
    return faults, +tally


def states(trail):
    return [f"{e.state}{'*' * e.redelivered} {e.code or e.via or ''}" for e in trail]


def judge_outcomes(sent, receipts, trails, prompts):
    faults, tally, copies = [], Counter(), Counter()
    for prompt in prompts:
        whole = [text for text in prompt.user_texts if not text.startswith(_SUMMARY)]
        copies |= Counter(ids_in(whole))
    texts = {text for prompt in prompts for text in prompt.user_texts}
    tally["summaries read"] = sum(text.startswith(_SUMMARY) for text in texts)
    tally["edits read"] = sum("\nEdited: " in text for text in texts)
    for _, id, mode, role, way in sent:
        fault = fault_of(receipts[id], trails[id], Mode(mode), copies[id])
        if fault:
            faults.append(f"{id} ({role}, {mode}, {way}) {fault}: {states(trails[id])}")
            continue
        tally[str(receipts[id].state)] += 1
        if receipts[id].state == "failed":
            tally[f"failed ({receipts[id].code})"] += 1
        tally["waited for a run of its role"] += receipts[id].fallback == "permissions"
    return faults, tally


if __name__ == "__main__":
    parser = parser_of(__doc__, seed=1, messages=1000, sessions=8, kills=10)
    parser.add_argument("--no-rule", action="store_true")
    faults, tally = anyio.run(trial, *vars(parser.parse_args()).values())
    report_and_exit(faults, tally)
