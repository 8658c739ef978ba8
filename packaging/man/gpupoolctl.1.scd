gpupoolctl(1)

# NAME

gpupoolctl - inspect and control the GPU memory pool

# SYNOPSIS

*gpupoolctl* [*--socket* _PATH_] _COMMAND_ [_OPTION_...] [_ARGUMENT_...]

# DESCRIPTION

*gpupoolctl* shows who holds the memory of *gpupoold*, gives idle memory back,
runs unmodified CUDA programs as _jobs_ under the pool's rules, and loads models
into _bundles_: named, read-only groups of blocks that any number of processes
open without a copy. It also joins shell pipelines to _channels_, which stream
frames between processes.

It is an ordinary client. It reads files and sends signals with your own rights.
Root and the daemon's user see everything; others see their own clients, and the
bundles and channels that they may read.

The daemon takes memory from the driver in _nodes_, which are multiples of 2MiB.
A _lease_ is a node that it has lent to one client, and a node that nobody is
using is _idle_. A _recall_ is the daemon's request that a client hand back its
empty leases. The _cap_ is the most that the pool may hold on a device, and a
_quota_ is the most that one user may hold there.

A _DEVICE_ is *host*, *cuda:*_N_, _N_ or a GPU's UUID. GPUs are numbered as the
daemon numbers them, whatever *CUDA_VISIBLE_DEVICES* says. A _TIME_ is written
like 500ms, 30s or 5min; a bare number is seconds. Another user's bundle or
channel is '~_USER_/_NAME_', in quotes. Put *--* before a name or tag that
starts with a dash.

A _SIZE_ is written like 512MiB, 8GiB or 30%, which is a share of the GPU. A
_JOB_ is a job's label, the pid of its *gpupoolctl run*, or its id, of which a
unique start is enough. If that fits several jobs, they are listed and nothing
is done.

Tables are meant for people. A terminal may cut their long cells, and control
characters in names, tags and labels are shown as \\xNN. Scripts should use
*--json*, which is described under *JSON OUTPUT*. Errors go to standard error.

# OPTIONS

*--socket* _PATH_
	The daemon's socket.

*-h*, *--help*
	List the commands or, after a command, describe it.

*--version*
	Print the version.

# COMMANDS

## stats

Show what the pool has reserved on each device, what that is used for, and what
each user holds. Reserved memory is leased to clients, held by bundles or
channels, counted for jobs, idle, or on its way back to the driver.

For a GPU on which bundles take turns, also show these figures, which begin anew
when the daemon restarts. A _switch_ is a bundle's move from host memory onto
the GPU, and its time includes copying the bundle off again. An _eviction_ is a
bundle giving up its memory on the GPU. The _mean wake_ is the time from a
request for a bundle until its bytes were there, over the wakes that had to ask
the daemon.

*--json*
	Print JSON.

*--prometheus*
	Print metrics for the textfile collector of node_exporter. *METRICS* lists
	them.

## clients

List the clients, the largest holder first, with their user, pid, age, command,
cgroup and bytes on each device. *nvidia-smi*(1) counts all pooled memory as the
daemon's; this says whose it is. A node that several clients share counts in
full for each of them.

A client is *connected*, *hung-up* or *detached*. A client that has hung up has
closed its socket, and some of its memory waits for its exit. A detached client
was connected before the daemon restarted, and has not come back yet. A client
is also *silent* if it has left a recall unanswered, so it may be stopped.

Jobs come first, with their use, peak, limit and reservation on each GPU. A job
is *queued* while it waits for its reservation, *waiting* while one of its
allocations waits for memory, and otherwise *running*. *PID* is that of its
*gpupoolctl run*. *LIMIT* is lowered to the user's quota and the device's cap,
and *WANTS* is the size that the job is waiting for. The job's processes that
have used a GPU are also listed as clients, and their bytes are a part of the
job's.

Two lists may follow the table. One names the clients that have freed memory
which goes back only at their next call. The other has the _held tickets_ of each
sender. A held ticket is memory that has been sent and not yet received, such as
an array on a Python queue. Its sender is *connected* or *gone*.

*--json*
	Print JSON.

## top

Show devices, jobs, clients, bundles and channels until *q* or Ctrl-C. If the
daemon goes away, wait for it.

*--interval* _TIME_
	Between updates: at least 50ms, and by default 1s.

*--once*
	Print once, as plain text. Implied if the output is not a terminal.

## release

Recall clients' empty leases and free idle nodes now. Print what was freed, what
is still reserved, and who did not answer. Memory in use is never touched.

*--device* _DEVICE_
	Only this device.

*--tickets*
	First drop the held tickets that *clients* lists. A receiver that comes for
	one later gets an error. Root and the daemon's user drop everyone's, and
	others only their own.

*--json*
	Print JSON.

## evict

End clients with SIGTERM and then SIGKILL, and report what came back. Only the
daemon's clients and jobs can be chosen. Committed bundles stay, and so does
memory that a surviving process shares. The command refuses to run outside the
daemon's pid namespace, where the pids would mean other processes.

A job is ended as a whole: its clients, each process of its user that has the
job in its environment, and all their descendants.

*--pid* _PID_
	The client with this pid. The pid of a *gpupoolctl run* stands for its job.
	The pid of another of the job's processes ends only that process.

*--job* _JOB_
	This job.

*--user* _USER_
	Every job and client of this user or named tenant, by name or number.

*--dry-run*
	Only say what would be ended.

*--grace* _TIME_
	Between the two signals; by default 5s.

*--json*
	Print JSON.

## doctor

Check the socket, the group, the daemon, descriptor limits, the descriptor store,
the driver, and each GPU's compute and persistence modes, and pass memory between
two processes on each device. Each failure and warning comes with its remedy. Run
it as the user, and in the container, that has the trouble. It allocates 2MiB on
each device, so on a full GPU it may evict a sleeping bundle.

*--json*
	Print JSON.

## run PROGRAM [ARG...]

Run a program and all its descendants as one job. A preloaded library counts
their GPU memory against the job's limit, your quota and the pool's cap. The
limits are cooperative: a program that drops *LD_PRELOAD* is not counted. The
options end at _PROGRAM_, or at *--*. Jobs do not nest. If the program fails
after it was refused memory, *run* says who held that memory.

The sections *SIGNALS AND DESCRIPTORS OF A JOB*, *WHAT A JOB IS COUNTED FOR*,
*JOBS WITH --pool* and *JOBS WITHOUT A DAEMON* have the details.

*--max-size* _SIZE_
	The most that the job may use on each GPU, and the size that it sees. With 0
	it can allocate nothing.

*--reserve* _SIZE_
	Wait in line until this much is the job's own, and keep it until the job
	ends. It applies to each GPU of *--device*, or else to the program's device
	0. It sets no limit, and may not be above *--max-size*. It lasts until *run*
	and all the job's processes that have used a GPU have ended.

*--wait* _TIME_
	How long the reservation, and then each allocation, may wait for memory that
	others hold; or *forever*. By default the reservation waits for good, and an
	allocation does not wait. Ctrl-C or SIGTERM to *run* ends an allocation's
	wait, so that the program can act on the signal.

*--device* _DEVICE_[,_DEVICE_...]
	Show the program only these GPUs, in this order. There may be up to 16.

*--label* _TEXT_
	The job's name; by default the program's.

*--pool*
	Also serve cuMemAlloc and cuMemAllocPitch from the pool, for a program that
	allocates in its inner loop.

## limit JOB SIZE

Change a job's limit on each GPU. _SIZE_ may be *unlimited*. A lower limit takes
no memory away: the job is refused more until it is below. It also lowers a
reservation that is above it.

*--json*
	Print the job as JSON.

## cdi

Write a Container Device Interface file for Podman, Docker and other runtimes,
with two devices for each named tenant. Run it again after adding or removing a
tenant. If it fails, the file stays as it was.

*gpupool.io/tenant=*_NAME_ gives a container the tenant's socket at the default
path, and */usr/local/bin/gpupoolctl*. That command runs on this machine's C
library, which is mounted in */opt/gpupool-tools*, so it works in any image. A
container that is given two tenants does not start.

*gpupool.io/tenant=*_NAME_*.limited* also mounts an */etc/ld.so.preload*, which
makes the container's programs one job with the tenant's limit. They need glibc
2.17 or later; a container with musl or without glibc gets a warning on its
standard error. Containers of a tenant that have the same host name are one job.
What their programs take through gpupool's own API counts for the tenant, but
not for that job. *run* starts a separate job there. A program that was built
with a shared AddressSanitizer needs *ASAN_OPTIONS=verify_asan_link_order=0*.

*--output* _FILE_
	By default /etc/cdi/gpupool.json; *-* is standard output.

*--copy-tools* _FOLDER_
	Write no such file, but copy the tools into this folder, as for a pod's
	volume. This needs no daemon. Mount the folder at */opt/gpupool-tools*,
	where its *gpupoolctl* then runs. To limit a container, also mount the
	folder's *ld.so.preload* at */etc/ld.so.preload*. Nothing warns of an image
	without glibc then.

*--hook* _CHECK_
	The file tells the runtime to run this as a container starts.

## load PATH

Load a .safetensors file, the index of a sharded model, a model's folder, or a
repository in the Hugging Face cache. Any other file becomes one block with the
tag *data*. Nothing is published unless all of it loads. A terminal shows a
progress bar.

A folder gives the files that its own library would load: Transformers,
diffusers, sentence-transformers, PEFT or timm. *MODEL FILES* has the rules, the
errors and the limits.

The bundle's _source key_ says which files it came from. It is what
gpupool\_source\_key() in C and gpupool.source\_key() in Python give for _PATH_,
followed by :_VARIANT_ or :raw if that option is given, so a program finds the
bundle that the shell has loaded. A folder stands for all its files that are not
hidden, an index for itself and its shards, and a repository for its current
snapshot. Other options, such as *--mode*, are no part of the key.

It is an error if the name is in use, unless you give *--replace* or
*--if-changed*. A replacement needs room for both versions, so add *--ready* on
a GPU that is nearly full.

*--name* _NAME_
	What to call the bundle. Required.

*--device* _DEVICE_
	Where to put it; by default *host*.

*--variant* _VARIANT_
	Prefer a folder's files of this variant, such as model.fp16.safetensors.

*--raw*
	Load the file as one block, whatever it holds.

*--replace*
	Replace a bundle of that name. Its readers keep the old version. The new one
	keeps the device, group, mode, time to live and spillability that you do not
	give, and so it does with *--if-changed*.

*--if-changed*
	Load or replace the bundle, unless it came from these very files. Of several
	such commands at once, one loads and the others wait for it.

*--source-key* _KEY_
	Identify the source by _KEY_, such as a revision, rather than by its files.
	A folder needs this if it has an unreadable file or a broken link, or if its
	weights are hidden files.

*--group* _GROUP_
	Let this group, of which you are a member, open the bundle.

*--mode* _MODE_
	In octal. Read lets others open the bundle, and write lets them spill and
	remove it. By default 600, or 640 with *--group*.

*--spillable*
	While nobody has it open and awake, let it move to host memory if its GPU is
	short. If the GPU has no room now, it is loaded into host memory.

*--no-spillable*
	Keep it on its GPU, even if the bundle that it replaces was spillable.

*--ready*
	Keep it in host memory until it is first opened.

*--ttl* _TIME_
	Remove it once nobody has had it open for this long, or *never*.

## ls [NAME]

List bundles with their owner, state, size, last use and holders, and channels
with their parties and counts: for a queue also its waiting, requeued and
dropped cells. With _NAME_, list only that one, and a bundle's metadata and
blocks too.

A bundle is *EMPTY* while it is being filled, *LOADED* on its device, or *READY*
in host memory until a program opens it. *LOADED+host* marks a bundle on a GPU
that also keeps a copy in host memory, so that its next eviction copies nothing.
*SWITCHES* is how often it came onto its GPU, and the time spent in copying it.

A holder of a bundle is *awake* if it may be using the bundle, and *asleep* if
it lets the daemon take the memory. It is *waiting* while it has asked for the
bundle and not got it yet. It is *silent* if it was asked for the memory and
does not answer, as when it is stopped: continue it, or end it with *evict*.
*top* shows the same.

*--json*
	Print JSON.

*--names*
	Print only the bundles' names or, with _NAME_, its tags, one on each line.

*--channel-names*
	Print only the channels' names, one on each line.

## cat NAME TAG

Write a block's bytes to standard output, which must not be a terminal. Neither
*cat* nor *save* moves a bundle. They read a READY bundle in host memory, and
count as an awake holder of a LOADED one.

## save NAME FILE

Write a bundle and its metadata to a safetensors file, which appears only once
it is complete, so a failure leaves the old file. A _FILE_ of *-* is standard
output. The widest types come first, which keeps each tensor aligned. Safetensors
has no raw or C128 elements, so they become U8 and F64 with one more dimension.

## spill NAME...

Move bundles from their GPU to host memory, if nobody has them open or all who
do are asleep. This also works on bundles that are not spillable. If a holder is
awake or silent, the command names it and fails. A program that opens or wakes
the bundle loads it again.

## rm NAME...

Remove bundles, and say who still holds their bytes. The name is free at once.
Holders keep their version, and can still wake it.

If no bundle has the name, a queue channel of that name is removed, with the
cells that wait in it. The queue must have no producer and no consumer.

*--channel*
	Remove only channels, even if a bundle has the name.

## send NAME

Cut standard input, which must not be a terminal, into frames, and send each as
a cell of the channel _NAME_. Nothing is read until a consumer has joined. If the
last consumer leaves before the end, *send* fails at its next frame, as the writer
of a pipe does. On a queue it goes on instead, for as long as it has free cells.
Only a queue keeps the frames that were on their way to a consumer that leaves.

The end of the input ends the stream. A partial last frame, any other failure,
SIGINT, SIGTERM or SIGHUP aborts it: consumers get the whole frames, and then
fail with the reason. If standard error is a terminal, it shows the rate.

As with a pipe, a status of 0 means that every frame was sent, and not that it
was read. *send* fails if a queue has dropped a frame by the time that it ends.
It cannot tell that the program before it has failed between two frames, so use
*set -o pipefail*.

GStreamer needs care. Without *-q*, *gst-launch-1.0* writes its messages among
the frames. It also pads each row to a multiple of 4 bytes, so use RGBA, or a
width that 4 divides.

*--shape* _SHAPE_
	Of a frame, in NumPy's order: 720,1280,3 or 720x1280x3 for RGB video that is
	1280 wide and 720 high. Required.

*--dtype* _TYPE_
	Of an element, as NumPy or safetensors names it, such as float32 or F32. By
	default uint8.

*--device* _DEVICE_
	Where the cells are. By default it is *host*, and the input is read straight
	into the cells. For a GPU, one frame is read into page-locked memory while
	the one before is uploaded.

*--cells* _N_
	How many frames may be on their way at once; by default 4.

*--queue*
	Give each frame to one consumer, and keep it until that one is done with it.

*--consumers* _N_
	Start once this many have joined; by default 1.

*--pause*
	If the last consumer leaves, wait for another. The frames that were on their
	way to it are lost.

*--no-wait*
	Send whether or not there is a consumer. A frame that is sent to nobody is
	lost, unless the channel is a queue. This suits a camera whose viewers come
	and go.

*--leave-open*
	Neither end nor abort the stream, whatever happens. Consumers wait for the
	next producer. Use it to send several files as one stream, and end that with
	a *send* from /dev/null.

*--group* _GROUP_
	Let this group, of which you are a member, open the channel.

*--mode* _MODE_
	In octal. Read lets others receive, and write lets them send. By default 600,
	or 640 with *--group*.

*--quiet*
	Show no rate and no notes on a terminal.

## receive NAME

Write the array of each cell of the channel _NAME_ to standard output, until the
stream ends. If a producer aborts it, write what was sent, and fail with the
reason. If a producer is killed or leaves the stream open, wait for the next one.
Raw bytes are never written to a terminal. If standard error is a terminal, it
shows the rate.

A queue's cell is done once it has been written whole and, from a pipe, read
whole. Otherwise it is requeued.

*--latest*
	Skip to the newest frame, and never hold a producer back.

*--count* _N_
	Stop after this many frames.

*--field* _NAME_
	Write this field of each record. An array or bytes are written as they are.
	A scalar takes one line, such as 17, 0.25, true or 1.5-2j. So does text, in
	which a newline becomes \\x0a; a terminal gets all control characters in that
	form. A field without a value gives an empty line.

*--group* _GROUP_
	Let this group, of which you are a member, open the channel.

*--mode* _MODE_
	In octal. Read lets others receive, and write lets them send. By default 600,
	or 640 with *--group*.

*--quiet*
	Show no rate and no notes on a terminal.

# ENVIRONMENT

*GPUPOOL_SOCKET*
	The daemon's socket, unless *--socket* is given. By default
	/run/gpupool/gpupool.sock.

*GPUPOOL_JOB*, *CUDA_VISIBLE_DEVICES*
	*run* sets these for its program, the second only with *--device*. It also
	sets *GPUPOOL_SOCKET*.

*LD_PRELOAD*
	*run* puts libgpupool-preload.so in front of your own libraries. This variable
	cannot hold a path with a space, a colon or a dollar sign. For such a path
	*run* makes a link in a folder named gpupool-_UID_, in the first of these that
	it can use: $XDG_CACHE_HOME, ~/.cache, $TMPDIR and /tmp.

*ASAN_OPTIONS*
	*run* adds verify_asan_link_order=0, without which AddressSanitizer refuses
	any preloaded library.

*NO_COLOR*
	If set and not empty, *top* uses no colour.

# EXIT STATUS

0 for success, 1 for a failure, and 2 for wrong usage. A failed check of
*doctor* is a failure; a warning is not.

*run* ends with its program's status, or by the same signal. It ends with 125 if
it fails itself: after wrong usage, without a daemon, without a reservation
within *--wait*, inside another job, or in a build without GPU support. It ends
with 126 if the program cannot be run, and 127 if there is no such program. Those
two are checked before the job waits in line.

*send* and *receive* end by the signal that they get, and *receive* by SIGPIPE
when its reader has gone.

# SIGNALS AND DESCRIPTORS OF A JOB

The program is a child of *run*, in the same process group. It inherits the
terminal, descriptors, ignored signals and the signal mask as it would through
*env*(1), and *run* keeps only standard error open. The *gpupoolctl* of the Python
package starts through Python, so it cannot pass on an ignored SIGPIPE or SIGXFSZ.

*run* passes on each signal that a process sends it. Ctrl-C reaches the program
once, from the terminal. A signal that another process sends to the whole group,
as *kill %1* does, reaches it twice. SIGKILL to *run* kills the program, but not
the program's children.

*run* stops when job control stops the program, or when the program is a shell
that suspends itself. While the job is queued, Ctrl-C or SIGTERM ends *run* and
starts nothing.

# WHAT A JOB IS COUNTED FOR

The runtime's calls, such as cudaMalloc, end in the driver calls below. The end
of a CUDA context or of a process gives back what it was counted for.

cuMemAlloc and cuMemAllocPitch
	They count as the driver rounds them: to 512 bytes, or above 1MiB to 2MiB.

Managed memory
	It counts in the same way, in full and for the current GPU, wherever its pages
	are. So a job cannot oversubscribe a GPU.

Arrays and mipmapped arrays
	Their size is worked out from their shape, without the driver's padding.

cuMemCreate on a GPU
	It counts until this process has released and unmapped it.

Stream-ordered pools
	They count for what the driver has reserved, which grows in steps of perhaps
	32MiB. A process trims its pools before it is refused anything.

Graphs
	An allocation counts from when it is captured or added. After
	cuDeviceGraphMemTrim, graphs count for what the driver still has reserved.

The job's own gpupool allocations
	They count for the leases that they lie in.

These are not counted:

- Each process's CUDA context, and its kernels' code, global variables, stacks
  and heap.
- Memory of other APIs: OpenGL, Vulkan, and the video engines' own surfaces.
- Shared memory that its maker has let go of, such as an exported cuMemCreate
  handle.
- Bundles and channels. They count for their user, may outlive the job, and
  cannot use its reservation.
- Calls from a library that was opened with RTLD_DEEPBIND or dlmopen.

A graph takes its memory when it is launched, which the preloaded library does
not see. A launch can therefore put the job over its limit by the driver's
rounding or, after a trim, by the graph's size. That memory is counted within
about a second. Allocations that a green context leaves behind at cudaDeviceReset
stay counted.

To avoid asking the daemon for every allocation, each process is allowed an
eighth more than it uses, between 32MiB and 512MiB. The daemon takes that margin
back as soon as anyone is short of memory. A job's peak is exact if it has one
process, and otherwise right to within those margins.

# JOBS WITH --pool

With *--pool*, cuMemAlloc and cuMemAllocPitch take their memory from leases. All
other memory stays the driver's. NVENC, NVDEC and RDMA have not been tried with
it. A program may notice these differences:

The limit
	The job counts for whole leases, so it can be refused while cuMemGetInfo shows
	room, and the refusal gives the size of the lease. A lease of over 1/32 of the
	limit serves only sizes within an eighth of its own. A buffer that large whose
	size keeps changing therefore asks the daemon each time.

Addresses
	Addresses and pitches are aligned to 512 bytes. An access past the end or after
	a free reaches other allocations, and compute-sanitizer misses it.

cuMemFree
	It waits for the allocation's CUDA context, and for those that have enabled
	peer access to it. That spoils a graph capture in any of them. It does not wait
	for a copy that another GPU makes without peer access.

nvidia-smi
	Outside the job, it shows the memory as the daemon's. Inside the job, the free
	room in other processes' leases counts as used.

Pointer queries
	The range, context, buffer id and IPC capability are those of the allocation.
	MAPPING_BASE_ADDR, MAPPING_SIZE and MEMORY_BLOCK_ID are those of its node.

SYNC_MEMOPS
	Setting it on a pointer sets it for the whole CUDA context, for good. That needs
	driver 530 or later.

Peer GPUs
	They can reach the memory without cuCtxEnablePeerAccess.

IPC handles
	Only a process in a job of the same user can open one, with or without *--pool*.
	An open handle keeps the memory after the exporter has freed it, and it counts
	for the exporter until it is closed.

A restart of the daemon
	Allocations and opened handles stay valid, but earlier allocations cannot be
	exported or opened any more.

The driver still serves an allocation while the daemon is away, on a GPU that the
daemon does not serve, for a second after any other failure of the pool, in exit
handlers, and outside the primary CUDA context once the program has used a green
context.

With *sharing = ipc* in *gpupool.conf*(5), only primary CUDA contexts are served,
and a handle opens in no other. An empty lease then goes back only in the program's
next cuMemFree, or when the program itself is short of memory. The latter spoils a
capture that is under way.

# JOBS WITHOUT A DAEMON

A job keeps its limit, its reservation and its place in line through a restart of
the daemon. An allocation that needs the daemon waits for it. After 2s it goes on
without the daemon, as long as the process stays within its share of the room that
the job had left. Beyond that share, or in a process that has never reached a
daemon, it waits for 30s, or for *--wait* unless a signal comes. Then it fails, and
writes a line to standard error.

A daemon that is stopped or hung is treated differently. An allocation that needs
it waits until it goes on. A process that has not reached it yet waits for a
minute, even to read the GPU's size. *run* gives up on it after 30s, whatever
*--wait* says.

A daemon without a descriptor store learns of each job only when that reconnects,
within half a second. It therefore grants no reservation in its first second, but
an allocation in that time can take what a job had reserved. A job whose *run* is
stopped or gone loses its reservation in such a restart.

On a GPU that the daemon does not serve, each process keeps to the limit by itself,
and *clients* shows nothing for that GPU.

# MODEL FILES

*load* checks every header before it asks for memory. Tensors keep the names and
types that they have in the files. Where files disagree on a metadata value, the
later one is kept under _FILE_/_KEY_. A repository in the Hugging Face cache, which
is a folder named models--_OWNER_--_NAME_, gives the snapshot that refs/main names.
Symbolic links are followed.

The files that a folder has decide what is loaded from it:

model_index.json, or else modular_model_index.json (diffusers)
	Each component that it names, with tags of the form _COMPONENT_/_TENSOR_.

modules.json (sentence-transformers)
	Each module that it or a Router names. A module in a subfolder has tags of the
	form _SUBFOLDER_/_TENSOR_.

adapter_config.json (PEFT)
	adapter_model.safetensors, and the base model if that is in the same folder
	with its config.json.

A config.json from Transformers
	The file that its transformers_weights names, or else model.safetensors, or
	else model.safetensors.index.json.

A config.json from diffusers
	diffusion_pytorch_model.safetensors.index.json, or else
	diffusion_pytorch_model.safetensors.

A config.json from timm
	model.safetensors, or else open_clip_model.safetensors.

None of these files, or no weights under these names
	What Transformers or diffusers would take, or else the only safetensors file
	or index.

Weights only in subfolders
	Each subfolder, with tags of the form _SUBFOLDER_/_TENSOR_.

The same rules apply to the folder of each component or module. With *--variant*, a
component that lacks that variant gives its plain weights.

Notes on standard error name the components that have no weights, and the weights
that are left out, such as consolidated.safetensors or checkpoint-500/. Other
variants and formats of what was loaded get no note. Transformers leaves
model.safetensors in place when it saves shards over it, and then loads that old
file. So does *load*, with a note. Delete the file, or give the path of the index.

If a folder does not say which weights are meant, *load* names the candidates and
loads nothing. Give it the path of one of them. That happens when the folder has:

- several files under custom names, or one beside subfolders with weights and no
  config.json;
- weights for both Transformers and diffusers, and no config.json that tells which;
- only variants, and *--variant* is not given;
- checkpoint subfolders, and no final model;
- a pickle that the library would load, such as pytorch_model.bin, beside
  safetensors files that it would not load.

These are refused, with an error that names the file and the cause:

- a truncated download, a Git LFS pointer, a web page or a pickle checkpoint;
- offsets that overlap or leave a gap, or an unknown type;
- a missing shard, module or link target;
- JSON that is malformed, or that points outside its folder;
- a distributed checkpoint that is not consolidated;
- a tensor that has a different copy in a later shard than the one that the index
  names, since the libraries would load that copy;
- a file that changes while it is read, or a model that does not fit.

JSON files must be UTF-8. They may have a byte order mark, and NaN or Infinity in
their settings.

A model may have 1,000,000 tensors of up to 16 dimensions, and 1,000,000 metadata
entries of 128MiB in all. A name or a tag may have 255 bytes, without NUL. A
safetensors header may have 100,000,000 bytes, modules.json 1MiB, and any other JSON
file 256MiB. Components may be nested 16 deep.

# JSON OUTPUT

Later releases may add keys, but never change these. Sizes are in bytes and times in
milliseconds. An id is 16 hexadecimal digits, and a mode is an octal string. A value
that does not apply is null. Below, _key_ [_object_] is a list of such objects, and
_key_ [*a*, *b*] is a list of objects with those keys.

Each command prints one object:

*stats*
	*devices* [_device_], *users* [_user_], *daemon*, *no_gpu_reason* and *clients*.
	The last is a count, which includes the *run* of each job but not this command.
	*daemon* has *pid*, *uptime_ms*, *files_open* and *file_limit*, and for the
	descriptor store *store_used* and *store_capacity*.

*clients*
	*clients* [_client_], *senders* [_sender_] and *jobs* [_job_].

*limit*
	A _job_.

*release*
	*devices* [*name*, *freed_bytes*, *freed_nodes*, *kept_bytes*], *dropped_tickets*,
	and *silent* [_client_] for those that did not answer.

*evict*
	*dry_run*, *jobs* [_job_] as they were before, *processes* [_process_], and
	*devices* [*name*, *held_bytes*, *returned_bytes*].

*doctor*
	*ok*, and *checks* [*name*, *device*, *result*, *message*, *remedy*]. A result is
	"ok", "warning" or "failed".

*ls*
	*bundles* [_bundle_] and *channels* [_channel_]. With a bundle's name it also has
	*version*, *metadata* and *blocks* [_block_].

For a named tenant, *uid* and *gid* are its id, and *user*, *owner* and *group* its
name. Those objects have these keys:

_device_
	*name*, *uuid*, *model*, *pci_bus_id*, *size_bytes*, *has_vmm* and *has_context*
	describe it. *unavailable* is the reason why it cannot be used, or null.

	*limit_bytes* is its cap. *reserved_bytes* is what the pool holds, and
	*peak_reserved_bytes* the most that it has held. What it holds is divided into
	*leased_bytes*, *bundle_bytes*, *channel_bytes*, *job_bytes*, *idle_bytes* and
	*freeing_bytes*. Jobs' leases count as leased bytes, and not as job bytes.
	*ticket_bytes* is the part of the leased and bundle bytes that held tickets keep.
	*host_copy_bytes* is the part of the host's bundle bytes that is copies of GPU
	bundles.

	*nodes*, *idle_nodes*, *driver_allocations*, *driver_frees*, *driver_restarts*,
	*refusals* and *waiting* are counts, the last two of requests. *switches*,
	*switch_ms*, *evictions*, *wakes*, *wake_ms* and *waiting_wakes* are the figures
	of bundles that take turns.

_user_
	*uid*, *user*, *sessions*, *descriptors*, *objects*, and *devices* [*name*,
	*bytes*, *quota_bytes*].

_client_
	*session*, *uid*, *user*, *pid*, *label*, *command*, *cgroup*, *age_ms*, *state*,
	*silent*, *bytes*, *job*, and *devices* [*name*, *bytes*, *leased_bytes*,
	*sharing*, *deferred_bytes*]. *job* is the id of its job. *sharing* is a list of
	"memfd", "ipc" and "vmm". *deferred_bytes* have been freed, and go back at the
	client's next call.

_job_
	*id*, *uid*, *user*, *pid*, *label*, *command*, *age_ms*, *state*, *refusals*,
	*last_refusal*, either *max_size_bytes* or *max_size_percent*, and
	*devices* [*name*, *used_bytes*, *peak_bytes*, *held_bytes*, *limit_bytes*,
	*reserved_bytes*, *waiting_bytes*]. *pid* is that of its *run*, which is also
	listed as a client. *held_bytes* is what counts against the quota and the cap.

_sender_
	*session*, *uid*, *user*, *pid*, *label*, *command*, *state*, *tickets*, *age_ms*,
	*bytes*, and *devices* [*name*, *bytes*]. The age is that of its oldest ticket.

_process_
	*pid*, *uid*, *user*, *label*, *command*, *job*, *bytes*, *outcome* and *error*.
	Only a client has a command. The outcome is "chosen", "terminated", "killed",
	"gone" or "failed".

_bundle_
	*name*, *owner*, *uid*, *group*, *gid*, *mode*, *version*, *state*, *standing*,
	*device*, *unavailable*, *size_bytes*, *reserved_bytes*, *host_copy_bytes*,
	*switches*, *switch_ms*, *block_count*, *spillable*, *survives_restart*,
	*source_key*, *ttl_ms*, *age_ms*, *idle_ms*, and *holders* [*pid*, *uid*, *label*,
	*command*, *references*, *state*, *waiting_ms*].

	Its state is "EMPTY", "READY" or "LOADED", and its standing is "current",
	"replaced" or "removed". A holder's state is "awake", "asleep", "waiting" or
	"silent".

_block_
	*tag*, *dtype*, *shape*, *size_bytes*, *element_bytes* and *alias_of*.

_channel_
	*name*, *owner*, *uid*, *group*, *gid*, *mode*, *delivery*, *reserved_bytes*,
	*cells*, *in_flight*, *sent*, *skipped*, *producers* [_party_] and
	*consumers* [_party_]. A queue also has *waiting*, *deliveries*, *requeued* and *dropped*.

_party_
	*id*, *pid*, *uid*, *label*, *in_flight*, and *state*, which is "joined",
	"finished" or "left". A producer also has *device*, *cells*, *cell_bytes*,
	*reserved_bytes*, *sent*, *waiting*, *deliveries*, *requeued* and *dropped*. A
	consumer also has *latest*, *received* and *skipped*.

# METRICS

*stats --prometheus* prints these, each with a HELP line that says what it measures.
Run it as root or as the daemon's user to include everyone.

The daemon, without labels
	gpupool_clients, gpupool_uptime_seconds, gpupool_open_fds, gpupool_max_fds,
	gpupool_stored_fds and gpupool_max_stored_fds.

Each device, with the label *device*
	gpupool_device_info, which also has the labels *uuid* and *model*,
	gpupool_device_available, gpupool_device_nodes, gpupool_device_idle_nodes and
	gpupool_device_waiting_requests.

	Its sizes are gpupool_device_size_bytes, gpupool_device_limit_bytes,
	gpupool_device_reserved_bytes, gpupool_device_peak_reserved_bytes,
	gpupool_device_leased_bytes, gpupool_device_bundle_bytes,
	gpupool_device_channel_bytes, gpupool_device_job_bytes,
	gpupool_device_ticket_bytes, gpupool_device_idle_bytes,
	gpupool_device_freeing_bytes and gpupool_device_host_copy_bytes.

	Its counters are gpupool_device_driver_allocations_total,
	gpupool_device_driver_frees_total, gpupool_device_driver_restarts_total and
	gpupool_device_refusals_total.

	Bundles that take turns have gpupool_device_waiting_wakes,
	gpupool_device_switches_total, gpupool_device_switch_seconds_total,
	gpupool_device_evictions_total, gpupool_device_wakes_total and
	gpupool_device_wake_seconds_total.

Each user, with the label *user*
	gpupool_user_sessions, gpupool_user_descriptors and gpupool_user_objects. With
	*device* too, gpupool_user_bytes and, where there is a quota,
	gpupool_user_quota_bytes.

Clients, with the labels *user*, *label* and *device*
	gpupool_client_bytes. Clients of one user that have the same label are added
	up. The processes of a job also have *job_id*, so gpupool_client_bytes{job_id=""}
	is the memory outside jobs.

Each job, with the labels *user*, *label* and *job_id*
	gpupool_job_refusals_total, and gpupool_job_info, which also has *state*. With
	*device* too, gpupool_job_used_bytes, gpupool_job_peak_bytes,
	gpupool_job_held_bytes, gpupool_job_limit_bytes, gpupool_job_reserved_bytes and
	gpupool_job_waiting_bytes.

Each bundle, with the labels *user*, *name* and *device*
	gpupool_bundle_bytes, which also has *state* and *standing*, and
	gpupool_bundle_holders, which also has the holders' *label* and *state*.

	A bundle of a GPU also has gpupool_bundle_host_copy_bytes,
	gpupool_bundle_waiting_seconds for its oldest wake, and for its current version
	gpupool_bundle_switches_total and gpupool_bundle_switch_seconds_total.

Each channel, with the labels *user* and *name*
	gpupool_channel_bytes, gpupool_channel_in_flight_cells,
	gpupool_channel_sent_cells_total, gpupool_channel_skipped_cells_total and
	gpupool_channel_dropped_cells_total.

# EXAMPLES

Load a model onto the first GPU, unless it is there already:

	gpupoolctl load ./gpt2 --name gpt2 --device 0 --if-changed

Start a simulation once 40 GiB are its own, unless that takes over two hours:

	gpupoolctl run --reserve 40GiB --wait 2h -- ./simulate

Stream a video to other programs, and watch it from another shell:

	ffmpeg -i in.mp4 -f rawvideo -pix_fmt rgb24 - | gpupoolctl send camera --shape 720,1280,3

	gpupoolctl receive camera | ffplay -f rawvideo -pixel_format rgb24 -video_size 1280x720 -

Find who holds the memory, and end a forgotten job:

	gpupoolctl clients++
gpupoolctl evict --pid 4242

# SEE ALSO

*gpupoold*(8), *gpupool.conf*(5), *nvidia-smi*(1)

The manual has guides by task: cli.md for finding and freeing memory, jobs.md for
*run*, bundles.md for *load* and *save*, and channels.md for *send* and *receive*.
