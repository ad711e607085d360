"""The oracle of accumulation and of many ranks: a plain loop that makes each group one batch."""

import torch
from torch import nn

from tests.training import line


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)


def groups(batches, size):
    return [batches[start : start + size] for start in range(0, len(batches), size)]


def joined(batches):
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


def train(groups, *, clip=None, optimizer_of=optimizer_of):
    model = network()
    optimizer = optimizer_of(model)
    for group in groups:
        optimizer.zero_grad()
        line.step(model, joined(group))["loss"].backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model.state_dict()


def assert_near(left, right, tolerance):
    torch.testing.assert_close(dict(left), dict(right), rtol=0, atol=tolerance)
