"""The ways in which a contender can end without a figure."""


class Failure(Exception):
    """A contender has no figure. `status` is what the report shows in its place."""

    status: str


class NotMeasured(Failure):
    """The contender cannot run here: it is not installed, or it was left out."""

    status = "not measured"


class Corrupt(Failure):
    """What came out differs from what went in."""

    status = "corrupt data"


class Crashed(Failure):
    """The contender raised an exception, or its process died."""

    status = "crashed"


class Hung(Failure):
    """The contender did not answer in time."""

    status = "hung"


BY_STATUS = {kind.status: kind for kind in (NotMeasured, Corrupt, Crashed, Hung)}
