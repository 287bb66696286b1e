"""Finds the input that an interrupt has left in the history without an echo.

Codex adds a message to the history, and then echoes it. A turn that has not ended 100 ms after its
interrupt is cut off wherever it stands, which on a busy machine can be between the two. No request
then shows the message, and later prompts hold it. Only the thread's rollout tells.
"""

from collections.abc import Mapping
from pathlib import Path

import anyio

from harness.runtimes.codex import rollouts


async def perhaps_entered(
    home: str | None, thread: str, turn_id: str, sent: Mapping[str, set[str]]
) -> list[str]:
    """For a local Codex. A rollout has no delivery's id, so an earlier twin can raise a doubt."""
    if not (home and sent):
        return []
    try:
        stored = await anyio.to_thread.run_sync(rollouts.input_of, Path(home), thread, turn_id)
    except OSError:
        return list(sent)
    return [id for id, texts in sent.items() if stored and texts <= stored]
