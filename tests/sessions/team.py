"""A team's roles, and a toy runtime that takes every setting and notes what each run was given."""

import anyio
from msgspec import Struct

from harness import Role
from harness.runtimes import Conversation, End, Ending, Setup
from tests.sessions.toy import COMPLETED, Toy, begin

ROLES = {
    "lead": Role(sandbox="workspace-write", steers=["guest"], approves=["lead", "guest"]),
    "guest": Role(sandbox="read-only", approval_policy="never"),
}


class Noted(Struct):
    setup: Setup
    thread: str | None
    texts: list[str]


class TeamToy(Toy):
    """`hold` runs until it is stopped or `release` is set, and takes steers meanwhile."""

    takes = frozenset(Setup.__struct_fields__) | {"output_schema"}
    has_local_files = True
    has_goals = True

    def __init__(self, own_setup=None, **plays):
        super().__init__(**{"hold": self._hold} | plays)
        self.own_setup = own_setup or Setup()
        self.runs = []
        self.released = False
        self.deleted = []

    async def run(self, run):
        texts = [part.text for part in getattr(run.input, "parts", ())]
        self.runs.append(Noted(run.setup, run.thread, texts))
        if run.thread is None:
            await run.bind(f"thread of {run.session}")
        run.mark(run.id)
        run.transcript.append(run.id.encode())
        return await super().run(run)

    async def _hold(self, run):
        noted = self.runs[-1]
        begin(run)

        async def send(delivery):
            noted.texts += [part.text for part in delivery.parts]
            begin(run)

        run.accept_steers(send)
        while not (self.released or run.stopping):
            await anyio.sleep(0.1)
        if run.stopping:
            return Ending(End.INTERRUPTED)
        run.reply("Done.")
        return COMPLETED

    def summary(self):
        """Each run's role, and the last line of each part that it was given."""
        return [
            (run.setup.role, [text.rpartition("\n")[2] for text in run.texts]) for run in self.runs
        ]

    async def fork_thread(self, source, before, setup):
        items = list(source.transcript)
        if before:
            items = items[: items.index(before.encode())]
        return Conversation(f"copy of {source.thread}", items)

    async def check_thread(self, thread):
        pass

    async def delete_threads(self, threads):
        self.deleted += threads
