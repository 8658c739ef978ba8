gpupoold(8)

# NAME

gpupoold - own GPU memory, pool it, and share it between processes

# SYNOPSIS

*gpupoold* [_OPTION_]...

# DESCRIPTION

*gpupoold* keeps a pool of memory on each GPU and in host memory, lends it to
the programs that connect to its socket, and takes it back when they end or
crash. It stays in the foreground, logs to standard error, and needs no
privileges. A second daemon on a socket that is in use exits, and leaves the
socket alone.

Under systemd it takes its socket from *gpupoold.socket*, and keeps bundles and
channels in the descriptor store, where they survive a restart, an upgrade or a
crash. *systemctl stop* ends them.

# OPTIONS

Options override the config file. Sizes and times are written as in
*gpupool.conf*(5).

*--config* _FILE_
	The config file. By default _/etc/gpupool/gpupool.conf_, if it exists.

*--socket* _PATH_
	Where to listen. By default *$GPUPOOL_SOCKET*, else the config's, else
	_/run/gpupool/gpupool.sock_. At most 107 bytes.

*--idle-timeout* _TIME_
	How long unused memory stays in the pool. By default 30s.

*--max-size* _SIZE_
	The cap on each device. A lower cap under a *[device]* section stands.

*--sharing* auto|ipc|vmm
	How GPU memory travels to clients.

*--watch-config*
	Reload the config within a second of a change to its file.

*--store* _PATH_
	Use the store program at _PATH_ in place of systemd. See *THE STORE PROGRAM*.

*--serve-store* _PATH_
	Be that store program, and no daemon. It takes no other option.

*--check*
	Read the config, say what is wrong with it, and exit.

*--help*, *--version*
	Print the options or the release, and exit.

# SIGNALS

*SIGHUP* reloads the config, and keeps the old one if the new one is wrong.
*SIGTERM* and *SIGINT* end the daemon. Clients keep the memory that they have.

# EXIT STATUS

0 after a signal to end, 2 for wrong usage, 78 for a wrong config or a restart
record of a newer release, and 1 for any other failure, such as another daemon
on the socket. With *--check*, 1 for a wrong config.

# THE DESCRIPTOR STORE

The descriptor store is a service outside the daemon, such as systemd, that keeps
file descriptors open while the daemon restarts. The daemon gives it those of each
bundle and channel, of each client that holds something, and of each job. *gpupoolctl
stats --json* shows how full it is.

systemd silently drops a descriptor that does not fit, so the daemon counts them
itself. A bundle or a channel that would not fit fails with GPUPOOL_E_LIMIT.
Allocations are granted all the same, since clients declare them again after a
restart.

The daemon reads the store's capacity from *$FDSTORE*, or from *$GPUPOOL_FDSTORE*
on systemd before 254. To enlarge the store, raise both that variable and
*FileDescriptorStoreMax* in the unit. The daemon uses at most 6,540 descriptors,
because systemd passes all their names in one environment variable, and a longer
one would keep the daemon from starting.

systemd empties the store when the unit stops or fails. The unit therefore never
gives up: after a restart with a wrong config it keeps trying, and nothing is lost
once the file is mended.

A daemon can take over a store from any earlier release. If the store is in a newer
format than it knows, it exits with status 78 and changes nothing.

# THE STORE PROGRAM

Where there is no systemd, as in a container, run *gpupoold --serve-store* _PATH_
beside *gpupoold --store* _PATH_, as the same user. Either may start first, since the
daemon waits for the store. The store refuses other users, and a second daemon while
the first runs. It also keeps the daemon's sockets open, so a client that connects
during a restart waits for the next daemon, for up to 30s.

The store has room for 6,540 descriptors, or for 16 fewer than its hard open-file
limit if that is less.

The daemon keeps a second copy of each stored descriptor. If the store ends, the
daemon logs an error and goes on serving. *gpupoolctl doctor* then warns, and the
metric *gpupool_max_stored_fds* is 0. As soon as a store is at _PATH_ again, the daemon
fills it. So bundles and channels end only when both programs are away at once, and
stopping both is how to drop them.

# FAILURES OF THE DRIVER

The daemon calls the NVIDIA driver in one child process for each GPU, named
*gpupoold-driver*. If that process dies or meets a sticky CUDA error, the daemon
logs it and starts another, and new requests wait for that. Host memory and the
other GPUs are not affected. On the failed GPU:

- The allocations, loads and spills that were in progress fail with
  GPUPOOL_E_DRIVER, and can be tried again. A bundle stays whole where it was.
- All that is shared by VMM stays, and so do the bundles that are in host memory.
- Memory that is shared by IPC handle stays with the processes that have it mapped,
  and still counts against the cap and the quota, but opens nowhere else. A bundle
  of that kind loses its name, and its readers are told.

While a driver call has not returned, the allocations, frees, loads and spills of
that GPU wait, and everything else is served. The daemon logs the call and the pid
after 10s, and replaces the process after 5 minutes. If memory that is shared by IPC
handle is in use on that GPU, it logs an error instead and keeps the process, since
the call may yet return. To give that memory up, send SIGKILL to the process.

A daemon that is stopping waits 2s for such a call, and then kills the process. That
loses nothing that another restart would keep. A process that is stuck in the kernel
outlasts SIGKILL, and the daemon leaves it behind after a second.

# UNAVAILABLE GPUS

A GPU is _unavailable_ while the driver does not start, does not list it or fails on
it, and while the config leaves it out. The daemon keeps its bundles, channels and
held tickets, through any number of restarts. If the driver gives it no number, it is
named by the start of its UUID, as in GPU-3f2a91c4. Meanwhile:

- Allocating, creating or spilling a bundle, and opening a producer fail with
  GPUPOOL_E_NO_DEVICE and the reason.
- Opening one of its bundles, or waking one that is in host memory, waits for its
  timeout and then fails in the same way. The name stays taken, and the bundle's time
  to live does not run.
- Removing a bundle, listing its blocks, and reading one that is in host memory work.
- Channels and held tickets work in the processes whose own driver does.

The daemon looks for the GPU again at each reload, and by itself. Between two tries
it waits half as long as the trouble has lasted, and it logs only changes. That wait
is 0.1s to 10s if the driver fails, as it does at boot until Fabric Manager is up, or
if a GPU is missing that has been served or holds something. It is 1s to 5 minutes if
the driver finds no GPU, or none that fits a name in the config. The daemon does not
try by itself if no GPU is expected, and no driver is installed,
*CUDA_VISIBLE_DEVICES* is empty or the config says *gpus = none*.

At its start the daemon waits 20s for the driver, and then serves host memory until
the GPUs follow. It kills a driver process that has not started after 2 minutes.

The system unit may not load kernel modules, so *gpupool-nvidia.service* loads
NVIDIA's first. systemd decides which devices the unit may open when it starts it. If
the modules were not loaded then, run *systemctl restart gpupool-nvidia gpupoold*.

# NOTES

*gpupoolctl* can connect even when a quota or the daemon's open-file limit is full.
Each user may run eight of them beyond the quotas. The daemon keeps its last 128
descriptors for them, or a quarter of its limit if that is less, and half of those
are only for administrators.

To learn how much memory is free before it grants a reservation, the daemon needs a
CUDA context of its own. It gives that up after the idle timeout.

A daemon that cannot see a client's process, as when it runs in a container, does not
notice that the client has called *exec*(3). It then takes back the client's cells,
tickets and IPC memory only when the process exits. Give such a daemon the machine's
pid namespace.

# SEE ALSO

*gpupoolctl*(1), *gpupool-exporter*(8), *gpupool*(3), *gpupool.conf*(5)
