"""Taking turns on a GPU: the blocks during which bundles are awake."""

from gpupool._residence.blocks import Resident, put_to_sleep

__all__ = ["Resident", "put_to_sleep"]
