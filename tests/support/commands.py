"""`shoal serve`, run as a user runs it, and the processes that it leaves."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil

SHOAL = str(Path(sys.executable).with_name("shoal"))


@contextmanager
def served(*arguments, shoal=SHOAL, **options):
    """Yields the process, and the URL that it announced."""
    command = [shoal, "serve", *map(str, arguments), "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **pipes, **options) as process:
        try:
            output = ""
            while not (announced := re.search(r"Serving .* at (\S+)", output)):
                line = process.stdout.readline()
                assert line, output
                output += line
            yield process, announced[1]
        finally:
            process.terminate()


def alive(processes):
    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(runs, processes))
