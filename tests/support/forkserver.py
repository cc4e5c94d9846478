"""Imports torch once, then runs each script that it is given in a fork, to save seconds a test."""

import atexit
import gc
import importlib
import json
import os
import runpy
import signal
import sys

import torch
import torch._dynamo  # every optimizer imports it

PATIENCE_S = int(os.environ.get("FORKSERVER_PATIENCE_S", 140))

for name in os.environ.get("FORKSERVER_IMPORTS", "").split():
    importlib.import_module(name)

torch.set_num_threads(1)
atexit.register(gc.freeze)  # runs last, and spares each exit a walk through all of torch

while line := sys.stdin.readline():
    request = json.loads(line)
    if (pid := os.fork()) == 0:
        output = os.open(request["output"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        errors = os.open(request["errors"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(output, 1)
        os.dup2(errors, 2)
        # torch rebuilds its thread pool at the first use after a fork. With two GPUs, two of
        # autograd's threads may do that at once, and one then finds none and aborts.
        torch.set_num_threads(1)
        os.environ.update(request["variables"])
        os.chdir(os.path.dirname(request["script"]))
        sys.argv = [request["script"]]
        sys.orig_argv = ["python", request["script"]]
        runpy.run_path(request["script"], run_name="__main__")
        break
    # A script that hangs must not take the tests after it along.
    signal.signal(signal.SIGALRM, lambda *_, child=pid: os.kill(child, signal.SIGKILL))
    signal.alarm(PATIENCE_S)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    signal.alarm(0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
