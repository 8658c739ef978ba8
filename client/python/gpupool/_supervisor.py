"""Runs a local daemon until its owner ends it or dies, however it dies, and then removes the daemon's folder.

Usage: python _supervisor.py OWNER_PID FOLDER COMMAND...
The kernel's own signal on a parent's death would come when the thread that started the daemon ends.
"""

import os
import shutil
import signal
import subprocess
import sys

_PATIENCE_S = 10


def main(owner: str, folder: str, *command: str) -> int:
    awaited = {signal.SIGTERM, signal.SIGCHLD}
    daemon = subprocess.Popen(command)
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    print(daemon.pid, flush=True)

    while daemon.poll() is None and os.getppid() == int(owner):
        received = signal.sigtimedwait(awaited, 0.5)
        if received and received.si_signo == signal.SIGTERM:
            break
    daemon.terminate()
    try:
        daemon.wait(_PATIENCE_S)
    except subprocess.TimeoutExpired:
        daemon.kill()
    shutil.rmtree(folder, ignore_errors=True)
    return daemon.wait()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
