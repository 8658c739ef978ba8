gpupool(3)

# NAME

gpupool - allocate and share GPU memory through gpupoold

# SYNOPSIS

*#include <gpupool/gpupool.h>*

*cc* _FILE_ *$(pkg-config --cflags --libs gpupool-client)*

# DESCRIPTION

A program calls *gpupool_connect*() for a context, which any number of threads
may use. Calls return *GPUPOOL_OK* or an error code, and *gpupool_last_error*()
then gives the cause and the remedy in a sentence. A device is a CUDA ordinal,
or *GPUPOOL_HOST* for shared host memory.

Each function is described where it is declared:

_gpupool/context.h_
	Contexts, options, devices, events, errors, threads and fork.

_gpupool/memory.h_
	Allocation, streams and graph captures, and stand-ins for cudaMalloc and
	cudaFree.

_gpupool/ticket.h_
	Handing an allocation to another process.

_gpupool/bundle.h_
	Named groups of blocks, such as a model's weights, that outlive their
	creator. With *gpupool_bundle_sleep*() and *gpupool_bundle_wake*(), more of
	them than fit take turns on a GPU, each at its own addresses.

_gpupool/channel.h_
	Streams of fixed-size cells, such as frames, and queues of work.

_gpupool/record.h_
	The type and shape of what a channel's cell holds, and records of named fields.

_gpupool/binding.h_
	Calls for binding the library to a language with finalisers.

# ENVIRONMENT

*GPUPOOL_SOCKET*
	The daemon's socket. By default _/run/gpupool/gpupool.sock_.

# SEE ALSO

*gpupoolctl*(1), *gpupoold*(8)

The guides pool.md, bundles.md, turns.md and channels.md have examples.
