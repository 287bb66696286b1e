"""What every command writes: text that is safe in a terminal, and the log on standard error.

A log record may quote a session's key or Codex's own words. So each format spells out what a
terminal would obey, and lets no text begin a line that could pass for another record.
"""

import inspect
import json
import logging
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from enum import StrEnum
from functools import wraps
from typing import Annotated, Any

import typer

# Control characters but tab and line feed, the marks that reorder a line, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_IDS = ("session", "run", "message_id")


def plain(text: str) -> str:
    """Spell out, as `\\x1b`, whatever a terminal would obey, so that nothing can hide."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


class Level(StrEnum):
    """The values of `--log-level`."""

    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class Format(StrEnum):
    """The values of `--log-format`."""

    TEXT = "text"
    JSON = "json"


class TextFormatter(logging.Formatter):
    """A line for each record. A traceback follows it, indented."""

    def format(self, record: logging.LogRecord) -> str:
        message = "\\n".join(plain(record.getMessage()).splitlines())
        lines = [f"{_time(record)} {record.levelname} {message}"]
        if record.exc_info:
            traceback = plain(self.formatException(record.exc_info))
            lines += [f"    {line}" for line in traceback.splitlines()]
        return "\n".join(lines)


class JsonFormatter(logging.Formatter):
    """A JSON object for each record, in printable ASCII, and always with the same keys."""

    def format(self, record: logging.LogRecord) -> str:
        exception = None
        if record.exc_info:
            exception = self.formatException(record.exc_info)
        fields = {
            "time": _time(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "exception": exception,
        }
        ids = {name: getattr(record, name, None) for name in _IDS}
        return json.dumps(fields | ids, default=str)


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")


def _to_stderr(text: str) -> None:
    # Looked up each time, since the demo's live display puts its own in place for a while.
    print(text, file=sys.stderr, flush=True)


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.write: Callable[[str], None] = _to_stderr

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.write(self.format(record))
        except Exception:
            self.handleError(record)


_FORMATTERS = {Format.TEXT: TextFormatter(), Format.JSON: JsonFormatter()}
_handler = _Handler()


def start_logging(level: Level, format: Format) -> None:
    """The handler stands at the root, so that the web server's warnings come in the same format.

    Only `midturn` gets the level: other libraries' debug records can hold a URL or a key.
    """
    _handler.setFormatter(_FORMATTERS[format])
    _handler.setLevel(level.name)
    logging.getLogger().addHandler(_handler)
    logging.getLogger("midturn").setLevel(level.name)


@contextmanager
def logs_diverted(write: Callable[[str], None]) -> Iterator[None]:
    """Give each record to `write`, for a command that draws on the terminal itself."""
    _handler.write = write
    try:
        yield
    finally:
        _handler.write = _to_stderr


def with_logging(
    command: Callable[..., None], *, default_level: Level, reads_variables: bool
) -> Callable[..., None]:
    """Give a command the two flags, and start logging before it runs."""

    def flag(name: str, default: StrEnum, text: str) -> inspect.Parameter:
        variable = None
        if reads_variables:
            variable = f"MIDTURN_{name.upper()}"
        option = typer.Option(
            help=text, envvar=variable, case_sensitive=False, rich_help_panel="Logging"
        )
        return inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=default,
            annotation=Annotated[type(default), option],
        )

    parameters = [
        *inspect.signature(command).parameters.values(),
        flag("log_level", default_level, "The least that is logged, on stderr."),
        flag("log_format", Format.TEXT, "The form of a log line."),
    ]

    @wraps(command)
    def logged(*, log_level: Level, log_format: Format, **values: Any) -> None:
        start_logging(log_level, log_format)
        command(**values)

    return declare_flags(logged, parameters)


def declare_flags(
    wrapper: Callable[..., None], parameters: Sequence[inspect.Parameter]
) -> Callable[..., None]:
    """Give `wrapper` these `parameters`, since Typer finds a command's flags in its signature."""
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper
