"""Fuzzes one target: `python -m tests.fuzz.run TARGET [libFuzzer options] CORPUS_OR_INPUT`."""

import hashlib
import importlib
import sys
import warnings
from pathlib import Path


def main():
    import atheris

    name, *arguments = sys.argv[1:]
    with atheris.instrument_imports(include=["aionet", "rbcore", "training"]):
        target = importlib.import_module(f"tests.fuzz.targets.{name}")
    corpus = Path(arguments[-1])
    if not corpus.is_file():
        corpus.mkdir(parents=True, exist_ok=True)
        for seed in target.seeds():
            (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    warnings.simplefilter("error")
    atheris.Setup([name, *arguments], target.check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
