import numpy as np
import pytest
import torch
from torch import nn

from training.sources.selfplay import SelfPlayLoader, read_games
from training.sources.selfplay._board import Board


class Policy(nn.Module):
    def __init__(self, width=32, depth=4):
        super().__init__()
        layers = []
        for channels in [18] + [width] * (depth - 1):
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
        self.body = nn.Sequential(*layers)
        self.points, self.passing = nn.Conv2d(width, 1, 1), nn.Linear(width, 1)

    def forward(self, planes):
        features = self.body(torch.from_numpy(planes))
        return torch.cat([self.points(features).flatten(1), self.passing(features.mean((2, 3)))], 1)


def positions(game):
    board = Board(game.size)
    for color, move in zip(game.colors, game.moves, strict=True):
        yield board.planes()
        board.replay([color], [move])


@pytest.mark.long
async def test_a_small_network_predicts_the_moves_of_games_it_has_not_seen(test_data):
    games = read_games(next(test_data.rglob("alphazero_9x9_400.sgf")))
    assert len(games) == 400
    steps, threads = 1200, torch.get_num_threads()
    torch.manual_seed(0)
    model = Policy().to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 5e-3, total_steps=steps, pct_start=0.1, anneal_strategy="linear"
    )
    loader = SelfPlayLoader.from_records(games[:360], board_size=9, batch_size=32, batches=steps)
    torch.set_num_threads(1)
    try:
        async with loader:
            async for batch in loader:
                target = torch.from_numpy(batch["policy"])
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(batch["planes"]), target).backward()
                optimizer.step()
                schedule.step()
        model.eval()
        with torch.no_grad():
            hits = [
                model(np.stack([*positions(game)])).argmax(1).numpy() == game.moves
                for game in games[360:]
            ]
    finally:
        torch.set_num_threads(threads)
    assert np.concatenate(hits).mean() >= 0.40
