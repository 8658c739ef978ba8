gpupool.conf(5)

# NAME

gpupool.conf - the settings of gpupoold

# DESCRIPTION

_/etc/gpupool/gpupool.conf_ is UTF-8 text with *[sections]* and _key_ *=* _value_
lines. A comment starts with *#* or *;*. Letter case (but for names and paths),
spaces, quotes around a value, CRLF and a byte order mark make no difference. A
mistake is reported with its line. A setting may have 190 bytes, and a line 4096.

A _SIZE_ is written like 8589934592, 512M, 1.5GiB or 2 gb, all powers of 1024, or as a
share of the device, like 80%. A _TIME_ is written like 500ms, 30s, 5min or 2h;
a bare number is seconds. A limit may be *unlimited*.

A size without a unit is bytes. One below the 2MiB of the smallest node, such as
0.9 or 24, is refused with the likely spelling. A share or a time that rounds to
nothing is refused too. 0 itself is allowed.

A _DEVICE_ is *host*, *gpus* for every GPU, *cuda:*_N_ as the daemon numbers
them, or a UUID, of which the first 8 digits are enough. Where several sections
apply, the most specific counts, and naming the user is more specific than
naming the device.

# [daemon]

*idle_timeout* = _TIME_
	How long unused memory stays in the pool, and how long a client keeps an
	empty lease. By default 30s.

*switch_after* = _TIME_
	How long a bundle that is woken again and again keeps its place on a GPU
	while another request waits for the room. A longer time means fewer switches
	and longer waits. By default 1s.

*sharing* = auto|ipc|vmm
	With *auto*, the default, GPU memory travels as VMM descriptors where the GPU
	has VMM, and else as CUDA IPC handles. Only with VMM does a client hand
	memory back without a call of its own, and do GPU bundles and channels
	survive a restart. *gpupool_ipc_handle*() needs *ipc*.

*gpus* = all|none|_DEVICE_, ...
	The GPUs to serve. By default all. A reload adds GPUs, and a restart also
	takes them away. What is on a GPU that is left out is kept.

*max_size* = _SIZE_
	The cap on every device that has none of its own.

*observer* = _USER_
	A user, by uid or login name, who may list the clients, jobs, bundles and
	channels of every tenant, even from a container. That gives no right to open
	or change them. It is meant for *gpupool-exporter*(8). By default nobody. A
	change applies at the reload, also to those who are connected.

*socket* = _PATH_, *socket_mode* = _MODE_, *socket_group* = _GROUP_
	The socket of a daemon that is started by hand. By default
	_/run/gpupool/gpupool.sock_, 0660 and the daemon's group. Under systemd,
	*gpupoold.socket* decides.

# [device DEVICE]

*max_size* = _SIZE_
	The most that the pool holds there. By default all of a GPU, and half of the
	host's memory or of the daemon's cgroup limit. Lowering it takes nothing
	from a client.

*keep_free* = _SIZE_
	When less than this is free on the device, the daemon frees idle memory,
	recalls empty leases, and spills bundles that allow it. It looks four times
	a second while it holds memory there. By default 0, which turns it off.

# [users], [user NAME], [users on DEVICE], [user NAME on DEVICE]

The quota of each user, or of one, by uid or by a login name that exists. With
*on*, only *max_size* may be set.

*max_size* = _SIZE_
	The most that the user holds on one device. By default unlimited.

*max_sessions* = _COUNT_
	Contexts. By default 2048. Eight of *gpupoolctl*(1) may go beyond it.

*max_descriptors* = _COUNT_
	The daemon's descriptors: up to four for a context, one for a node, and one
	for each queue that has arrays on it. By default 65536.

*max_objects* = _COUNT_
	Bundles, channel parties, tickets and references to them. The first 64
	tickets of a context do not count. By default 1048576.

Caps and quotas cover gpupool's memory only, and rely on clients to unmap what
they hand back.

# [tenant NAME], [tenant NAME on DEVICE]

A tenant with a socket of its own, such as a group of containers. Whoever
connects there is that tenant, whatever their uid, and never an administrator.
It has its own names, memory, quotas and jobs, and sees of others only what
their modes allow, and each device's totals.

A name has up to 32 of a-z, 0-9, - and \_, with a letter first and a letter or
digit last. There may be 1024 tenants.

In ~_NAME_/, *--group* and *--user*, a tenant goes before a user or a
group of the same name, and listings give that user by number. Naming a tenant as the group of a bundle or a channel
gives the group's rights to that tenant alone.

The section takes the keys of *[user]*, and *[users]* gives their defaults.
With *on*, only *max_size* may be set. It also takes:

*socket* = _PATH_
	Up to 103 bytes. By default _NAME/gpupool.sock_ in the folder of the
	daemon's own socket. The system unit can write only under _/run/gpupool_.

*socket_mode* = _MODE_, *socket_group* = _GROUP_
	Who on the machine may connect there, or mount the socket in a rootless
	container. By default 0600: the daemon's user, and root. The daemon's user
	must be in the group.

_PATH_ is a link into the folder _PATH.d/mount_. A container mounts that folder
at _/run/gpupool_, and then every uid in it can connect. Give no container a
folder that has other tenants' sockets below it: its root could use them all.

The sockets exist only once the daemon has started, so enable the service at
boot with *systemctl enable gpupoold*. One that cannot be made does not stop the
daemon. The log and *gpupoolctl doctor* say why, and each reload tries again.

A reload adds and removes tenants. One that is removed loses its socket and
gets no more memory. Its programs run on, and its bundles stay until it returns
or an administrator removes them.

# EXAMPLE

```
[device gpus]
max_size = 90%
keep_free = 2GiB

[users on gpus]
max_size = 25%

[user alice on cuda:0]
max_size = unlimited

[tenant vision]
max_size = 24GiB
```

# SEE ALSO

*gpupoold*(8), *gpupoolctl*(1)
