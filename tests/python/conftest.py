import contextlib
import ctypes
import os
import signal

import gpupool
import pytest
from support import BUILD, TURN_SIZE, Driver


@pytest.fixture(scope="session", autouse=True)
def fake_folder(tmp_path_factory):
    """Every process of the tests has the fake's GPUs or none, and none can find a daemon that is not theirs."""
    folder = tmp_path_factory.mktemp("fake")
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ["GPUPOOL_SOCKET"] = str(folder / "no-daemon")
    cache = BUILD / "CMakeCache.txt"
    if not (BUILD / "fakecuda/libcuda.so.1").exists() or "GPUPOOL_SANITIZE:STRING=thread" in cache.read_text():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return None
    os.environ |= {"LD_LIBRARY_PATH": str(BUILD / "fakecuda"), "FAKECUDA_DIR": str(folder)}
    return folder


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_is_not_ignored():
    """A script that starts the tests with `&` makes them ignore SIGINT, and their children would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def fake(fake_folder):
    if fake_folder is None:
        pytest.skip(f"{BUILD} has no fake driver, or one that needs ThreadSanitizer")
    return Driver(ctypes.CDLL(str(BUILD / "fakecuda/libcuda.so.1")))


@pytest.fixture(autouse=True)
def no_misuse_of_the_driver(fake_folder):
    yield
    if fake_folder and (misuse := fake_folder / "misuse").exists():
        report = misuse.read_text()
        misuse.write_text("")
        assert not report


@pytest.fixture
def daemon():
    with gpupool.local_daemon(max_size="1GiB") as started:
        yield started


@pytest.fixture
def pool(daemon):
    with gpupool.connect() as connected:
        yield connected


@pytest.fixture(params=["host", "cuda:0"])
def device(request):
    if request.param != "host":
        request.getfixturevalue("fake")
    return request.param


@pytest.fixture
def small_gpu(fake, tmp_path):
    """Starts a daemon whose GPUs each hold two bundles of TURN_SIZE, and gives a context."""
    with contextlib.ExitStack() as stack:

        def start(switch_after="1s"):
            config = tmp_path / "gpupool.conf"
            config.write_text(
                f"[daemon]\nswitch_after = {switch_after}\n[device host]\nmax_size = 1GiB\n"
                f"[device gpus]\nmax_size = {2 * TURN_SIZE}\n"
            )
            start.daemon = stack.enter_context(gpupool.local_daemon(config=config))
            return stack.enter_context(gpupool.connect())

        yield start
