import pytest

from tools.releases import RELEASES, WORKING_TREE, BuildError, build_release


@pytest.fixture(scope="session", params=RELEASES)
def old(request):
    try:
        return build_release(request.param)
    except BuildError as error:
        pytest.exit(str(error), returncode=1)


@pytest.fixture(params=["old client, new server", "new client, old server"])
def sides(request, old):
    """The client's build and the server's."""
    return (old, WORKING_TREE) if request.param.startswith("old") else (WORKING_TREE, old)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Every process starts in an empty folder, where no package can be picked up."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("AIONET_TOKEN", raising=False)
