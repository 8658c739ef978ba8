/* gpupool: GPU and host memory that a daemon pools and shares between processes. Include this header alone. */
#ifndef GPUPOOL_GPUPOOL_H
#define GPUPOOL_GPUPOOL_H

#include <gpupool/bundle.h>
#include <gpupool/channel.h>
#include <gpupool/context.h>
#include <gpupool/memory.h>
#include <gpupool/record.h>
#include <gpupool/ticket.h>

#endif
