"""Codex in Telegram, with a session for each chat and topic. README.md says how to run it."""

import logging
import os

import anyio
from aiogram import Bot, Dispatcher, F
from aiogram.client.default import DefaultBotProperties
from aiogram.client.session.aiohttp import AiohttpSession
from aiogram.client.telegram import TelegramAPIServer
from aiogram.exceptions import AiogramError, TelegramRetryAfter
from aiogram.methods import SendMessage, SetMessageReaction
from aiogram.types import ReactionTypeEmoji
from aiogram.utils.keyboard import InlineKeyboardBuilder
from aiohttp import ClientError

from harness import Route, load_config, split_text

TOKEN = os.environ.pop("TELEGRAM_TOKEN")  # Removed, so that Codex does not inherit it.
USERS = {int(user) for user in os.environ["TELEGRAM_USERS"].replace(",", " ").split()}
API = TelegramAPIServer.from_base(os.environ.get("TELEGRAM_API", "https://api.telegram.org"))
REACTIONS = {"queued": "🫡", "sent": None, "seen": "👀", "answered": "👌", "handled": None}

bot = Bot(TOKEN, AiohttpSession(api=API), DefaultBotProperties(link_preview_is_disabled=True))
dispatcher = Dispatcher()
dispatcher.message.filter(F.from_user.id.in_(USERS))
dispatcher.callback_query.filter(F.from_user.id.in_(USERS))


def session_of(message):
    topic = ""
    if message.is_topic_message:
        topic = message.message_thread_id
    return f"telegram:{message.chat.id}:{topic}"


@dispatcher.message(F.text | F.photo)
async def on_message(message, agent):
    images = []
    try:
        if message.photo:
            images.append((await bot.download(message.photo[-1])).read())
    except (AiogramError, ClientError, TimeoutError):
        await say(session_of(message), "I could not fetch that photo. Please send it again.")
        return
    await agent.submit(
        session_of(message),
        message.text or message.caption or "",
        sender=str(message.from_user.id),
        route=Route(channel="telegram"),
        message_id=f"tg{message.message_id}",  # An update that comes twice counts once.
        images=images,
        commands=not message.forward_origin,
    )


@dispatcher.message(F.document | F.voice | F.audio | F.video | F.video_note)
async def on_other_media(message):
    await say(session_of(message), "I can read only text and photos.")


@dispatcher.callback_query(F.message.date)
async def on_button(query, agent):
    """A button holds a chat command, so the harness decides who may approve."""
    receipt = await agent.submit(
        session_of(query.message), query.data, sender=str(query.from_user.id)
    )
    await query.answer(receipt.reply)


async def call(method):
    """Wait out a rate limit. Any other refusal costs this one call, and not the bot."""
    while True:
        try:
            return await bot(method)
        except TelegramRetryAfter as limit:
            await anyio.sleep(limit.retry_after)
        except AiogramError as error:
            return logging.warning("%s", error)


async def say(session, text, buttons=None):
    _, chat, topic = session.split(":")
    pieces = split_text(text, 4096)
    for number, piece in enumerate(pieces, 1):
        markup = None
        if number == len(pieces):
            markup = buttons
        await call(
            SendMessage(
                chat_id=chat, message_thread_id=topic or None, text=piece, reply_markup=markup
            )
        )


async def post_events(agent, task_status):
    async with agent.events() as events:
        task_status.started()
        async for event in events:
            if event.type in ("reply", "notice"):
                await say(event.session, event.text)
            elif event.type == "approval.requested":
                keys = InlineKeyboardBuilder()
                if not event.questions:
                    keys.button(text="Approve", callback_data=f"/approve {event.request_id}")
                keys.button(text="Deny", callback_data=f"/deny {event.request_id}")
                await say(event.session, f"{event.summary}\n{event.detail}", keys.as_markup())
            elif event.type == "receipt":
                await show_receipt(event)


async def show_receipt(event):
    ours = event.id.startswith("tg")
    emoji = REACTIONS.get(event.state, "💔")
    if ours and emoji:
        chat, reaction = event.session.split(":")[1], [ReactionTypeEmoji(emoji=emoji)]
        await call(SetMessageReaction(chat_id=chat, message_id=event.id[2:], reaction=reaction))
    if event.state in ("failed", "rejected", "dropped"):
        await say(event.session, f'"{event.preview[:60]}" {event.state}: {event.reason}')
    elif ours and event.state == "handled":
        await say(event.session, event.reply)


async def main():
    # The harness closes first, and post_events then sends the last of its events.
    async with bot, anyio.create_task_group() as tasks, load_config().make_harness() as agent:
        await tasks.start(post_events, agent)
        # One update at a time, so that a text cannot overtake a photo.
        await dispatcher.start_polling(
            bot, agent=agent, handle_as_tasks=False, close_bot_session=False
        )


if __name__ == "__main__":
    anyio.run(main)
