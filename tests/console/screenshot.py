"""Retakes docs/images/console.png: `python -m tests.console.screenshot`.

The page, the server and Codex are real. The model is scripted, and the senders are made up.
"""

import io
from pathlib import Path

import anyio
import PIL.Image

from harness import QueueSettings
from harness.testing import Pause, Say, shell
from tests.console.browser import chromium, expect, open_console, visit
from tests.gateway.clients import site
from tests.watching import codex_on

TARGET = Path(__file__).parents[2] / "docs" / "images" / "console.png"
SESSION = "web:dates"
OTHERS = {
    "telegram:-100123/topic 7": "Why was order 1042 refused?",
    "slack:ops": "Sum up today's alerts",
}
ANSWER = """`parse_date` drops the **time zone**. My plan, with the API unchanged:

```diff
-    return datetime.fromisoformat(text[:19])
+    return datetime.fromisoformat(text)
```"""


async def perform(s, page):
    (s.model.cwd / "test.sh").write_text("sleep 4; echo 1 failed, 41 passed")
    await expect(page.locator("#state")).to_have_text("Idle")
    for other, text in OTHERS.items():
        s.model.add("Done.")
        await s.http.say(text, other, wait_s=60)
    await visit(page, next(iter(OTHERS)))
    await expect(page.locator(".reply")).to_be_visible()
    await visit(page, SESSION)
    s.model.add([Pause(1), shell("sh test.sh")], [Pause(0.5), Say(ANSWER, word_delay_s=0.12)])
    await s.http.say("Fix the failing test", SESSION, sender="ana")
    await s.event("tool.started")
    await anyio.sleep(0.7)
    await s.http.say("Show me the plan first", SESSION, sender="ben")
    await anyio.sleep(1.4)
    await s.http.say("And leave the public API alone", SESSION, sender="ana")
    await expect(page.locator(".state.good")).to_have_count(3)
    await expect(page.locator("#state")).to_have_text("Idle")
    await expect(page.locator("#topic")).to_have_text("Fix the failing test")


async def main():
    async with (
        site(runtime=codex_on, queue=QueueSettings()) as s,
        chromium() as browser,
        open_console(browser, s.url, size="desktop", session=SESSION) as page,
    ):
        await perform(s, page)
        picture = PIL.Image.open(io.BytesIO(await page.screenshot()))
    TARGET.parent.mkdir(exist_ok=True)
    picture.convert("RGB").quantize(256, PIL.Image.Quantize.MAXCOVERAGE).save(TARGET, optimize=True)


if __name__ == "__main__":
    anyio.run(main)
