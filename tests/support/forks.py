"""Runs a script in processes of its own, forked from one that has already imported torch.

Imports are two thirds of a tiny run. Use `launch` instead if the test is about the launcher, or
about how Python starts or exits.
"""

import multiprocessing
import os
import runpy
import sys
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.jobs import free_port
from tests.support.running import script_words

PRELOADED = ["accelerate", "matplotlib.figure", "torch._dynamo", "torch.utils.tensorboard", "tyro"]


def run_as_main(words, environment, log):
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in environment.items()})
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they usually do
    with open(log, "ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.argv = words
    runpy.run_path(words[0], run_name="__main__")


def fork(script, *flags, processes=1, succeeds=True, **environment):
    """The tiny preset, with the variables that torchrun sets. Returns all that was printed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    words = script_words(script, *flags, faulty="FAULT" in environment)
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    group |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(processes))
    with TemporaryDirectory() as folder:
        log, ranks = Path(folder, "output"), []
        try:
            for rank in map(str, range(processes)):
                own = {**group, "RANK": rank, "LOCAL_RANK": rank} if processes > 1 else {}
                arguments = (words, os.environ | own | environment, log)
                ranks.append(context.Process(target=run_as_main, args=arguments))
                ranks[-1].start()
            # As a launcher does, this ends the others once one has failed.
            while not any(codes := [rank.exitcode for rank in ranks]) and None in codes:
                living = [r.sentinel for r, code in zip(ranks, codes, strict=True) if code is None]
                assert wait(living, 600), log.read_text()
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
        output = log.read_text()
    assert any(codes) != succeeds, output
    return output
