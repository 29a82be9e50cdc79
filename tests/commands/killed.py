"""Runs a job once for each listed signal, which arrives at a given call of a function. Prints the exit statuses.

    killed.py '{"recipe": ..., "arguments": ..., "signals": [[NAME, FUNCTION, CALL], ...]}'

Each run is a process of its own, forked so that torch is imported once.
"""

import itertools
import json
import logging
import os
import pkgutil
import signal
import sys

import draftsmith.pipeline.run


def run(job, name, function, call):
    owner_path, _, attribute = function.rpartition(".")
    owner = pkgutil.resolve_name(owner_path)
    calls = itertools.count(1)
    original = getattr(owner, attribute)

    def signalled(*arguments, **keywords):
        if next(calls) == call:
            os.kill(os.getpid(), signal.Signals[name])
        return original(*arguments, **keywords)

    setattr(owner, attribute, signalled)
    try:
        draftsmith.train_drafter(job["recipe"], **job["arguments"])
    except KeyboardInterrupt:
        sys.exit(130)


signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs start with it ignored.
logging.basicConfig(level="INFO", format="%(message)s")
job = json.loads(sys.argv[1])
statuses = []
for name, function, call in job["signals"]:
    child = os.fork()
    if not child:
        run(job, name, function, call)
        sys.exit(0)
    statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
print(json.dumps(statuses))
