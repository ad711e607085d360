"""Prioritized experience replay for `DequeBuffer`."""

import math
import os
import sys
from collections import deque
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aionet._internal import check_count
from rbcore._deque_buffer import DequeBuffer
from rbcore._objects.draws import records_in, refuse_or_warn
from rbcore._objects.masses import Masses
from rbcore._objects.store import Watcher
from rbcore.buffer import BufferedData
from rbcore.middleware._layer import Chain

__all__ = ["PriorityExperienceReplay"]

_EPSILON = 1e-5  # keeps an updated record drawable
_LARGEST_MASS = 1e290  # no sum of these overflows
_STATE_VERSION = 1
_AFTER_SIZE = ("indices", "replace", "sample_range", "ignore_insufficient")

_child_generator: np.random.Generator | None = None


class _BadPriority(ValueError, AssertionError):
    """DI-engine programs catch this as an AssertionError."""


class PriorityExperienceReplay(Watcher):
    """Draws records in proportion to `meta["priority"] ** priority_power_factor`, with repeats.

    It follows the records themselves, so those that come and go through a view, `import_data`
    or another middleware count too. The buffer calls its `push`, `sample` and `update`.

    Args:
        buffer: the buffer that will use this middleware.
        buffer_size: ignored, since the buffer knows its size.
        IS_weight: write each sampled record's importance weight to `meta["priority_IS"]`.
        priority_power_factor: alpha, which says how much priorities count.
        IS_weight_power_factor: beta at the start, the exponent of the weights.
        IS_weight_anneal_train_iter: the number of samples over which beta rises to 1.

    Raises:
        TypeError: `buffer` is not a `DequeBuffer`.
        ValueError: a factor is negative or not finite, or the number of samples is not above 0.
    """

    max_priority: float
    _masses: Masses

    def __init__(
        self,
        buffer: DequeBuffer,
        buffer_size: int | None = None,
        IS_weight: bool = True,
        priority_power_factor: float = 0.6,
        IS_weight_power_factor: float = 0.4,
        IS_weight_anneal_train_iter: int = 100_000,
    ) -> None:
        if not isinstance(buffer, DequeBuffer):
            raise TypeError(f"buffer must be a DequeBuffer, not {type(buffer).__name__}.")
        if not (0 <= priority_power_factor < math.inf and 0 <= IS_weight_power_factor < math.inf):
            raise ValueError("Both power factors must be finite and not negative.")
        if IS_weight and not IS_weight_anneal_train_iter > 0:
            raise ValueError("IS_weight_anneal_train_iter must be above 0.")
        self.buffer = buffer
        self.buffer_size = buffer.storage.maxlen
        self.IS_weight = IS_weight
        self.priority_power_factor = priority_power_factor
        self.IS_weight_power_factor = IS_weight_power_factor
        self.IS_weight_anneal_train_iter = IS_weight_anneal_train_iter
        self.delta_anneal = (1 - IS_weight_power_factor) / (IS_weight_anneal_train_iter or 1)
        self._on_clear()
        buffer.storage.watch(self)

    def __call__(self, action: str, chain: Chain, /, *args: Any, **kwargs: Any) -> Any:
        if action in ("push", "sample", "update"):
            return getattr(self, action)(chain, *args, **kwargs)
        return chain(*args, **kwargs)

    def push(self, chain: Chain, data: Any, meta: Any = None, **kwargs: Any) -> Any:
        """Push a record, whose priority is by default the largest so far.

        Args:
            chain: the next layer.
            data, meta, kwargs: as for the buffer's `push`.

        Raises:
            ValueError: `meta["priority"]` is negative, or not one finite number.
        """
        return chain(data, meta={} if meta is None else meta, **kwargs)

    def sample(self, chain: Chain, size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        """Draw one record from each of `size` equal slices of the total mass.

        Args:
            chain: the next layer.
            size, args, kwargs: as for the buffer's `sample`, without groups or windows.

        Raises:
            NotEnoughData: no record has a priority above zero.
        """
        if len(args) > len(_AFTER_SIZE):
            raise AssertionError("Prioritized sampling draws single records, not lists of them.")
        kwargs.update(zip(_AFTER_SIZE, args, strict=False))
        indices = kwargs.pop("indices", None)
        if not size or isinstance(indices, np.ndarray) or indices:
            return chain(size=size, indices=indices, **kwargs)
        size = check_count("size", size, most=sys.maxsize)
        while slots := self._draw(size, kwargs.get("sample_range")):
            # Weigh now: an inner layer may delete the records that it returns.
            ids = [self.buffer_idx[slot] for slot in slots]
            weights = dict(zip(ids, self._weights(slots), strict=True))
            try:
                result = chain(indices=ids, **kwargs)
            except KeyError:
                if all(index in self._slots for index in ids):
                    raise
                continue  # an inner layer found some of them stale
            self._write_weights(result, weights)
            return result
        refuse_or_warn(size, 0, kwargs.get("ignore_insufficient", False))
        return []

    def update(self, chain: Chain, index: str, data: Any, meta: Any, **kwargs: Any) -> None:
        """Update the record, and give it the priority in `meta`. An unknown id is skipped.

        Args:
            chain: the next layer.
            index, data, kwargs: as for the buffer's `update`.
            meta: the sampled record's meta, with its new "priority".

        Raises:
            KeyError: `meta` lacks "priority" or "priority_idx". Nothing is changed.
            ValueError: `meta` is None, or its priority is negative or not one finite number.
        """
        if meta is None:
            raise _BadPriority("A prioritized update needs a meta. Nothing was changed.")
        for key in ("priority", "priority_idx"):
            if key not in meta and index in self._slots:
                raise KeyError(f"meta lacks {key!r}: pass the sampled meta. Nothing was changed.")
        priority = self._as_priority(meta.get("priority", 0)) + _EPSILON
        if chain(index, data, meta, **kwargs) and index in self._slots:
            # The id decides: the slot in a caller's meta may be another record's by now.
            meta["priority_idx"] = self._slots[index]
            self._masses.set(self._slots[index], priority**self.priority_power_factor)
            self.max_priority = max(self.max_priority, priority)

    def state_dict(self) -> dict[str, Any]:
        """Return the running maximum, beta, and each record's mass, as plain Python values."""
        with self.buffer.storage.lock:
            masses = self._masses.sums().masses[list(self._slots.values())].tolist()
            return {
                "version": _STATE_VERSION,
                "max_priority": self.max_priority,
                "IS_weight_power_factor": self.IS_weight_power_factor,
                "masses": dict(zip(self._slots, masses, strict=True)),
            }

    def load_state_dict(self, state: Mapping[str, Any], deepcopy: bool = False) -> None:
        """Restore a `state_dict`.

        Masses go to the records with the same ids. Imported records have new ids, and are
        matched by position.

        Args:
            state: what `state_dict` returned.
            deepcopy: ignored, since the state is always copied.

        Raises:
            ValueError: the state is invalid, of another version, or of another number of records.
        """
        if state.get("version") != _STATE_VERSION:
            raise ValueError(f"The state has version {state.get('version')}, not {_STATE_VERSION}.")
        maximum, beta = self._as_priority(state["max_priority"]), state["IS_weight_power_factor"]
        masses = state["masses"]
        if not all(0 <= mass <= _LARGEST_MASS for mass in masses.values()):
            raise ValueError("The state holds a mass that is negative or not finite.")
        with self.buffer.storage.lock:
            if masses and self._slots and self._slots.keys().isdisjoint(masses):
                if len(masses) != len(self._slots):
                    raise ValueError(
                        f"The state is of {len(masses)} records, but the buffer holds "
                        f"{len(self._slots)} others. Import the records that were saved with it."
                    )
                masses = dict(zip(self._slots, masses.values(), strict=True))
            for index in self._slots.keys() & masses.keys():
                self._masses.set(self._slots[index], masses[index])
            self.max_priority, self.IS_weight_power_factor = maximum, beta

    def _check_meta(self, meta: dict[Any, Any]) -> None:
        if "priority" in meta:
            self._as_priority(meta["priority"])

    def _on_add(self, record: BufferedData) -> None:
        used = len(self._slots) + len(self._freed)
        slot = used if used < self.buffer_size else self._freed.popleft()
        priority = self._as_priority(record.meta.setdefault("priority", self.max_priority))
        record.meta["priority_idx"] = self._slots[record.index] = slot
        self.buffer_idx[slot] = record.index
        self._masses.set(slot, priority**self.priority_power_factor)

    def _on_remove(self, record: BufferedData) -> None:
        slot = self._slots.pop(record.index)
        del self.buffer_idx[slot]
        self._freed.append(slot)
        self._masses.set(slot, 0.0)

    def _on_clear(self) -> None:
        self.max_priority = 1.0
        self.buffer_idx: dict[int, str] = {}
        self._slots: dict[str, int] = {}  # oldest first
        self._freed: deque[int] = deque()
        self._masses = Masses(self.buffer_size)

    def _as_priority(self, value: Any) -> float:
        try:
            number = value.item() if hasattr(value, "item") else value
            priority = float(number) if isinstance(number, Real) else math.nan
            if 0 <= priority < math.inf and priority**self.priority_power_factor <= _LARGEST_MASS:
                return priority
        except (ValueError, RuntimeError, OverflowError):
            pass  # several values, or a huge one
        raise _BadPriority(
            f"A priority must be one finite number that is not negative, and not {value!r}. "
            "Nothing was changed."
        )

    def _draw(self, size: int, sample_range: slice | None) -> list[int]:
        """Return `size` slots, or none if nothing has any mass."""
        sums = self._masses.sums()
        positions = self.buffer._positions(sample_range)
        if self.buffer._is_whole(positions):
            return sums.find(_stratified(size, sums.total)).tolist() if sums.total else []
        records = self.buffer.storage.series.take(positions)
        slots = np.array([self._slots[record.index] for record in records], np.int64)
        slots = slots[sums.masses[slots] > 0]
        if not len(slots):
            return []
        ends = sums.masses[slots].cumsum()
        return list(map(int, slots[ends[:-1].searchsorted(_stratified(size, ends[-1]), "right")]))

    def _weights(self, slots: list[int]) -> list[float]:
        ratios = self._masses.smallest() / self._masses.sums().masses[slots]
        weights: list[float] = (ratios**self.IS_weight_power_factor).tolist()
        return weights

    def _write_weights(self, result: Any, weights: dict[str, float]) -> None:
        if self.IS_weight:
            for record in records_in(result):
                record.meta["priority_IS"] = weights[record.index]
            self.IS_weight_power_factor = min(1.0, self.IS_weight_power_factor + self.delta_anneal)


def _stratified(count: int, total: float) -> NDArray[np.float64]:
    return (np.arange(count) + _uniform(count)) * (total / count)


def _uniform(count: int) -> NDArray[np.float64]:
    # Unlike `random`, NumPy's global generator repeats its parent's numbers in a forked child.
    # `numpy.random.seed` drops its `seed_seq`, and then the user has chosen those numbers.
    if _child_generator is not None and np.random.mtrand.get_bit_generator().seed_seq is not None:
        return _child_generator.random(count)
    return np.random.random(count)


def _make_child_generator() -> None:
    global _child_generator
    _child_generator = np.random.default_rng()


os.register_at_fork(after_in_child=_make_child_generator)
