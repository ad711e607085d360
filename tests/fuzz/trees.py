"""Changes one value in a MessagePack tree. Changes to its bytes seldom get past the decoder."""

import copy

EDGES = [0, 1, -1, 2, 7, 9, 2**31, 2**62, 2**63 - 1, 2**63, 2**64 - 1, -(2**63)]
OTHERS = [None, True, False, 1.5, float("nan"), "", "<f8", "|b1", "<i8", "<c8", b"", [], {}, [0]]


def mutate_tree(tree, random):
    """Change a list that is not empty, in place."""
    places = list(_places(tree))
    parent, key = random.choice(places)
    value, chance = parent[key], random.random()
    if isinstance(value, bytes) and value and chance < 0.8:
        at = random.randrange(len(value))
        byte = random.choice([0, 0x7F, 0xFF, value[at] ^ 1 << random.randrange(8)])
        parent[key] = value[:at] + bytes([byte]) + value[at + 1 :]
    elif isinstance(value, int) and chance < 0.8:
        parent[key] = random.choice([*EDGES, value ^ 1, value ^ 2])
    elif chance < 0.5:
        other, other_key = random.choice(places)
        parent[key] = copy.deepcopy(other[other_key])
    else:
        parent[key] = copy.copy(random.choice(EDGES + OTHERS))


def _places(tree):
    if isinstance(tree, list | dict):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            yield from _places(tree[key])
