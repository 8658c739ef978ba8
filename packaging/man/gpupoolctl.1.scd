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

A _DEVICE_ is *host*, *cuda:*_N_, _N_ or a GPU's UUID. GPUs are numbered as the
daemon numbers them, whatever *CUDA_VISIBLE_DEVICES* says. A _TIME_ is written
like 500ms, 30s or 5min; a bare number is seconds. Another user's bundle or
channel is '~_USER_/_NAME_', in quotes. Put *--* before a name or tag that
starts with a dash.

A _SIZE_ is written like 512MiB, 8GiB or 30%, which is a share of the GPU. A
_JOB_ is a job's label, the pid of its *gpupoolctl run*, or its id, of which a
unique start is enough.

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
each user holds. For a GPU on which bundles take turns, also show the number and
time of the switches, and how many wakes wait.

*--json*
	Print JSON.

*--prometheus*
	Print metrics for the textfile collector of node_exporter.

## clients

List the clients, the largest holder first, with their user, pid, age, command,
cgroup and bytes on each device. *nvidia-smi*(1) blames the daemon for all
pooled memory; this says whose it is. Shared memory counts in full for each.
Freed memory that waits for a client's next call is listed under the table. So are
the held tickets, by sender: memory that has been sent and not yet received,
such as arrays on a Python queue.

Jobs come first, with their state, use, peak, limit and reservation on each GPU.
What a client in a job has allocated on a GPU is a part of that job's use.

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

End clients with SIGTERM and then SIGKILL, and report what came back. Committed
bundles stay. It must run in the daemon's pid namespace. A job ends with all its
processes, also those that use no GPU.

*--pid* _PID_
	The client with this pid. The pid of a *gpupoolctl run* stands for its job.

*--job* _JOB_
	This job.

*--user* _USER_
	Every job and client of this user, by name or uid.

*--dry-run*
	Only say what would be ended.

*--grace* _TIME_
	Between the two signals; by default 5s.

*--json*
	Print JSON.

## doctor

Check the socket, the group, the daemon, descriptor limits, the driver, and each
GPU's compute and persistence modes, and pass memory between two processes on
each device. Each failure and warning comes with its remedy. Run it as the user,
and in the container, that has the trouble.

*--json*
	Print JSON.

## run PROGRAM [ARG...]

Run a program and all its descendants as one job. A preloaded library counts
their GPU memory against the job's limit, your quota and the pool's cap. The
limits are cooperative: a program that drops *LD_PRELOAD* is not counted. The
options end at _PROGRAM_. Jobs do not nest.

The program has the terminal, the descriptors and the signal settings that it
would have under *env*(1). *run* passes on the signals that it is sent, stops
and continues with the program, and ends as it does. Killing *run* kills the
program. If the program fails after a refusal, *run* says who held the memory.

*--max-size* _SIZE_
	The most that the job may use on each GPU, and the size that it sees. With 0
	it can allocate nothing.

*--reserve* _SIZE_
	Wait in line until this much is the job's own, and keep it until the job
	ends. It applies to each GPU of *--device*, or else to the program's device
	0. It sets no limit.

*--wait* _TIME_
	How long the reservation, and then each allocation, may wait for memory that
	others hold; or *forever*. By default the reservation waits for good, and an
	allocation does not wait.

*--device* _DEVICE_[,_DEVICE_...]
	Show the program only these GPUs, in this order; at most 16.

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

## load PATH

Load a .safetensors file, the index of a sharded model, a model's folder, or a
repository in the Hugging Face cache. Any other file becomes one block with the
tag *data*. Nothing is published unless all of it loads. A terminal shows a
progress bar.

A folder gives the files that its own library would load: Transformers,
diffusers, sentence-transformers, PEFT or timm. Tags from a subfolder become
_SUBFOLDER_/_TENSOR_. Notes on standard error name the other weights in the
folder. If it does not say which weights are meant, the candidates are named and
nothing is loaded: give the path of one of them.

The bundle's source key is what gpupool\_source\_key() gives for _PATH_, followed
by :_VARIANT_ or :raw if that option is given.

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

*--group* _GROUP_
	Let this group, of which you are a member, open the bundle.

*--mode* _MODE_
	In octal. Read lets others open the bundle, and write lets them spill and
	remove it. By default 600, or 640 with *--group*.

*--spillable*
	While nobody has it open and awake, let it move to host memory if its GPU is
	short. If the GPU has no room now, it is loaded into host memory.

*--no-spillable*
	Do not, even if the bundle that it replaces may.

*--ready*
	Keep it in host memory until it is first opened.

*--ttl* _TIME_
	Remove it once nobody has had it open for this long, or *never*.

## ls [NAME]

List bundles with their owner, state, size, last use and holders, and channels
with their parties and counts: for a queue also its waiting, requeued and
dropped cells. With _NAME_, list only that one, and a bundle's metadata and
blocks too.

A holder of a bundle that takes turns on a GPU is *awake*, *asleep*, *waiting*
in a wake, or *silent*: asked for the memory and not answering, as when it is
stopped. *LOADED+host* marks a bundle that keeps a copy in host memory.
*SWITCHES* is how often it came onto its GPU, and the time spent in copying it.
*top* shows the same.

*--json*
	Print JSON.

*--names*
	Print only the bundles' names or, with _NAME_, its tags, one on each line.

*--channel-names*
	Print only the channels' names, one on each line.

## cat NAME TAG

Write a block's bytes to standard output, which must not be a terminal.

## save NAME FILE

Write a bundle and its metadata to a safetensors file, which appears only once
it is complete. A _FILE_ of *-* is standard output.

## spill NAME...

Move bundles from their GPU to host memory, if nobody has them open or all who
do are asleep. A program that opens or wakes one loads it again.

## rm NAME...

Remove bundles, and say who still holds their bytes. The name is free at once.
A _NAME_ that is no bundle's may be a queue channel's. If that has no producer
or consumer, it is removed with the cells that wait in it.

*--channel*
	Remove only channels, even if a bundle has the name.

## send NAME

Cut standard input, which must not be a terminal, into frames, and send each as
a cell of the channel _NAME_. Nothing is read until a consumer has joined. If the
last consumer leaves before the end, *send* fails, unless the channel is a queue.

The end of the input ends the stream. A partial last frame, any other failure,
SIGINT, SIGTERM or SIGHUP aborts it: consumers get the whole frames, and then
fail with the reason. If standard error is a terminal, it shows the rate.

*--shape* _SHAPE_
	Of a frame, in NumPy's order: 720,1280,3 or 720x1280x3 for RGB video that is
	1280 wide and 720 high. Required.

*--dtype* _TYPE_
	Of an element, as NumPy or safetensors names it, such as float32 or F32. By
	default uint8.

*--device* _DEVICE_
	Where the cells are; by default *host*.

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
	lost, unless the channel is a queue.

*--leave-open*
	Neither end nor abort the stream, whatever happens. Consumers wait for the
	next producer.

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
reason. Raw bytes are never written to a terminal. A queue's cell that is not
written whole is requeued. If standard error is a terminal, it shows the rate.

*--latest*
	Skip to the newest frame, and never hold a producer back.

*--count* _N_
	Stop after this many frames.

*--field* _NAME_
	Write this field of each record. An array or bytes are written as they are.
	Text and scalars take one line each, and none an empty line.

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

*GPUPOOL_JOB*, *LD_PRELOAD*, *CUDA_VISIBLE_DEVICES*
	*run* sets these for its program, the last only with *--device*.

*NO_COLOR*
	If set and not empty, *top* uses no colour.

# EXIT STATUS

0 for success, 1 for a failure, and 2 for wrong usage. A failed check of
*doctor* is a failure; a warning is not.

*run* ends with its program's status, or by the same signal. It ends with 125 if
it fails itself or is used wrongly, 126 if the program cannot be run, and 127 if
there is no such program.

*send* and *receive* end by the signal that they get, and *receive* by SIGPIPE
when its reader has gone.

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

*gpupoold*(8), *nvidia-smi*(1)

The manual's cli.md gives the JSON keys, the metrics and the limits. jobs.md is
the guide to *run*, turns.md to bundles that take turns on a GPU, and channels.md
to channels.
