"""Settings are frozen dataclasses; this reads them from TOML and `--set`, and prints them.

msgspec checks each value against its field's type and limits. Only the wording is ours.
"""

import dataclasses
import re
import tomllib
import types
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import tomli_w

from training._errors import InputError, nearest
from training._text import decoded

T = TypeVar("T")

_MAX_FILE_BYTES = 1 << 20
_SHOWN_CHARACTERS = 60  # on each side of a fault
_SECRET = re.compile("secret|token|passw|key|credential|ugi", re.IGNORECASE)
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
# What msgspec calls each limit.
_LIMITS = {"at_least": "ge", "above": "gt", "at_most": "le"}
# The limits of every number. NaN and the infinities lie outside them.
_RANGES: dict[type, dict[str, Any]] = {
    int: {"gt": -(2**63), "le": 2**63 - 1},
    float: {"ge": -1e308, "le": 1e308},
}


def setting(default: T, meaning: str, *, fixed: bool = False, **limits: float) -> T:
    """Declare a field of a recipe's `Settings`.

    The field's type may be a number, a bool, text, a `Literal`, a tuple of one type, or a union
    of those. The command refuses a value of another type, or outside the limits.

    Args:
        default: its value, unless a file or `--set` gives another.
        meaning: what `aionet config` says of it.
        fixed: whether it must stay the same when a run is resumed.
        limits: any of `at_least`, `above` and `at_most`. On a tuple they hold for each item.

    Raises:
        TypeError: a limit has another name.
    """
    if unknown := limits.keys() - _LIMITS.keys():
        raise TypeError(f"a setting has no limit {min(unknown)!r}. Use {', '.join(_LIMITS)}.")
    metadata = {"meaning": meaning, "fixed": fixed, "limits": limits}
    if isinstance(default, dict):
        return typing.cast(T, dataclasses.field(default_factory=default.copy, metadata=metadata))
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the command needs of every recipe. A recipe's own frozen dataclass extends it.

    The command checks the values of a file and of `--set`. Making one yourself checks none, and
    raises nothing for a bad value.

    Args:
        seed: seeds the network, the buffer and the environments.
        address: where the run's server listens for actors. Port 0 takes any free one.
        require_token, require_tls: refuse to start without a token, or without `--tls-cert`. A
            run that has one sets this, so that `--resume` cannot drop it by mistake.
        actors: the actor processes on this machine. `aionet act` adds more.
        max_pending_rows: the rows that an actor may run ahead of the server.
        snapshot_interval: the seconds between saves of the table "replay". With 0, it is saved
            only at the end.
    """

    seed: int = setting(0, "Seeds the network, the buffer and the environments.", at_least=0)
    address: str = setting("tcp://127.0.0.1:0", "Where the replay server listens for actors.")
    require_token: bool = setting(
        False, "Refuse to start without a token. A run that has one sets this, for --resume."
    )
    require_tls: bool = setting(
        False, "Refuse to start without --tls-cert. A run that has it sets this, for --resume."
    )
    actors: int = setting(
        2, "Actor processes on this machine; `aionet act` adds more.", at_least=0, at_most=256
    )
    max_pending_rows: int = setting(128, "Rows that an actor may run ahead.", at_least=1)
    snapshot_interval: float = setting(
        60.0, "Seconds between saves of the buffer, for --resume; 0 for no timer.", at_least=0
    )


def read_text(path: Path) -> str:
    """Read a small file, whatever byte-order mark and line endings its editor chose."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror}.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise InputError(f"{str(path)!r} is larger than 1 MiB, so it is not a settings file.")
    try:
        return decoded(data)
    except UnicodeDecodeError:
        raise InputError(f"{str(path)!r} is not UTF-8 text. Save it as UTF-8.") from None


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a settings file."""
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        shown = _faulty_line(text, str(error))
        raise InputError(f"{str(path)!r} is not valid TOML: {error}.{shown}") from None


def _faulty_line(text: str, error: str) -> str:
    """Show the line that an error names, escaped: a pasted character may look like a plain one."""
    place = re.search(r"at line (\d+), column (\d+)\)$", error)
    lines = text.split("\n")
    line = lines[int(place[1]) - 1] if place else lines[-1]
    column = int(place[2]) if place else len(line)
    if secret := _SECRET.search(line):
        name, equals, value = line[secret.end() :].partition("=")
        hidden = name + equals + _starred(value) if equals else _starred(name)
        line = line[: secret.end()] + hidden
    part = line[max(0, column - _SHOWN_CHARACTERS) : column + _SHOWN_CHARACTERS]
    if not part.strip(" \t"):
        return ""
    advice = "" if part.isascii() else " Outside text, use only plain spaces, quotes and hyphens."
    return f" The line has {part!a}.{advice}"


def _starred(text: str) -> str:
    return re.sub(r"\w", "*", text)


def apply(settings: T, values: Mapping[str, object], source: str, prefix: str = "") -> T:
    """Return `settings` with `values` checked and applied.

    Errors begin with `source`, and put `prefix` before a key. A field typed as a dict of
    settings is read from named sections, such as `[tables.replay]`.
    """
    changes = {key: _checked(settings, key, value, source, prefix) for key, value in values.items()}
    return typing.cast(T, dataclasses.replace(typing.cast(Any, settings), **changes))


def apply_assignments(settings: T, assignments: Iterable[str]) -> T:
    """Apply `key=value` texts. Values are TOML, except that text needs no quotes."""
    hints = typing.get_type_hints(type(settings))
    values = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set: {assignment!r} has no value. Write --set KEY=VALUE.")
        value = _parse_value(text)
        values[key] = text if hints.get(key) is str and not isinstance(value, str) else value
    return apply(settings, values, "--set")


def check_resumable(stored: T, wanted: T) -> None:
    """Refuse to change a setting that the stored model depends on."""
    for key, field in _fields(stored).items():
        before, after = getattr(stored, key), getattr(wanted, key)
        if field.metadata.get("fixed") and before != after:
            raise InputError(
                f"cannot resume with {key} = {after!r}: the run was started with {before!r}. "
                "Keep that value, or start a new run in another --run-dir."
            )


def as_mapping(settings: object) -> dict[str, Any]:
    """Return the settings as the plain values that TOML and JSON hold."""
    values = {key: getattr(settings, key) for key in _fields(settings)}
    return {key: list(item) if isinstance(item, tuple) else item for key, item in values.items()}


def as_toml(settings: object) -> str:
    """Return every setting as TOML, each under a comment that explains it."""
    fields = _fields(settings)
    return "\n".join(
        f"# {fields[key].metadata.get('meaning', key)}\n{tomli_w.dumps({key: value})}"
        for key, value in as_mapping(settings).items()
    )


def _fields(settings: Any) -> dict[str, dataclasses.Field[Any]]:
    """A recipe's own come before those that all have."""
    common = Settings.__dataclass_fields__ if isinstance(settings, Settings) else {}
    fields = sorted(dataclasses.fields(settings), key=lambda field: field.name in common)
    return {field.name: field for field in fields}


def _parse_value(text: str) -> object:
    try:
        document = tomllib.loads(f"value = {text}")
    except tomllib.TOMLDecodeError:
        try:
            return float(text)  # TOML refuses ".5" and "5.", which people type
        except ValueError:
            return text
    return document["value"] if len(document) == 1 else text


def _checked(settings: object, key: str, value: object, source: str, prefix: str) -> object:
    fields = _fields(settings)
    name = prefix + key
    if key not in fields:
        guess = nearest(key, fields)
        fix = f"Did you mean {guess!r}?" if guess else f"The settings are {', '.join(fields)}."
        raise InputError(f"{source}: unknown setting {name!r}. {fix}")
    hint = typing.get_type_hints(type(settings))[key]
    if typing.get_origin(hint) is dict:
        return _sections(typing.get_args(hint)[1], value, source, name)
    import msgspec  # here, so that --help does not wait for it

    # One demand at a time, so that the message can name the one that is not met.
    demands = {_describe(hint): _RANGES}
    for limit, bound in fields[key].metadata.get("limits", {}).items():
        wanted = f"{limit.replace('_', ' ')} {bound}"
        demands[wanted] = {kind: {_LIMITS[limit]: bound} for kind in _RANGES}
    for wanted, limits in demands.items():
        rules = {kind: Annotated[kind, msgspec.Meta(**limits[kind])] for kind in limits}
        try:
            converted = msgspec.convert(_whole_as_int(value), _substituted(hint, rules))
        except (msgspec.ValidationError, UnicodeError):  # An argument may not be UTF-8.
            raise InputError(f"{source}: {name} must be {wanted}, not {value!r}.") from None
    return converted


def _sections(kind: Any, sections: object, source: str, name: str) -> dict[str, object]:
    if not dataclasses.is_dataclass(kind):
        if not isinstance(sections, dict):
            raise InputError(f"{source}: {name} must be a section, [{name}], not {sections!r}.")
        return sections
    if not isinstance(sections, dict) or not all(isinstance(v, dict) for v in sections.values()):
        raise InputError(f"{source}: {name} must be named sections. Begin each with [{name}.NAME].")
    defaults = typing.cast(Any, kind)()
    return {key: apply(defaults, item, source, f"{name}.{key}.") for key, item in sections.items()}


def _whole_as_int(value: object) -> object:
    """People write 1e6 for a count. msgspec's lax mode would take "5" for one too."""
    if isinstance(value, list):
        return list(map(_whole_as_int, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _substituted(hint: Any, rules: Mapping[type, Any]) -> Any:
    """Return `hint` with `rules` in place of its types: msgspec takes no limits on a union."""
    origin = typing.get_origin(hint)
    parts = tuple(_substituted(part, rules) for part in typing.get_args(hint))
    if origin in (typing.Union, types.UnionType):
        return typing.Union[parts]  # noqa: UP007
    return origin[parts] if origin is tuple else rules.get(hint, hint)


def _describe(hint: Any) -> str:
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return " or ".join(f'"{option}"' for option in options)
    if origin is tuple:
        return f"a list in square brackets, each item {_describe(options[0])}"
    if options:
        return " or ".join(_describe(option) for option in options if option is not types.NoneType)
    return _TYPE_NAMES.get(hint, str(hint))
