MAX_NODES: int
MAX_DEPTH: int
MAX_SETUP: int

class MainLine:
    end: int
    closed: bool
    error: str | None
    error_move: int
    header: dict[str, bytes]
    colors: list[int]
    moves: list[bytes]
    visits: list[bytes]
    values: list[bytes]
    rewards: list[bytes]
    setup: list[tuple[int, int, bytes]]
    def __init__(self, data: bytes, start: int, stop_at_root: bool) -> None: ...
