"""Pages are run side by side, so their throwaway machines must leave each other alone."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pages import ROOT

# The pipes make the second machine start and stop its unit while the first one's unit of that name is running.
FIRST = """
systemd-run --unit=same --service-type=exec sleep infinity
echo >/pipes/started
read -r </pipes/stopped
systemctl is-active same
"""
SECOND = """
trap 'echo >/pipes/stopped' EXIT
read -r </pipes/started
systemd-run --unit=same --service-type=exec sleep infinity
cgroup=$(findmnt -rno TARGET -t cgroup2)/system.slice/same.service
test "$(<"$cgroup/cgroup.procs")" = "$(systemctl show --value --property=MainPID same)"
systemctl stop same
"""


def boot(folder, commands):
    """Gives the machine's name."""
    folder.mkdir()
    (folder / "scenario").write_text(f"#!/bin/bash -ex\n{commands}")
    (folder / "scenario").chmod(0o755)
    command = [ROOT / "tests/systemd/machine", "boot", folder, f"--bind={folder.parent}:/pipes"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as machine:
        report = machine.communicate()[0]
    assert machine.returncode == 0, report
    return f"gpupool-test-{machine.pid}"


def test_two_machines_do_not_share_units_and_leave_no_cgroup(tmp_path):
    os.mkfifo(tmp_path / "started")
    os.mkfifo(tmp_path / "stopped")
    with ThreadPoolExecutor() as threads:
        names = set(threads.map(boot, [tmp_path / "first", tmp_path / "second"], [FIRST, SECOND]))
    assert not [path for path, _, _ in os.walk("/sys/fs/cgroup") if Path(path).name in names]
