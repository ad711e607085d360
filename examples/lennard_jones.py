"""Learn the energies and forces of small argon clusters under the Lennard-Jones potential.

    python examples/lennard_jones.py [RUN_DIR]

The network predicts only an energy. The forces are its gradient, so evaluation needs autograd.
With RUN_DIR, an interrupted run goes on where it left off.
"""

import argparse
import asyncio
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import training

EPSILON = 0.0104  # eV
SIGMA = 3.4  # Å
EPOCHS = 20


def distances(positions: Tensor) -> Tensor:
    """From (clusters, atoms, 3) to (clusters, pairs)."""
    i, j = torch.triu_indices(positions.shape[1], positions.shape[1], offset=1)
    return (positions[:, i] - positions[:, j]).square().sum(dim=-1).sqrt()


def lennard_jones(positions: Tensor) -> Tensor:
    attraction = (SIGMA / distances(positions)) ** 6
    return 4 * EPSILON * (attraction**2 - attraction).sum(dim=1)


def energy_and_forces(
    potential: Callable[[Tensor], Tensor], positions: Tensor, *, train: bool = False
) -> tuple[Tensor, Tensor]:
    positions = positions.detach().requires_grad_()
    energy = potential(positions)
    (gradient,) = torch.autograd.grad(energy.sum(), positions, create_graph=train)
    return energy, -gradient


def clusters(count: int) -> TensorDataset:
    """Shaken cubes of eight atoms, without those in which two atoms all but collide."""
    cube = torch.cartesian_prod(*[torch.tensor([0.0, 1.12 * SIGMA])] * 3)
    positions = cube + 0.08 * SIGMA * torch.randn(10 * count, 8, 3)
    positions = positions[distances(positions).amin(dim=1) > 0.9 * SIGMA][:count]
    energy, forces = energy_and_forces(lennard_jones, positions)
    return TensorDataset(positions, energy.detach(), forces)


class PairNetwork(nn.Module):
    """Sums a learnt function of each distance, so moving or turning a cluster changes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.linspace(0.8, 2.4, 16))
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 1))

    def forward(self, positions: Tensor) -> Tensor:
        offsets = distances(positions).unsqueeze(-1) / SIGMA - self.centres
        pair_energies: Tensor = self.layers(torch.exp(-((offsets / 0.15) ** 2)))
        return EPSILON * pair_energies.sum(dim=(1, 2))


def step(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    positions, true_energy, true_forces = batch
    energy, forces = energy_and_forces(model, positions, train=model.training)
    energy_loss = ((energy - true_energy) / EPSILON).square().mean()
    force_loss = ((forces - true_forces) * SIGMA / EPSILON).square().mean()
    return {
        "loss": 0.1 * energy_loss + force_loss,
        "energy": energy,
        "true_energy": true_energy,
        "forces": forces,
        "true_forces": true_forces,
    }


async def main(run_dir: str | None) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The steps are too small to share.
    train, valid = clusters(1024), clusters(256)
    model = PairNetwork()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    recorder = training.ErrorRecorder(
        [
            training.RMSE("Energy", "energy", "true_energy", unit="meV", scale=1000),
            training.RMSE("Force", "forces", "true_forces", unit="meV/Å", scale=1000),
            training.Mean("TotalLoss", "loss"),
        ]
    )
    runner = training.EpochRunner(
        training.Trainer(model, optimizer, step, scheduler=scheduler, eval_grad=True),
        {"trainset": DataLoader(train, 32, shuffle=True), "validset": DataLoader(valid, 100)},
        recorder,
        epochs=EPOCHS,
        best=("validset", "TotalLoss"),
        run_dir=run_dir,
        resume=run_dir is not None,
    )
    last = (await runner.run()).history[-1]

    zero_force = 1000 * valid.tensors[2].square().sum(dim=-1).mean().sqrt()
    print(f"Validation energy RMSE: {last['validset_Energy_RMSE']:.3f} meV")
    print(f"Validation force RMSE: {last['validset_Force_RMSE']:.3f} meV/Å")
    print(f"Predicting zero force: {zero_force:.3f} meV/Å")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Learn Lennard-Jones energies and forces.")
    parser.add_argument("run_dir", nargs="?", help="a folder for the curve and the checkpoints")
    try:
        asyncio.run(main(parser.parse_args().run_dir))
    except KeyboardInterrupt:  # The runner has said what is saved.
        sys.exit(130)
