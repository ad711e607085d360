"""What the actors of `test_actors.py` do. Each leaves its findings in a folder."""

import asyncio
import json
import os
import subprocess
import sys
import threading
import time


def note(folder, index, **facts):
    with (folder / f"{index}.jsonl").open("a") as file:
        file.write(json.dumps({"pid": os.getpid(), **facts}) + "\n")


def notes(folder, index):
    path = folder / f"{index}.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def idle(index, folder, *rest):
    note(folder, index, lengths=[len(each) for each in rest], torch="torch" in sys.modules)
    time.sleep(600)


async def finish(index, folder):
    await asyncio.sleep(0)
    print("said by", index)
    note(folder, index)


def fail(index, folder, failing):
    note(folder, index)
    if index in failing:
        threading.Thread(target=time.sleep, args=(600,)).start()
        raise KeyError(f"life {len(notes(folder, index))}")
    time.sleep(600)


def leave(index, status):
    sys.exit(status)


def start_another(index, folder):
    note(folder, index, other=subprocess.Popen(["sleep", "600"]).pid)
    time.sleep(600)


def count_threads(index, folder):
    import torch

    note(folder, index, threads=torch.get_num_threads())
