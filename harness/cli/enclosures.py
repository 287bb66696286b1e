"""The files that `/file` has set aside for the next message of `midturn chat`."""

import os
from pathlib import Path
from typing import Any

from harness.errors import ConfigError

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp")


class Enclosures:
    def __init__(self) -> None:
        self.paths: list[Path] = []

    def add(self, typed: str) -> None:
        """Raises `ConfigError`. A terminal quotes the path of a file that is dropped on it."""
        for spelling in (typed, typed.strip("'\""), typed.replace("\\ ", " ")):
            if os.path.isfile(_expanded(spelling)):
                self.paths.append(Path(_expanded(spelling)))
                return
        raise ConfigError(f"there is no file {typed!r:.200}")

    def take(self) -> dict[str, Any]:
        """As arguments of `submit`. The model sees an image, and is told where a file is."""
        paths, self.paths = self.paths, []
        images = [path for path in paths if path.suffix.lower() in _IMAGE_SUFFIXES]
        return {"images": images, "files": [path for path in paths if path not in images]}


def _expanded(path: str) -> str:
    if path.startswith("~/"):
        return os.path.expanduser(path)
    return path
