import pytest

from bench import go_batches
from bench.harness import Corrupt


@pytest.mark.parametrize("source", ["training", "sgfmill + NumPy", "ready-made"])
def test_each_source_gives_true_samples(source):
    with go_batches.batches(source, 2, 3000) as run_round:
        assert run_round(0) > 0


def test_one_wrong_number_in_a_loaded_batch_is_caught(monkeypatch):
    draw = go_batches.sampler(go_batches.filled(go_batches.distinct_games(), 1, 3000))
    with go_batches.loading(2, 3000) as run_round:
        assert run_round(0) > 0
        monkeypatch.setattr(go_batches, "sampler", lambda window: lambda: batch)
        for field in range(3):
            batch = draw()
            batch[field].flat[-1] += 0.5
            with pytest.raises(Corrupt):
                run_round(0)
