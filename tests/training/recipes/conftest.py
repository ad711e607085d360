import logging
import signal

import pytest
import torch

from tests.training.cli.command import result_line
from training._cli.dispatch import dispatch


@pytest.fixture
def command(capsys):
    """Runs `aionet` in this process, which has torch loaded already."""

    def run(*arguments, status=0):
        actual = dispatch([*map(str, arguments)])
        output = capsys.readouterr()
        assert actual == status, output.err
        return output.err.splitlines()[-1] if status else result_line(output.out)

    threads = torch.get_num_threads()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield run
    torch.set_num_threads(threads)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    for name in ("training._recipes", "training.sources.timesplit"):
        logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture
def credentials(tmp_path, tls):
    """Each option of `aionet train` that guards a server, with a file that suits it."""
    tls.authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "cert.pem"
    )
    (tmp_path / "token").write_text("secret")
    return {"--tls-cert": tmp_path / "cert.pem", "--token-file": tmp_path / "token"}
