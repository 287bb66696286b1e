"""What a provider does beyond the steps of a script: headers, hosted tools and drawing."""

import base64

import h11

from harness.testing import ScriptedModel
from harness.testing.model import Exchange


def configure(model, old, new):
    path = model.home / "config.toml"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def send_headers(monkeypatch, headers):
    async def head(exchange, status, content_type):
        fields = {"content-type": content_type, "connection": "close", **headers}
        await exchange._send(h11.Response(status_code=status, headers=list(fields.items())))

    monkeypatch.setattr(Exchange, "_head", head)


def host_tools(monkeypatch):
    """A `Call` then stands for a tool that the provider has run itself."""

    async def call(_, exchange, step):
        item = {"type": step.name, "id": "hosted", "status": "completed", **step.arguments}
        await exchange.event("response.output_item.added", item=item)
        await exchange.event("response.output_item.done", item=item)

    monkeypatch.setattr(ScriptedModel, "_call", call)


def draw(monkeypatch, model, image):
    """Answer Codex's request for an image, which a scripted model would refuse."""

    async def answer(exchange, _):
        body = {"created": 1, "data": [{"b64_json": base64.b64encode(image).decode()}]}
        await exchange.reply(200, body)

    monkeypatch.setattr(Exchange, "fail", answer)
    # Codex offers its image tool only to a provider that looks like OpenAI's.
    header = 'http_headers = {"x-openai-actor-authorization" = "scripted"}'
    configure(model, 'name = "local"', f'name = "local"\n{header}')
