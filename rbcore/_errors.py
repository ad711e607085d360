"""The errors that buffers raise."""


class SchemaError(ValueError):
    """A row has the wrong fields, a wrong shape, or a value that its column cannot hold."""


class NotEnoughData(ValueError):
    """The buffer has too few rows for the batch that was asked for."""


class SnapshotError(ValueError):
    """A snapshot is cut short, damaged, from a newer release, or does not fit its buffer."""
