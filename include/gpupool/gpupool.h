/* gpupool: GPU and host memory that a daemon pools and shares between processes. Include this header alone. */
#ifndef GPUPOOL_GPUPOOL_H
#define GPUPOOL_GPUPOOL_H

#include <gpupool/context.h>
#include <gpupool/memory.h>
#include <gpupool/ticket.h>
#if __has_include(<gpupool/bundle.h>)
#include <gpupool/bundle.h>
#endif
#if __has_include(<gpupool/channel.h>)
#include <gpupool/channel.h>
#endif

#endif
