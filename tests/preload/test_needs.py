"""The library is loaded into the programs of any container, so it may need nothing but an old glibc."""

import re
import subprocess

from build import SHIPPED, needed

OLDEST_GLIBC = (2, 17)


def test_it_needs_only_glibc():
    besides_the_loader = {name for name in needed(SHIPPED) if not name.startswith("ld-linux")}
    assert besides_the_loader == {"libc.so.6", "libdl.so.2", "libpthread.so.0"}


def test_it_needs_nothing_newer_than_the_oldest_glibc():
    """A function that this names needs an entry in client/preload/old_glibc.cmake or old_glibc.c."""
    listing = subprocess.check_output(["readelf", "--version-info", "--dyn-syms", "--wide", SHIPPED], text=True)
    versions = re.findall(r"Name: (\S+) +Flags", listing)
    assert versions
    too_new = [
        version
        for version in versions
        if not re.fullmatch(r"GLIBC_[0-9.]+", version) or tuple(map(int, version[6:].split("."))) > OLDEST_GLIBC
    ]
    assert {version: re.findall(rf"(\w+)@{version} ", listing) for version in too_new} == {}
