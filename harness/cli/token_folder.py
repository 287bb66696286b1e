"""Whether the agent could write among the tokens, and so make one or lift a limit."""

from pathlib import Path

from harness.config import Config
from harness.config.sections import ProfileSection

_REMEDY = "choose a state directory elsewhere"


def exposure(folder: Path, config: Config, *, scripted: bool) -> str | None:
    """Why tokens cannot be kept there. A scripted trial works in a folder of its own."""
    if scripted:
        return None
    for place in _writable_places(config):
        if _is_within(folder, place):
            return f"{folder} is inside {place}, where the agent may write; {_REMEDY}"
    return None


def _writable_places(config: Config) -> list[Path]:
    places = []
    for profile in (ProfileSection(), *config.profiles.values()):
        runtime = profile.runtime or config.runtime
        sandbox = profile.sandbox or config.codex.sandbox
        if runtime == "codex" and (config.codex.url or sandbox == "read-only"):
            continue
        # With a worktree, the agent writes that and not the checkout.
        if runtime != "loop" and not profile.worktree:
            places.append(_whole(Path(profile.cwd or config.folder_of(runtime) or "")))
    return places


def _is_within(folder: Path, place: Path) -> bool:
    """A link on the way counts too, since the agent could point it elsewhere."""
    folder = folder.expanduser().absolute()
    entries = [_whole(each.parent) / each.name for each in (folder, *folder.parents)]
    links = [entry for entry in entries if entry.is_symlink()]
    return any(path.is_relative_to(_whole(place)) for path in (_whole(folder), *links))


def _whole(path: Path) -> Path:
    return path.expanduser().resolve()
