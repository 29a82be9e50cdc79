"""Runs a job once for each signal of a list, which each time arrives at its own place. Prints the exit statuses.

    killed.py '{"recipe": ..., "arguments": ..., "signals": [[NAME, FUNCTION, CALL], ...]}'

Each run is a process of its own, forked so that torch is imported once.
"""

import json
import logging
import os
import pkgutil
import signal
import sys

import draftsmith.pipeline


def run(job, name, function, call):
    owner, _, attribute = function.rpartition(".")
    owner, calls = pkgutil.resolve_name(owner), iter(range(1, 10**6))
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


signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit it ignored
logging.basicConfig(level="INFO", format="%(message)s")
job, statuses = json.loads(sys.argv[1]), []
for place in job["signals"]:
    if not (child := os.fork()):
        run(job, *place)
        sys.exit(0)
    statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
print(json.dumps(statuses))
