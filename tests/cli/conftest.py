from contextlib import ExitStack

import pytest
from private_daemon import private_daemon


@pytest.fixture
def start():
    """Starts daemons that last until the end of the test."""
    with ExitStack() as stack:
        yield lambda *args, **variables: stack.enter_context(private_daemon(*args, **variables))


@pytest.fixture(params=["host", *(pytest.param(kind, marks=pytest.mark.gpu) for kind in ("ipc", "vmm"))])
def kind(request):
    return request.param


@pytest.fixture
def daemon(start, kind):
    """On each kind of device in turn."""
    return start(kind)


@pytest.fixture
def host(start):
    return start("host")


@pytest.fixture(params=[pytest.param("auto", marks=pytest.mark.gpu)])
def gpu(start, request):
    return start(request.param)
