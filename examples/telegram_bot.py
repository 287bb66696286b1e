"""Codex in Telegram, with a session for each chat and topic. README.md says how to run it."""

import os
import signal

import anyio

from harness import load_config
from harness.connectors import ChatConnector, running
from harness.connectors.telegram import Telegram

TOKEN = os.environ.pop("TELEGRAM_TOKEN")  # Removed, so that Codex does not inherit it.
USERS = os.environ["TELEGRAM_USERS"].replace(",", " ").split()


async def main():
    telegram = Telegram(TOKEN, api=os.environ.get("TELEGRAM_API"), markdown=False)
    bot = ChatConnector(telegram, users=USERS, groups="all")
    async with load_config().make_harness() as agent, running(agent, [bot]):
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            await anext(signals)


if __name__ == "__main__":
    anyio.run(main)
