"""The `loraplex` command, forked from a process that has imported its libraries.

Importing transformers is most of a tiny model's start-up, and the tests start dozens of servers.
"""

import multiprocessing
import os
import subprocess
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["fastapi", "transformers.models.auto.tokenization_auto"])


def _run(arguments, cwd, env, log):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = ["loraplex", *arguments]
    from app.cli.main import main

    main()


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, cwd, env, log):
        self._process = _CONTEXT.Process(target=_run, args=(arguments, cwd, env, log), daemon=True)
        self._process.start()
        self.pid = self._process.pid
        self.terminate, self.kill = self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("loraplex", timeout)
        return self.returncode
