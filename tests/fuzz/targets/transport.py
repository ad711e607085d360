"""Every parser of the transport. An input's first byte picks one."""

from tests.fuzz.targets import dgl, frames, handshake

_PARSERS = (frames, handshake, dgl)


def check(data):
    if data:
        _PARSERS[data[0] % len(_PARSERS)].check(data[1:])


def seeds():
    for index, parser in enumerate(_PARSERS):
        for seed in parser.seeds():
            yield bytes([index]) + seed
