"""The build backend: scikit-build-core, followed by auditwheel.

auditwheel copies in the libraries that the package loads, under names that cannot clash with another package's copy. It
then gives the wheel the oldest manylinux tag that all of its files allow.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403 (the other hooks need no change)


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, str | list[str]] | None = None,
    metadata_directory: str | None = None,
) -> str:
    with tempfile.TemporaryDirectory() as work:
        wheel = Path(work, build.build_wheel(work, config_settings, metadata_directory))
        repaired = Path(work, "repaired")
        # A sanitizer's runtime must be the one that the process has preloaded.
        options = ["--wheel-dir", str(repaired), "--lib-sdir", "/lib", "--exclude", "lib*san.so*"]
        if subprocess.run([sys.executable, "-m", "auditwheel", "repair", *options, wheel], check=False).returncode == 0:
            (wheel,) = repaired.iterdir()
        else:
            # A system that is newer than every tag, for example, must still be able to install the package.
            print(f"gpupool: {wheel.name} has no manylinux tag, and needs this system's libraries", file=sys.stderr)
        Path(wheel_directory).mkdir(parents=True, exist_ok=True)
        shutil.copy(wheel, wheel_directory)
        return wheel.name
