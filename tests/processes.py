"""Processes that have not imported this package, forked from one that has imported torch and SB3 for all of them."""

import contextlib
import io
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor


@contextlib.contextmanager
def new_process(**environment):
    """Yield `call(function, *args)`, which runs the function in one new process with these environment variables."""
    can_fork = "forkserver" in multiprocessing.get_all_start_methods()
    context = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    context.set_forkserver_preload(["torch", "stable_baselines3", "sb3_contrib"])
    with ProcessPoolExecutor(1, context, _prepare, (environment,)) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


def run_script(script, folder=None, **environment):
    """What the script prints in a new process. That works in `folder`, and looks there first for modules."""
    with new_process(**environment) as call:
        return call(_printed_by, script, folder)


def _prepare(environment):
    import torch

    os.environ.update(environment)
    torch.set_num_threads(1)


def _printed_by(script, folder):
    assert "sb3_stateful" not in sys.modules
    if folder is not None:
        os.chdir(folder)
        sys.path.insert(0, str(folder))
        sys.dont_write_bytecode = True  # Bytecode would hide an edit that keeps a file's size and second.
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(script, {"__name__": "__main__"})
    return printed.getvalue().strip()
