"""The buffer of independent rows."""

cimport cython

from rbcore._buffer cimport Buffer
from rbcore._schema cimport Schema
from rbcore._storage cimport RowStorage, Storage


@cython.auto_pickle(False)
cdef class ReplayBuffer(Buffer):
    """Holds the newest `capacity` rows, less those deleted. Threads may share it.

    A row is a dict of numbers, arrays and more such dicts.

    Args:
        capacity: the most rows that it holds.
        sampler: how rows are drawn; `Uniform()` by default.
        schema: each field's dtype, or its dtype and shape, as in
            `{"obs": ("float32", (4,)), "done": "bool"}`. By default the first row sets it.
        max_uses: remove a row once it has been drawn this often.
        seed: the same seed and calls give the same batches.
    """

    def __init__(self, capacity, *, sampler=None, schema=None, max_uses=None, seed=None):
        self.start("rows", capacity, sampler, schema, max_uses, seed)

    cdef Storage new_storage(self, Schema schema):
        return RowStorage(schema, self.ledger)

    def add(self, row, *, priority=None):
        """Copy one row in, and return its id.

        Raises:
            SchemaError: the row does not fit the schema.
            ValueError: the priority is negative, NaN or infinite.
        """
        return self.insert(self.read(row, priority, None, True), 0, 0, 1)

    def extend(self, columns, *, priorities=None):
        """Copy in a batch, whose fields have a leading axis of rows, and return its ids.

        It goes in whole or not at all, and raises what `add` does.
        """
        return self.insert_all(self.read(columns, priorities, None, False))
