"""Structured logging that stays silent until the application sets up `logging`."""

import logging

import structlog

_PROCESSORS: list[structlog.typing.Processor] = [
    structlog.stdlib.filter_by_level,
    structlog.processors.format_exc_info,
]


def _render(
    _logger: object, _level: str, event: structlog.typing.EventDict
) -> tuple[tuple[str], dict[str, object]]:
    # repr keeps a peer's text on one line, whatever control characters it holds.
    fields = {key: value for key, value in event.items() if key != "event"}
    text = " ".join([event["event"], *(f"{key}={value!r}" for key, value in fields.items())])
    return (text,), {"extra": {"event": event["event"], "fields": fields}}


def get_logger(module: str) -> structlog.stdlib.BoundLogger:
    """Return a logger whose records carry `event` and `fields` beside their text."""
    package = logging.getLogger(module.partition(".")[0])
    if not package.handlers:
        package.addHandler(logging.NullHandler())
    return structlog.stdlib.BoundLogger(logging.getLogger(module), [*_PROCESSORS, _render], {})
