"""`write` saves buffers of every kind, and `read` loads them. Both print how they then go on."""

import sys

import numpy as np
from rows import rows, steps
from talk import plain_batch, say

import rbcore

SAMPLERS = {
    "uniform": rbcore.Uniform(),
    "prioritized": rbcore.Prioritized(0.7),
    "fifo": rbcore.Fifo(),
    "lifo": rbcore.Lifo(),
}
CASES = {
    f"{kind}-{sampler}-{max_uses}": (kind, sampler, max_uses)
    for kind in ("rows", "steps", "empty")
    for sampler in SAMPLERS
    for max_uses in (None, 3)
}


def add(buffer, start, stop):
    priorities = None
    if isinstance(buffer.sampler, rbcore.Prioritized) and start % 20:
        priorities = np.arange(start, stop) % 7 + 0.5
    if isinstance(buffer, rbcore.ReplayBuffer):
        return buffer.extend(rows(start, stop), priorities=priorities)
    columns = steps(start, stop)
    return np.concatenate([buffer.extend(columns, priorities=priorities, stream=s) for s in (0, 9)])


def used_buffer(kind, sampler, max_uses):
    """One that has wrapped, and has gaps, use counts, indexes and open episodes."""
    options = {"sampler": SAMPLERS[sampler], "max_uses": max_uses, "seed": 5}
    if kind == "empty":
        return rbcore.ReplayBuffer(50, **options)
    if kind == "rows":
        buffer = rbcore.ReplayBuffer(50, **options)
    else:
        buffer = rbcore.TransitionBuffer(50, n_step=3, gamma=0.5, frame_stack=2, **options)
    ids = np.concatenate([add(buffer, start, start + 10) for start in range(0, 60, 10)])
    buffer.delete(ids[[0, -5, -12]])
    buffer.sample(8)
    if kind == "rows":
        buffer.sample_windows(2, length=2, by="episode")
    return buffer


def future_of(buffer):
    names = ("capacity", "max_uses", "stale_updates", "n_step", "gamma", "frame_stack")
    seen = {name: getattr(buffer, name, None) for name in names}
    seen |= {"size": len(buffer), "sampler": type(buffer.sampler).__name__}
    batches = [buffer.sample(8) for _ in range(3)] if len(buffer) else []
    ids = add(buffer, 60, 70)  # These take the largest priority seen, and go on with episodes.
    batches += [buffer.get(ids), buffer.sample(8, beta=1.0), buffer.sample(8, replace=False)]
    if isinstance(buffer, rbcore.ReplayBuffer):
        batches.append(buffer.sample_windows(2, length=2, by="episode", pad=True))
        batches += buffer.sample_groups(1, by="episode")
    return seen | {"batches": [plain_batch(batch) for batch in batches], "left": len(buffer)}


def write(name):
    buffer = used_buffer(*CASES[name])
    buffer.save(f"{name}.rb")
    return buffer


def read(name):
    return rbcore.load(f"{name}.rb")


say({name: future_of({"write": write, "read": read}[sys.argv[1]](name)) for name in CASES})
