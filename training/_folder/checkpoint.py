"""The checkpoint file: what `torch.save` writes, with a SHA-256 of it as the zip comment.

torch ignores the comment, so the file opens with a plain `torch.load(weights_only=True)`.
"""

import collections
import copy
import hashlib
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import nn

from aionet._internal import replacing
from training._errors import CheckpointError, SetupError

FORMAT = 2
"""That of a checkpoint from within an epoch. Any other has format 1, which older releases read."""

_LABEL = b"aionet sha256 "
_COMMENT_SIZE = len(_LABEL) + 64
_TAG = "__aionet_type__"
_PLAIN = frozenset(
    {type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size}
)
_TENSORS = frozenset(
    {torch.Tensor, nn.Parameter, nn.UninitializedParameter, nn.UninitializedBuffer}
)


def write_checkpoint(path: str | os.PathLike[str], contents: Mapping[str, Any]) -> None:
    """Replace `path` with a checkpoint of `contents`, or leave it as it was.

    Raises:
        SetupError: a value could not be loaded again without running pickled code.
        OSError: the file could not be written.
    """
    packed = {key: _pack(value, key) for key, value in contents.items()}
    with replacing(Path(path)) as file:
        try:
            torch.save({**packed, "format": FORMAT if "bookmark" in packed else 1}, file)
        except RuntimeError as error:
            # After a failed write, torch fails again as it closes the archive.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
        file.seek(-2, os.SEEK_END)  # A zip file ends with the length of its comment.
        file.write(struct.pack("<H", _COMMENT_SIZE))
        file.write(_comment(file, file.tell()))


def check_saveable(value: Any, where: str) -> None:
    """Raise the `SetupError` that `write_checkpoint` would."""
    _pack(value, where)


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return what `write_checkpoint` was given, with its tensors on the CPU.

    Raises:
        CheckpointError: the file is missing, damaged, or of a newer format.
    """
    name = repr(os.fspath(path))
    try:
        with open(path, "rb") as file:
            size = max(0, file.seek(0, os.SEEK_END) - _COMMENT_SIZE)
            if _comment(file, size) != file.read():
                raise CheckpointError(
                    f"checkpoint {name} is damaged, or aionet did not write it: its checksum "
                    "does not match. Copy another of the run's checkpoints over it."
                )
            file.seek(0)
            packed = torch.load(file, map_location="cpu", weights_only=True)
    except OSError as error:
        raise CheckpointError(f"cannot read checkpoint {name}: {error.strerror}.") from error
    if packed["format"] > FORMAT:
        raise CheckpointError(
            f"checkpoint {name} has format {packed['format']}, and this version of aionet reads "
            f"up to {FORMAT}. Upgrade aionet-rl."
        )
    return {key: _unpack(value) for key, value in packed.items()}


def _comment(file: BinaryIO, size: int) -> bytes:
    """Return the comment that vouches for the first `size` bytes, and stand after them."""
    digest = hashlib.sha256()
    file.seek(0)
    while block := file.read(min(1 << 20, size - file.tell())):
        digest.update(block)
    return _LABEL + digest.hexdigest().encode()


def _pack(value: Any, where: str, *, is_in_module: bool = False) -> Any:
    """Return `value` in types that `weights_only=True` accepts."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, torch.Tensor):
        if type(value) in _TENSORS or type(value) in torch.serialization.get_safe_globals():
            return value
        # A module copies what it loads into its own tensors, which keep their class.
        if is_in_module and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            return value.as_subclass(torch.Tensor)
    if isinstance(value, Mapping):
        items = {
            _pack_key(k, where): _pack(
                v, f"{where}[{k!r}]", is_in_module=hasattr(value, "_metadata")
            )
            for k, v in value.items()
        }
        return _like(value, items)
    if isinstance(value, list | tuple):
        parts = [_pack(part, f"{where}[{index}]") for index, part in enumerate(value)]
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, set):
        return {_pack_key(part, where) for part in value}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUmM":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        data = _as_tensor(value.tobytes())
        return {_TAG: kind, "dtype": value.dtype.str, "shape": value.shape, "data": data}
    if isinstance(value, bytes):
        return {_TAG: "bytes", "data": _as_tensor(value)}
    raise SetupError(
        f"a checkpoint cannot hold {where}, which is a {type(value).__name__}. Use tensors, "
        "NumPy arrays, numbers, strings, and dicts and lists of those."
    )


def _pack_key(key: Any, where: str) -> Any:
    if isinstance(key, tuple):
        return tuple(_pack_key(part, where) for part in key)
    plain = key.item() if isinstance(key, np.generic) else key
    if type(plain) not in _PLAIN:
        raise SetupError(f"a checkpoint cannot hold the key {key!r} in {where}. Use a string.")
    return plain


def _unpack(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_unpack, value))
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return _like(value, {key: _unpack(part) for key, part in value.items()})
    data = value["data"].numpy()
    if value[_TAG] == "bytes":
        return data.tobytes()
    array = np.ndarray(value["shape"], value["dtype"], buffer=data)
    return array if value[_TAG] == "array" else array[()]


def _like(original: Mapping[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    # A module's state carries its layers' versions as an attribute, and MultiStepLR has a Counter.
    if type(original) is collections.OrderedDict:
        result = copy.copy(original)
        result.clear()
        result.update(items)
        return result
    return collections.Counter(items) if type(original) is collections.Counter else items


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())
