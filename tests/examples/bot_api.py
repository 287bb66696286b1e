"""A stand-in for Telegram's Bot API on loopback, with the limits of the real one that matter."""

import itertools
import json
from contextlib import asynccontextmanager

import anyio
from aiohttp import web

from tests.watching import eventually

TOKEN = "42:not-a-real-token"
GROUP = -100123
_REACTIONS = "👍👎👌👀🫡💔🤔"


class BotApi(anyio.AsyncContextManagerMixin):
    def __init__(self):
        self.sent, self.toasts, self.reactions, self.files = [], [], {}, {}
        self.refusals = {}
        """By method: the error that its next call gets."""
        self._updates = []
        self._ids = itertools.count(1)

    def write(self, user, text=None, topic=None, id=None, **fields):
        """A user writes in the group. Returns the message's id."""
        message = _message(id or next(self._ids), topic) | {"from": _user(user), "text": text}
        self._update(message=message | fields)
        return message["message_id"]

    def press(self, user, message, label):
        """A user presses a button under one of the bot's messages."""
        [buttons] = message["reply_markup"]["inline_keyboard"]
        [data] = [button["callback_data"] for button in buttons if button["text"] == label]
        query = {"id": str(next(self._ids)), "chat_instance": "1", "data": data}
        self._update(callback_query=query | {"from": _user(user), "message": message})

    async def said(self, text):
        return await eventually(lambda: next((m for m in self.sent if text in m["text"]), None))

    async def reacted(self, message_id, emoji):
        await eventually(lambda: emoji in self.reactions.get(message_id, ()))

    @asynccontextmanager
    async def __asynccontextmanager__(self):
        app = web.Application()
        app.router.add_post(f"/bot{TOKEN}/{{method}}", self._call)
        app.router.add_get(f"/file/bot{TOKEN}/{{path}}", self._file)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            yield self
        finally:
            with anyio.CancelScope(shield=True):
                await runner.cleanup()

    def _update(self, **fields):
        self._updates.append({"update_id": len(self._updates), **fields})

    async def _file(self, request):
        data = self.files.get(request.match_info["path"])
        return web.Response(body=data, status=200 if data else 404)

    async def _call(self, request):
        method, fields = request.match_info["method"], await request.post()
        error = self.refusals.pop(method, None) or _complaint(method, fields)
        if error:
            return web.json_response({"ok": False, **error}, status=error["error_code"])
        return web.json_response({"ok": True, "result": await self._result(method, fields)})

    async def _result(self, method, fields):
        match method:
            case "getMe":
                return _user(42) | {"is_bot": True, "username": "test_bot"}
            case "getUpdates":
                offset = int(fields.get("offset", 0))
                with anyio.move_on_after(int(fields["timeout"])):
                    await eventually(lambda: self._updates[offset:])
                return self._updates[offset:]
            case "getFile":
                return dict.fromkeys(("file_id", "file_unique_id", "file_path"), fields["file_id"])
            case "sendMessage":
                message = _message(next(self._ids), int(fields.get("message_thread_id", 0)) or None)
                message["text"] = fields["text"]
                message["reply_markup"] = json.loads(fields.get("reply_markup", "null"))
                self.sent.append(message)
                return message
            case "setMessageReaction":
                self.reactions.setdefault(int(fields["message_id"]), []).append(_emoji(fields))
            case "answerCallbackQuery":
                self.toasts.append(fields["text"])
            case _:
                raise web.HTTPNotFound
        return True


def _complaint(method, fields):
    size = len(fields.get("text", "").encode("utf-16-le")) // 2
    faults = {
        "chat not found": int(fields.get("chat_id", GROUP)) != GROUP,
        "can't parse entities": "parse_mode" in fields,
        "message is empty or too long": method == "sendMessage" and not 0 < size <= 4096,
        "text is too long": method == "answerCallbackQuery" and size > 200,
        "REACTION_INVALID": "reaction" in fields and _emoji(fields) not in _REACTIONS,
    }
    return next(({"error_code": 400, "description": k} for k, v in faults.items() if v), None)


def _emoji(fields):
    return json.loads(fields["reaction"])[0]["emoji"]


def _user(id):
    return {"id": id, "is_bot": False, "first_name": "Test"}


def _message(id, topic):
    message = {"message_id": id, "date": 1, "chat": {"id": GROUP, "type": "supergroup"}}
    return message | ({"message_thread_id": topic, "is_topic_message": True} if topic else {})
