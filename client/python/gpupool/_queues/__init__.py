"""Arrays in gpupool's memory on multiprocessing's queues, pipes and pools, and as the arguments of a process.

An array travels in the first of these ways that is possible, so sending one never fails for a reason of gpupool's:

1. As a reference to its buffer or to its version of a bundle.
2. As a reference to a pooled copy.
3. By value, in the message itself.

The daemon holds what a reference names, so the sender may exit. It is given the pipe that the message is written to,
and lets go once nobody can read from that any more.
"""

from gpupool._queues.pickler import watch_frameworks

__all__ = ["watch_frameworks"]
