"""Old files are freed piece by piece, but only once nobody can read them."""

import os

import pytest

from rbcore.service._server.pacing import freeing_slowly, paced

SIZE = 40 << 20


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "old"
    with path.open("wb") as file:
        file.truncate(SIZE)
    return path


@pytest.fixture
def cuts(monkeypatch):
    sizes, cut = [], os.ftruncate
    monkeypatch.setattr(os, "ftruncate", lambda file, size: (sizes.append(size), cut(file, size)))
    return sizes


def test_a_removed_file_is_freed_in_pieces(old, cuts):
    with freeing_slowly([old, old.with_name("missing")]):
        old.unlink()
    assert cuts == [32 << 20, 16 << 20, 0]


def test_a_file_that_a_backup_is_reading_stays_whole(old):
    with old.open("rb") as backup:
        with freeing_slowly([old]):
            old.unlink()
        assert len(backup.read()) == SIZE


def test_a_file_with_another_name_stays_whole(old):
    os.link(old, old.with_name("backup"))
    with freeing_slowly([old]):
        old.unlink()
    assert old.with_name("backup").stat().st_size == SIZE


def test_a_removal_that_may_not_be_on_disk_frees_nothing(old, cuts):
    def fail_after_removing():
        with freeing_slowly([old]):
            old.unlink()
            raise OSError("the folder could not be synced")

    with pytest.raises(OSError, match="synced"):
        fail_after_removing()
    assert cuts == []


def test_a_paced_file_syncs_as_it_goes_and_holds_every_byte(tmp_path, monkeypatch):
    synced, data = [], os.urandom(1 << 20)
    monkeypatch.setattr(os, "fdatasync", lambda file: synced.append(os.fstat(file).st_size >> 20))
    with (tmp_path / "new").open("wb") as file:
        slow = paced(file)
        for _ in range(10):
            slow.write(data)
    assert synced == [4, 8]
    assert (tmp_path / "new").read_bytes() == data * 10
