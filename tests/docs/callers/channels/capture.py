import contextlib

import numpy


class Camera:
    """Like OpenCV, it makes a new array for a frame that does not fit the given one."""

    def __init__(self, last_fits):
        self.left, self.last_fits = 3, last_fits

    def read(self, into):
        self.left -= 1
        if self.left == 0 and not self.last_fits:
            return True, numpy.ones((2, 2, 3), "u1")
        into[:] = self.left if self.left else into
        return self.left > 0, into


# However the loop ends, it sends no stale frame.
for last_fits in True, False:
    with pool.consumer("captured") as captured:
        with pool.producer("captured", (4, 4, 3)) as producer:
            with contextlib.nullcontext() if last_fits else contextlib.suppress(AssertionError):
                capture(producer, Camera(last_fits))
        assert [cell.numpy()[0, 0, 0] for cell in captured] == [2, 1]
