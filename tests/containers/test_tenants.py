"""What containers of one tenant, and of different tenants, can do."""

import subprocess

import images
from job_runner import OUT_OF_MEMORY, SUCCESS
from private_daemon import CTL, MIB, wait_until

NOBODY = 65534


def test_root_containers_of_different_tenants_see_nothing_of_each_other(podman, daemon):
    holder = podman.start("vision", images.current, "cli-holder", "secret-client", "0", "alloc", "1")
    job = podman.start("vision", images.current, "gpupoolctl", "run", "--label", "secret-job", "cli-allocator")
    vision, speech = (podman.start(tenant, images.current, "sh") for tenant in ("vision", "speech"))
    assert holder.line() == "ready"
    assert job.allocate(MIB) == SUCCESS
    vision.do("gpupoolctl load /bin/busybox --name secret-bundle --device cuda:0")
    podman.start("vision", images.current, "gpupoolctl", "send", "secret-channel", "--shape=1", "--no-wait")
    wait_until(lambda: "secret-channel" in vision.do("gpupoolctl ls"))
    ticket = vision.do("example-ticket send cuda:0 secret-message")

    listings = "gpupoolctl ls && gpupoolctl clients && gpupoolctl stats"
    own, others = vision.do(listings), speech.do(listings)
    for name in ("secret-bundle", "secret-channel", "secret-client", "secret-job", "vision"):
        assert name in own
        assert name not in others
    for name in ("secret-bundle", "'~vision/secret-bundle'"):
        assert "secret-bundle" in speech.do(f"gpupoolctl save {name} /copy", status=1)
        assert "secret-bundle" in speech.do(f"gpupoolctl rm {name}", status=1)
    assert "secret-message" not in speech.do(f"example-ticket receive {ticket}", status=1)
    assert "no job of yours" in speech.do("gpupoolctl limit secret-job 1GiB", status=1)
    speech.do("gpupoolctl release --tickets")

    assert vision.do(f"example-ticket receive {ticket}") == "secret-message"
    vision.do("gpupoolctl save secret-bundle /copy && gpupoolctl rm secret-bundle")


def test_containers_of_one_tenant_share_a_bundle_whatever_their_uids(podman):
    writer = podman.start("vision", images.current, "sh")
    reader = podman.start("vision", images.current, "sh", options=["--user=4321", "--read-only"])
    writer.do("echo weights >/data && gpupoolctl load /data --name model --device cuda:0")
    tag = reader.do("gpupoolctl ls --names model")
    assert reader.do(f"gpupoolctl cat model {tag} | cat") == "weights"
    reader.do("gpupoolctl rm model")


def test_a_container_without_the_right_mount_is_told_what_it_lacks(podman, daemon):
    send = ("example-ticket", "send", "host", "hello")
    assert "a container needs a tenant" in podman.run("", images.current, *send, status=1).stderr
    options = ["--user=4321", f"--volume={daemon.folder}/vision:/run/gpupool:ro"]
    assert "gpupool.sock.d/mount" in podman.run("", images.current, *send, options=options, status=1).stderr


def test_a_limit_holds_for_the_pools_memory_across_containers(podman):
    take = ("cli-holder", "taker", "0", "alloc", str(40 * MIB))
    first = podman.start("small", images.current, *take)
    assert first.line() == "ready"
    refusal = podman.run("small", images.current, *take, status=1).stderr
    assert "64 MiB" in refusal and "free some" in refusal
    first.finish()
    assert "ask for less" in podman.run("small", images.current, *take[:-1], str(80 * MIB), status=1).stderr
    assert podman.run("small", images.current, *take).stdout == "ready\n"


def test_a_limit_holds_for_unchanged_programs_across_containers(podman, daemon):
    first = podman.start("small.limited", images.service, options=["--name=first", "--hostname=one", "--read-only"])
    second = podman.start("small.limited", images.service, options=["--hostname=two"])
    assert first.allocate(40 * MIB) == SUCCESS
    assert second.allocate(40 * MIB) == OUT_OF_MEMORY
    assert second.allocate(10 * MIB) == SUCCESS

    # What `podman exec` starts is in the container's job, also without any variable but the driver's.
    driver = (f"LD_LIBRARY_PATH=/{images.DRIVER}", "FAKECUDA_DIR=/gpu")
    guest = podman.attach("exec", "--interactive", "first", "/bin/env", "-i", *driver, "/bin/cli-allocator")
    assert guest.allocate(40 * MIB) == OUT_OF_MEMORY
    assert guest.allocate(4 * MIB) == SUCCESS
    used = {job["label"]: job["devices"][0]["used_bytes"] for job in daemon.json("clients")["jobs"]}
    assert used == {"one": 44 * MIB, "two": 10 * MIB}

    guest.finish()
    assert first.finish() == ""
    wait_until(lambda: second.allocate(40 * MIB) == SUCCESS)


def test_two_tenants_containers_of_one_host_name_can_be_told_apart(podman, daemon):
    for tenant in ("vision", "speech"):
        program = podman.start(f"{tenant}.limited", images.service, options=["--hostname=server-0"])
        assert program.allocate(MIB) == SUCCESS
    jobs = [job for job in daemon.json("clients")["jobs"] if job["label"] == "server-0"]
    assert len(jobs) == 2
    for job in jobs:
        assert daemon.json("limit", job["id"], "8MiB")["user"] == job["user"]


def test_only_the_limited_device_counts_the_images_programs(podman):
    assert podman.run("small", images.service, stdin=f"{100 * MIB}\n").stdout == f"{SUCCESS}\n"


def test_run_makes_a_job_of_its_own_in_a_limited_container(podman):
    job = podman.start("small.limited", images.current, "gpupoolctl", "run", "--max-size=20MiB", "cli-allocator")
    assert job.allocate(16 * MIB) == SUCCESS
    assert job.allocate(16 * MIB) == OUT_OF_MEMORY


def test_other_users_of_the_machine_cannot_reach_a_tenants_socket(podman, daemon, folder):
    def as_nobody(*command):
        return subprocess.run(
            command, user=NOBODY, group=NOBODY, extra_groups=[], capture_output=True, text=True, check=False
        )

    images.put(folder, "gpupoolctl", CTL)
    socket = daemon.folder / "vision/gpupool.sock"
    assert as_nobody("ls", socket.parent).returncode == 0
    for path in (socket, socket.resolve()):
        daemon.run("--socket", path, "stats")
        assert "ermission denied" in as_nobody(folder / "gpupoolctl", "--socket", path, "stats").stderr
    podman.run("vision", images.empty, "gpupoolctl", "stats", options=[f"--user={NOBODY}"])


def test_a_container_goes_on_across_a_restart_of_the_daemon(podman, daemon):
    program = podman.start("small.limited", images.service)
    shell = podman.start("small", images.current, "sh")
    assert program.allocate(40 * MIB) == SUCCESS
    shell.do("gpupoolctl stats")
    daemon.stop()
    shell.do("gpupoolctl stats", status=1)
    daemon.start()
    wait_until(lambda: any(job["devices"] for job in shell.json("clients")["jobs"]))
    assert program.allocate(40 * MIB) == OUT_OF_MEMORY
    assert program.allocate(20 * MIB) == SUCCESS
    assert [job["devices"][0]["used_bytes"] for job in shell.json("clients")["jobs"]] == [60 * MIB]
