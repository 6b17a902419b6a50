"""The memory of a command together with its workers, which may end before it does."""

import contextlib
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil


def run_watched(command, environment):
    """Run a command. Give the result, and the most bytes that its processes held at once."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process, peak = psutil.Popen(command, env=environment, **pipes), 0
    with ThreadPoolExecutor(1) as pool:
        printed = pool.submit(process.communicate)
        while not printed.done():
            with contextlib.suppress(psutil.Error):
                family = process, *process.children(recursive=True)
                peak = max(peak, sum(each.memory_info().rss for each in family))
            time.sleep(0.1)
    return subprocess.CompletedProcess(command, process.returncode, *printed.result()), peak
