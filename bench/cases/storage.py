"""Compressed frames, rows of any length, and rows in files."""

from collections.abc import Mapping
from typing import Any

from bench.cases import replay
from bench.harness import BYTES, PEERS, SHARE, TIME, Case, Contender, Limit, Program, Ratio

GAMES = ["Pong", "Breakout", "Seaquest", "MsPacman", "SpaceInvaders"]
PLAYED = {"games": GAMES, "recorded": 10_000}
EMULATOR = ["ale-py", "opencv-python-headless"]
COMPRESSED = {"compress": ["obs"]}
TOKEN_ROWS = 20_000
VECTORS = {**replay.VECTOR, "batch_size": 256}
STACKS = {**replay.ATARI, "batch_size": 32}


def our_frames(name: str, operation: str, options: Mapping[str, Any], **params: Any) -> Contender:
    params = {"kind": "ours:Frames", "options": options, **PLAYED, **params}
    return Contender(name, Program(f"bench.storage.frames:{operation}", params, requires=EMULATOR))


def torchrl_frames(name: str, kind: str) -> Contender:
    params = {"kind": f"torchrl:{kind}", "options": {}, **PLAYED}
    requires = ["torchrl", "zstandard", *EMULATOR]
    return Contender(name, Program("bench.storage.frames:sample", params, PEERS, requires))


def token_rows(operation: str, *, padded: bool, capacity: int = TOKEN_ROWS) -> Contender:
    program = Program(f"bench.storage.tokens:{operation}", {"capacity": capacity, "padded": padded})
    return Contender("padded" if padded else "rbcore", program)


def in_files(name: str, kind: str, params: Mapping[str, Any], **where: Any) -> Contender:
    return Contender(name, Program("bench.storage.files:sample", {"kind": kind, **params}, **where))


def in_memory(params: Mapping[str, Any]) -> Contender:
    return Contender("in memory", replay.contender("rbcore", "sample", params).program)


def tokens(operation: str, title: str, **settings: Any) -> Case:
    return Case(
        name=f"storage-tokens-{operation}",
        title=title,
        ours=token_rows(operation, padded=False),
        others=[token_rows(operation, padded=True)],
        seconds=0.1,
        **settings,
    )


CASES = [
    Case(
        name="storage-frames-memory",
        title="resident bytes for each of 50k compressed Atari steps, the mean of five games",
        unit=BYTES,
        ours=our_frames("rbcore", "memory", COMPRESSED, capacity=50_000),
        others=[our_frames("uncompressed", "memory", {}, capacity=50_000)],
        targets=[Limit(700)],
        rounds=1,
        timeout=300,  # the first run plays the games
    ),
    Case(
        name="storage-frames-sample",
        title="sampling 32 compressed Atari transitions of 10k, the mean of five games",
        unit=TIME,
        ours=our_frames("rbcore", "sample", COMPRESSED),
        others=[
            our_frames("uncompressed", "sample", {}),
            torchrl_frames("TorchRL", "Frames"),
            torchrl_frames("TorchRL, tuned", "TunedFrames"),
        ],
        targets=[Ratio(1 / 5, ["uncompressed"]), Ratio(2, ["TorchRL", "TorchRL, tuned"])],
        timeout=300,
    ),
    tokens("add", "adding 64 rows of tokens to 20k", unit=TIME, targets=[Ratio(3, ["padded"])]),
    tokens("sample", "sampling 64 token rows of 20k", unit=TIME, targets=[Ratio(3, ["padded"])]),
    tokens(
        "memory",
        "resident memory of 20k token rows, as a share of the tokens' own bytes",
        unit=SHARE,
        targets=[Limit(1.1)],
        rounds=1,
    ),
    Case(
        name="storage-files-vector",
        title="sampling 256 vector rows of 1M from storage_dir, with its pages cached",
        unit=TIME,
        ours=in_files("rbcore", "ours:RowsInFiles", VECTORS),
        others=[
            in_memory(VECTORS),
            in_files(
                "TorchRL", "torchrl:RowsInFiles", VECTORS, environment=PEERS, requires=["torchrl"]
            ),
        ],
        targets=[Ratio(1 / 1.5, ["in memory"]), Ratio(3, ["TorchRL"])],
        seconds=0.1,
        timeout=180,
    ),
    Case(
        name="storage-files-atari",
        title="sampling 32 Atari transitions of 100k from storage_dir, with its pages cached",
        unit=TIME,
        ours=in_files("rbcore", "ours:StacksInFiles", STACKS),
        others=[in_memory(STACKS)],
        targets=[Ratio(1 / 1.5, ["in memory"])],
        seconds=0.1,
        timeout=180,
    ),
]
