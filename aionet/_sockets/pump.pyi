from collections.abc import Callable

from aionet._session.inbox import Inbox
from aionet._session.outbox import Outbox
from aionet._session.parser import FrameParser
from aionet._sockets.link import Link

class Pump:
    def __init__(
        self,
        link: Link,
        outbox: Outbox,
        parser: FrameParser,
        inbox: Inbox,
        *,
        on_input: Callable[[], None],
        on_control: Callable[[bytes], None],
        on_output: Callable[[bool], None] | None,
        on_break: Callable[[str], None],
        on_violation: Callable[[str], None],
    ) -> None: ...
    def write(self) -> None: ...
    def close(self) -> None: ...
