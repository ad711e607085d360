"""The oracles' random calls again, over every kind of field and of storage."""

import os
import random
import tempfile

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule

import rbcore
from tests.rbcore.test_against_oracles import (
    AnyLength,
    RowMachine,
    StepMachine,
    ages,
    columns_of,
    options,
    row_of,
)

FIELDS = {
    "tokens": ("int32", (None,)),
    "graph": {"nodes": ("bfloat16", (None, 2))},
    "text": str,
    "png": bytes,
    "state": ("bfloat16", (20,)),
}
storages = {
    "on_disk": st.booleans(),
    "capacity_bytes": st.sampled_from([None, None, 1800, 3000]),
}
windows = {
    "length": st.integers(1, 3),
    "stride": st.integers(1, 3),
    "burn_in": st.integers(0, 2),
    "pad": st.booleans(),
}


def variable_bytes(row):
    text, nodes = row["text"].encode(), row["graph"]["nodes"]
    return 4 * len(row["tokens"]) + 4 * len(nodes) + len(text) + len(row["png"])


def is_blank(value):
    if isinstance(value, dict):
        return all(map(is_blank, value.values()))
    return all(map(is_blank, value)) if isinstance(value, list) else not value


class AnyData:
    """What both kinds of buffer add to their machines."""

    more_fields, folder = FIELDS, None

    def choose_storage(self, compress, on_disk, capacity_bytes):
        self.folder = tempfile.TemporaryDirectory()
        self.storage = {"compress": compress, "capacity_bytes": capacity_bytes}
        self.storage["storage_dir"] = self.folder.name if on_disk else None

    def teardown(self):
        if self.folder is not None:
            assert os.listdir(self.folder.name) == []
            self.folder.cleanup()

    def more_values(self, number):
        dice = random.Random(number)
        size = dice.choice([0, 1, 3, 40, 90])
        return {
            "tokens": AnyLength(dice.choices([number, -7], k=size)),
            "graph": {"nodes": AnyLength([[0.5, n] for n in range(dice.choice([0, 2, 9]))])},
            "text": "é\0🙂" * dice.choice([0, 1, 12]),
            "png": dice.randbytes(dice.choice([0, 5, 50])),
            "state": [number % 100] * 20,
        }

    def write(self, *arguments):
        ids = super().write(*arguments)
        self.follow_the_limit()
        return ids

    def follow_the_limit(self):
        """Only the oldest rows may give way, and only while the rest would not fit."""
        if (limit := self.storage["capacity_bytes"]) is None:
            return
        oracle = self.oracle
        before, kept = list(oracle.held), self.buffer.ids().tolist()
        sizes = [variable_bytes(record.row) for record in oracle.held.values()]
        gone = len(before) - len(kept)
        assert kept == before[gone:]
        if not self.storage["compress"]:
            assert sum(sizes[gone:]) <= limit
            assert not gone or sum(sizes[gone - 1 :]) > limit
        elif gone:
            assert sum(sizes[gone - 1 :]) + self.most_compressed(before[gone - 1]) > limit
        # Deleted rows give way too, which shows only in their neighbours.
        oracle.give_way(oracle.next_id - self.buffer._core.slots_with_data)

    @rule(ages=ages, number=st.integers(0, 99), as_ragged=st.booleans())
    def update_values(self, ages, number, as_ragged):
        if not ages:
            return
        values = [self.more_values(number + index) for index in range(len(ages))]
        columns = columns_of(values)
        if as_ragged:
            offsets = np.cumsum([0, *map(len, columns["tokens"])])
            columns["tokens"] = rbcore.Ragged(np.int32(sum(columns["tokens"], [])), offsets)  # noqa: RUF017
        self.buffer.update(self.ids(ages), columns)
        for row_id, value in zip(self.ids(ages), values, strict=True):
            if record := self.oracle.find(row_id):
                record.row |= value
        self.follow_the_limit()

    @rule(batch_size=st.integers(1, 5))
    def scan(self, batch_size):
        batches = list(self.buffer.scan(batch_size))
        assert [i for batch in batches for i in batch.ids] == list(self.oracle.held)
        for batch in batches:
            for index, row_id in enumerate(batch.ids):
                self.check_scanned(batch, index, self.oracle.held[row_id])

    @precondition(lambda self: not self.oracle.max_uses)
    @rule(**windows)
    def sample_windows(self, length, stride, burn_in, pad):
        """Every window that the oracle knows is offered, and no other."""
        expected = {}
        for ids, first_position in self.episodes():
            for start in range(len(ids)):
                window = self.unbroken(ids[start : start + length])
                is_on_stride = first_position is None or (first_position + start) % stride == 0
                if (
                    window
                    and (pad or len(window) == length)
                    and window[0] in self.oracle.drawable()
                ):
                    earlier = self.unbroken(ids[max(0, start - burn_in) : start][::-1])[::-1]
                    padded = [-1] * (burn_in - len(earlier)) + earlier + window
                    padded += [-1] * (length - len(window))
                    expected |= {window[0]: padded} if is_on_stride else {}
        if stride > 1 and any(first is None for _, first in self.episodes()):
            return
        keywords = {"length": length, "stride": stride, "burn_in": burn_in, "pad": pad}
        keywords |= {"by": self.by, "replace": False}
        with pytest.raises(rbcore.NotEnoughData):
            self.buffer.sample_windows(len(expected) + 1, **keywords)
        if not expected:
            return
        batch = self.buffer.sample_windows(len(expected), **keywords)
        assert sorted(batch.ids.tolist()) == sorted(expected.values())
        assert (batch.mask == (batch.ids != -1)).all()
        for index, row_id in np.ndenumerate(batch.ids):
            row = row_of(batch, index, burn_in + length)
            assert is_blank(row) if row_id == -1 else row == self.oracle.expected(row_id)

    def unbroken(self, ids):
        is_there = [i in self.oracle.held and self.oracle.is_whole(i) for i in ids]
        return ids[: [*is_there, False].index(False)]

    @invariant()
    def lists_its_ids_and_priorities(self):
        assert self.buffer.ids().tolist() == list(self.oracle.held)
        if self.oracle.alpha:
            whole = [i for i in self.oracle.held if self.oracle.is_whole(i)]
            expected = [self.oracle.held[i].priority for i in whole]
            assert self.buffer.priorities(whole).tolist() == pytest.approx(expected)


class AnyRows(AnyData, RowMachine):
    by = "episode"

    @initialize(
        compress=st.sampled_from([[], [], ["tokens", "text"], ["state", "graph", "png"]]),
        **storages,
        **options,
    )
    def start(self, compress, on_disk, capacity_bytes, **options):
        self.choose_storage(compress, on_disk, capacity_bytes)
        super().start(**options)

    def most_compressed(self, oldest):
        return 40 * sum(i >= oldest for i in self.oracle.held)

    def check_scanned(self, batch, index, record):
        assert row_of(batch, index) == record.row

    def episodes(self):
        """Each group's ids, and the position of the first, if no row can have gone before it."""
        groups = {}
        for row_id, record in self.oracle.written.items():
            groups.setdefault((record.owner, record.row["episode"]), []).append(row_id)
        is_whole = 0 in self.oracle.held
        return [(ids, 0 if is_whole else None) for ids in groups.values()]


class AnySteps(AnyData, StepMachine):
    by = None

    @initialize(
        compress=st.sampled_from([[], ["obs"], [("obs", "image"), "tokens", "state"]]),
        n_step=st.integers(1, 3),
        stack=st.integers(1, 3),
        width=st.sampled_from([3, 200]),
        **storages,
        **options,
    )
    def start(self, compress, on_disk, capacity_bytes, **options):
        self.choose_storage(compress, on_disk, capacity_bytes)
        super().start(**options)

    def most_compressed(self, oldest):
        return (40 + 2 * (self.width + 4)) * (self.oracle.next_id - oldest)

    def check_scanned(self, batch, index, record):
        # An episode that broke off counts as truncated.
        is_last = record.position == len(record.episode) - 1
        is_open = any(episode is record.episode for episode in self.oracle.open.values())
        truncated = is_last and not is_open and not record.row["terminated"]
        assert row_of(batch, index) == record.row | {"truncated": truncated}
        assert batch.streams[index] == record.stream[1] + (record.stream[0] << 32)

    def episodes(self):
        episodes = {id(r.episode): r.episode for r in self.oracle.written.values()}.values()
        all_ids = [[row_id for row_id, _ in episode] for episode in episodes]
        return [(ids, 0 if ids[0] in self.oracle.written else None) for ids in all_ids]


TestAnyRowsFollowTheirOracle = AnyRows.TestCase
TestAnyRowsFollowTheirOracle.settings = settings(max_examples=120, stateful_step_count=30)
TestAnyStepsFollowTheirOracle = AnySteps.TestCase
TestAnyStepsFollowTheirOracle.settings = settings(max_examples=150, stateful_step_count=30)
