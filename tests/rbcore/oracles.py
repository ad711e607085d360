"""The buffers' rules in plain Python, with no thought for speed."""

from dataclasses import dataclass, field
from itertools import takewhile

ORDERS = {
    "Fifo": lambda row_id, priority: row_id,
    "Lifo": lambda row_id, priority: -row_id,
    "MaxHeap": lambda row_id, priority: (-priority, row_id),
    "MinHeap": lambda row_id, priority: (priority, row_id),
}


@dataclass
class Record:
    row: dict
    priority: float
    uses: int = 0
    episode: list = field(default_factory=list)
    position: int = 0
    owner: int = 0
    stream: tuple = ()


class RowOracle:
    def __init__(self, capacity, sampler, max_uses):
        self.capacity, self.max_uses = capacity, max_uses
        self.alpha = getattr(sampler, "alpha", None)
        self.order = ORDERS.get(type(sampler).__name__)
        self.held = {}
        self.written = {}  # the deleted too, until they are overwritten
        self.next_id = self.stale = self.top = self.floor = 0

    def add(self, row, priority, owner=0):
        priority = (self.top or 1) if priority is None else priority
        self.top = max(self.top, priority)
        record = Record(dict(row), priority, owner=owner)
        self.held[self.next_id] = self.written[self.next_id] = record
        self.written.pop(self.next_id - self.capacity, None)
        self.held.pop(self.next_id - self.capacity, None)
        self.next_id += 1
        return self.next_id - 1

    def give_way(self, floor):
        """The rows below this id have gone for `capacity_bytes`, as if they were overwritten."""
        self.floor = max(self.floor, floor)
        self.held = {i: record for i, record in self.held.items() if i >= floor}
        self.written = {i: record for i, record in self.written.items() if i >= floor}

    def find(self, row_id):
        self.stale += row_id != -1 and row_id not in self.held  # -1 pads windows
        return self.held.get(row_id)

    def prioritize(self, row_id, priority):
        if self.find(row_id) and self.is_whole(row_id):
            self.held[row_id].priority = priority
            self.top = max(self.top, priority)

    def delete(self, row_id):
        self.stale += self.held.pop(row_id, None) is None

    def use(self, row_id):
        self.held[row_id].uses += self.max_uses is not None
        if self.held[row_id].uses == self.max_uses:
            del self.held[row_id]

    def clear(self):
        self.held, self.written, self.top = {}, {}, 0

    def is_whole(self, row_id):
        return True

    def drawable(self):
        return [
            row_id
            for row_id, record in self.held.items()
            if self.is_whole(row_id) and (self.alpha is None or record.priority > 0)
        ]

    def can_draw(self, count, replace):
        draws = (self.max_uses or count) if replace else None
        return count <= sum(draws - self.held[i].uses if draws else 1 for i in self.drawable())

    def next_in_order(self, candidates, previous):
        def rank(row_id):
            return self.order(row_id, self.written[row_id].priority)

        ordered = sorted(candidates, key=rank)
        later = [i for i in ordered if previous is not None and rank(i) > rank(previous)]
        return (later or ordered)[0]

    def runs(self, key, length, pad):
        """Map the first id of each window, or of each group if `length` is None, to all its ids."""
        groups, runs = {}, {}
        for row_id, record in self.written.items():
            groups.setdefault((record.owner, key(record.row)), []).append(row_id)
        for ids in groups.values():
            if length is None:
                found = [[i for i in ids if i in self.held]]
            else:
                spans = [ids[start : start + length] for start in range(len(ids))]
                found = [list(takewhile(self.held.__contains__, span)) for span in spans]
            runs |= {run[0]: run for run in found if run and (pad or len(run) >= (length or 1))}
        drawable = self.drawable()
        return {first: run for first, run in runs.items() if first in drawable}

    def weights(self, ids, beta):
        if self.alpha is None:
            return [1] * len(ids)
        masses = {i: self.held[i].priority ** self.alpha for i in self.drawable()}
        weights = [(len(masses) * masses[i] / sum(masses.values())) ** -beta for i in ids]
        return [weight / max(weights) for weight in weights]

    def expected(self, row_id):
        return self.held[row_id].row


class StepOracle(RowOracle):
    def __init__(self, capacity, sampler, max_uses, n_step, gamma, stack):
        super().__init__(capacity, sampler, max_uses)
        self.n_step, self.gamma, self.stack = n_step, gamma, stack
        self.open = {}

    def add(self, row, priority, stream):
        row_id = super().add(row, priority)
        episode = self.open.pop(stream, [])
        if episode and episode[-1][1]["next_obs"] != row["obs"]:
            episode = []
        record = self.held[row_id]
        record.episode, record.position, record.stream = episode, len(episode), stream
        episode.append((row_id, record.row))
        if not (row["terminated"] or row["truncated"]):
            self.open[stream] = episode
        return row_id

    def clear(self):
        super().clear()
        self.open = {}

    def is_whole(self, row_id):
        record = self.held[row_id]
        oldest_id, _ = record.episode[max(0, record.position - self.stack + 1)]
        return oldest_id >= max(self.floor, self.next_id - self.capacity)

    def expected(self, row_id):
        record = self.held[row_id]
        steps = [step for _, step in record.episode]
        frames = [steps[0]["obs"]] + [step["next_obs"] for step in steps]
        summed = steps[record.position : record.position + self.n_step]
        return {
            **{k: v for k, v in record.row.items() if k not in ("terminated", "truncated")},
            "obs": self.stacked(frames, record.position),
            "reward": sum(step["reward"] * self.gamma**k for k, step in enumerate(summed)),
            "next_obs": self.stacked(frames, record.position + len(summed)),
            "discount": 0 if summed[-1]["terminated"] else self.gamma ** len(summed),
        }

    def stacked(self, frames, newest):
        if self.stack == 1:
            return frames[newest]
        chosen = [frames[max(0, i)] for i in range(newest - self.stack + 1, newest + 1)]
        return {key: [frame[key] for frame in chosen] for key in chosen[0]}
