"""An unmodified FFmpeg as a job. It finds the driver with dlsym, and sends frames to the GPU and back."""

import shutil
import subprocess

import pytest
from job_runner import Runner, needs_jobs
from private_daemon import MIB, PATIENCE_S, wait_until

pytestmark = [needs_jobs, pytest.mark.gpu, pytest.mark.parametrize("mode", [[], ["--pool"]], ids=["counted", "pool"])]

FFMPEG = ("ffmpeg", "-nostdin", "-v", "error")
# The width is no multiple of the pitch, so that the rows have padding on the GPU.
FRAMES = ("-f", "lavfi", "-i", "testsrc2=size=322x240:rate=5:duration=1")
ROUND_TRIP = ("-filter_hw_device", "gpu", "-vf", "format=yuv420p,hwupload,hwdownload,format=yuv420p")
CHECKSUMS = ("-f", "framemd5", "-")
LARGE_FRAME = 4096 * 4096 * 3 // 2


def plainly(*words):
    return subprocess.run([*FFMPEG, *words], capture_output=True, check=True, text=True, timeout=PATIENCE_S).stdout


@pytest.fixture(scope="module", autouse=True)
def _needs_ffmpeg():
    if not shutil.which("ffmpeg"):
        pytest.skip("ffmpeg is missing")
    if "cuda" not in plainly("-hwaccels").split():
        pytest.skip("this ffmpeg is built without CUDA")


def endless_large_frames():
    source = ("-f", "lavfi", "-i", "color=size=4096x4096")
    return (*FFMPEG, "-init_hw_device", "cuda=gpu", *source, *ROUND_TRIP, "-f", "rawvideo", "-")


@pytest.mark.parametrize("device", ["cuda=gpu:0", "cuda=gpu:1,primary_ctx=1"])
def test_frames_come_back_as_they_were(gpu, mode, device):
    command = (*FFMPEG, "-init_hw_device", device, *FRAMES, *ROUND_TRIP, *CHECKSUMS)
    expected = plainly(*FRAMES, "-vf", "format=yuv420p", *CHECKSUMS)
    assert sum(not line.startswith("#") for line in expected.splitlines()) == 5
    assert gpu.text("run", *mode, "--max-size", "64M", *command) == expected


def test_its_frames_are_counted(gpu, mode):
    # Nobody reads the frames, so it stays at the first.
    job = Runner(gpu, *mode, "--max-size", "256M", *endless_large_frames())
    wait_until(lambda: any(each["used_bytes"] >= LARGE_FRAME for each in (job.info() or {}).get("devices", [])))
    assert job.info()["devices"][0]["limit_bytes"] == 256 * MIB
    assert (gpu.figures()["leased_bytes"] >= LARGE_FRAME) == bool(mode)


def test_a_frame_above_the_limit_is_refused(gpu, mode):
    job = Runner(gpu, *mode, "--max-size", "16M", *endless_large_frames(), stdout=subprocess.DEVNULL)
    assert job.wait(PATIENCE_S) > 0
    complaints = job.finish(job.returncode)
    assert "CUDA_ERROR_OUT_OF_MEMORY" in complaints
    assert "of its limit of 16 MiB" in complaints
