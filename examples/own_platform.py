"""A connector for another chat product. This product is just a list of lines."""

from contextlib import asynccontextmanager

import anyio

from harness import CodexRuntime, Harness
from harness.connectors import ChatConnector
from harness.connectors.platform import Message, Place, Platform, Refused
from harness.testing import ScriptedModel

LINES = [("ana", "Is the build green?")]


class Board(Platform):
    name = "board"

    def __init__(self):
        self.answered = anyio.Event()

    @asynccontextmanager
    async def connect(self):
        yield "bot"

    async def listen(self, inbox):
        for number in range(int(await inbox.cursor() or 0), len(LINES)):
            sender, text = LINES[number]
            await inbox.take(Message(str(number), Place("desk"), sender, text, direct=True))
            await inbox.move_cursor(str(number + 1))
        await anyio.sleep_forever()

    async def send(self, place, message):
        print(place.room, message.text)  # desk Yes, it is.
        self.answered.set()
        return message.key

    async def refuse(self, *arguments):
        raise Refused("a board has only text")

    edit = upload = download = react = refuse


async def main() -> None:
    board = Board()
    async with (
        ScriptedModel(default="**Yes**, it is.") as model,
        Harness(CodexRuntime(home=model.home, cwd=model.cwd)) as agent,
        ChatConnector(board, users=["ana"]).open(agent),
    ):
        await board.answered.wait()


anyio.run(main)
