"""A stand-in for Telegram's Bot API on loopback, with the published errors and limits."""

import itertools
import json
import re
import time
from contextlib import asynccontextmanager
from xml.etree import ElementTree

import anyio
from aiohttp import web

from tests.connectors.loopback import serving
from tests.watching import eventually

TOKEN = "42:not-a-real-token"
BOT = {"id": 42, "is_bot": True, "first_name": "Bot", "username": "test_bot"}
GROUP, BASIC_GROUP = -1001180035764, -354277871
SPLICE = "<splice>"
_ANONYMOUS = {"id": 1087968824, "is_bot": True, "first_name": "Group"}
_REACTIONS = "👍👎👌👀🫡💔🤔"
_TAGS = {"message", "b", "i", "u", "s", "a", "code", "pre", "blockquote"}
_ENTITY = re.compile(r"(?P<bot_command>^/\w+(@\w+)?)|(?P<mention>(?<!\w)@\w+)")


class Refusal(Exception):
    def __init__(self, code, description, **parameters):
        self.body = {"error_code": code, "description": description, "parameters": parameters}


def flood(seconds):
    return Refusal(429, f"Too Many Requests: retry after {seconds}", retry_after=seconds)


class BotApi(anyio.AsyncContextManagerMixin):
    """A chat with a positive id is a direct one. `faults(method, chat)` may raise a `Refusal`."""

    def __init__(self):
        self.sent, self.uploads, self.typed, self.answered = [], [], [], []
        self.reactions, self.files = {}, {}
        self.faults = lambda method, chat: None
        self.webhook = ""
        self.quoted = None
        """What each of the bot's messages replies to."""
        self.spliced = "null"
        """JSON that goes out in the place of each `SPLICE`, for what Python cannot encode."""
        self.updates = []
        """Those that no poll has confirmed."""
        self.update_ids = itertools.count(1000)
        self.empty_polls = 0
        self.longest_poll_s = 50
        self.upgraded = {}
        """The supergroup that each basic group has become."""
        self._ids = itertools.count(1)

    def write(self, user, text=None, topic=None, id=None, chat=GROUP, kind="message", **fields):
        """A user writes. Returns the message's id."""
        message = _message(id or next(self._ids), chat, topic) | {"from": _user(user)}
        if text:
            message |= {"text": text, "entities": _entities(text)}
        if "caption" in fields:
            message["caption_entities"] = _entities(fields["caption"])
        self.update(**{kind: message | fields})
        return message["message_id"]

    def press(self, user, message, label):
        """A user presses a button under one of the bot's messages."""
        buttons = itertools.chain(*message["reply_markup"]["inline_keyboard"])
        [data] = [button["callback_data"] for button in buttons if button["text"] == label]
        query = {"id": str(next(self._ids)), "chat_instance": "1", "data": data}
        self.update(callback_query=query | {"from": _user(user), "message": dict(message)})

    def upgrade(self, user, notices=("to", "from"), old=BASIC_GROUP, new=GROUP):
        """A basic group becomes a supergroup, with a service message in each of the two."""
        self.upgraded[old] = new
        for notice in notices:
            if notice == "to":
                self.write(user, chat=old, migrate_to_chat_id=new)
            else:
                as_group = {"from": _ANONYMOUS, "sender_chat": {"id": new, "type": "supergroup"}}
                self.write(user, chat=new, migrate_from_chat_id=old, **as_group)

    def update(self, **fields):
        self.updates.append({"update_id": next(self.update_ids), **fields})

    async def said(self, text):
        return await eventually(lambda: next((m for m in self.sent if text in m["text"]), None))

    async def reacted(self, message_id, emoji):
        await eventually(lambda: emoji in self.reactions.get(message_id, ()))

    @asynccontextmanager
    async def __asynccontextmanager__(self):
        calls = web.post("/bot{token}/{method}", self._call)
        async with serving([calls, web.get(f"/file/bot{TOKEN}/{{path}}", self._file)]) as self.url:
            yield self

    async def _file(self, request):
        data = self.files.get(request.match_info["path"])
        if callable(data):
            data = await data()
        return web.Response(body=data, status=200 if data else 404)

    async def _call(self, request):
        method, fields = request.match_info["method"], await request.post()
        try:
            if request.match_info["token"] != TOKEN:
                raise Refusal(401, "Unauthorized")
            self.faults(method, int(fields.get("chat_id", 0)))
            answer = json.dumps({"ok": True, "result": await self._result(method, fields)})
            return web.json_response(text=answer.replace(f'"{SPLICE}"', self.spliced))
        except Refusal as error:
            return web.json_response({"ok": False, **error.body}, status=error.body["error_code"])

    async def _result(self, method, fields):
        chat, topic = int(fields.get("chat_id", 0)), int(fields.get("message_thread_id", 0))
        if chat in self.upgraded and method.startswith(("send", "getChatMemberCount")):
            why = "Bad Request: group chat was upgraded to a supergroup chat"
            raise Refusal(400, why, migrate_to_chat_id=self.upgraded[chat])
        match method:
            case "getChatMemberCount":
                return 3
            case "getChatMember":
                return {"status": "member", "user": _user(int(fields["user_id"]))}
            case "getMe":
                return BOT
            case "getWebhookInfo":
                counts = {"has_custom_certificate": False, "pending_update_count": 0}
                return {"url": self.webhook, **counts}
            case "getUpdates":
                return await self._poll(fields)
            case "getFile":
                return dict.fromkeys(("file_id", "file_unique_id", "file_path"), fields["file_id"])
            case "sendMessage":
                self.sent.append(_message(next(self._ids), chat, topic) | _content(fields))
                if self.quoted:
                    self.sent[-1]["reply_to_message"] = self.quoted
                return self.sent[-1]
            case "editMessageText":
                return self._edit(chat, int(fields["message_id"]), _content(fields))
            case "sendPhoto" | "sendDocument":
                file = fields[fields[method[4:].lower()].removeprefix("attach://")]
                with file.file:
                    self.uploads.append((method, topic, file.filename, file.file.read()))
                return _message(next(self._ids), chat, topic)
            case "setMessageReaction":
                [reaction] = json.loads(fields["reaction"])
                _require(reaction["emoji"] in _REACTIONS, "REACTION_INVALID")
                self.reactions.setdefault(int(fields["message_id"]), []).append(reaction["emoji"])
            case "sendChatAction":
                self.typed.append((chat, topic, fields["action"]))
            case "answerCallbackQuery":
                self.answered.append(fields["callback_query_id"])
            case _:
                raise Refusal(404, "Not Found")
        return True

    async def _poll(self, fields):
        offset, kinds = int(fields.get("offset", 0)), set(json.loads(fields["allowed_updates"]))

        def waiting():
            self.updates = [u for u in self.updates if u["update_id"] >= offset and kinds & set(u)]
            return self.updates[:100]

        with anyio.move_on_after(min(int(fields["timeout"]), self.longest_poll_s)):
            return await eventually(waiting)
        self.empty_polls += 1
        return []

    def _edit(self, chat, id, content):
        found = [m for m in self.sent if (m["chat"]["id"], m["message_id"]) == (chat, id)]
        _require(found, "message to edit not found")
        [message] = found
        _require(message | content != message, "message is not modified")
        message |= content
        return message


def _require(condition, description):
    if not condition:
        raise Refusal(400, f"Bad Request: {description}")


def _content(fields):
    """`text` is what people see, and `html` what was sent."""
    _require(fields["parse_mode"] == "HTML", "unsupported parse_mode")
    try:
        tree = ElementTree.fromstring(f"<message>{fields['text']}</message>")
    except ElementTree.ParseError:
        raise Refusal(400, "Bad Request: can't parse entities") from None
    _require({each.tag for each in tree.iter()} <= _TAGS, "can't parse entities: unsupported tag")
    text = "".join(tree.itertext())
    _require(text.strip(), "message text is empty")
    _require(_units(text) <= 4096, "message is too long")
    markup = json.loads(fields.get("reply_markup", "null"))
    for button in itertools.chain(*(markup or {}).get("inline_keyboard", ())):
        _require(len(button["callback_data"].encode()) <= 64, "BUTTON_DATA_INVALID")
    preview = json.loads(fields.get("link_preview_options", "null"))
    content = {"text": text, "html": fields["text"], "reply_markup": markup}
    return content | {"from": BOT, "link_preview_options": preview}


def _units(text):
    return len(text.encode("utf-16-le")) // 2


def _entities(text):
    return [
        {"type": found.lastgroup, "offset": _units(text[: found.start()]), "length": len(found[0])}
        for found in _ENTITY.finditer(text)
    ]


def _user(id):
    return {"id": id, "is_bot": False, "first_name": "Test"}


def _message(id, chat, topic):
    kind = "private" if chat > 0 else "group" if chat > -(10**12) else "supergroup"
    message = {"message_id": id, "date": int(time.time()), "chat": {"id": chat, "type": kind}}
    return message | ({"message_thread_id": topic, "is_topic_message": True} if topic else {})
