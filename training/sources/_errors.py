"""The error that every source raises for a file that it cannot use."""


class DataError(ValueError):
    """A file of data is damaged or of another kind, or its converter failed. `path` is the file."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(message)
        self.path = path
