/* Where a container has gpupool's tools. docs/containers.md makes these paths public. */
#pragma once

#define CONTAINER_SOCKET_FOLDER "/run/gpupool" /* that of the default socket */
#define CONTAINER_TOOLS "/opt/gpupool-tools"
#define PRELOAD_LIBRARY "libgpupool-preload.so"
#define CONTAINER_PRELOAD CONTAINER_TOOLS "/" PRELOAD_LIBRARY

/* Holds the machine's own gpupoolctl, with the machine's loader and libraries. */
#define CONTAINER_LIBRARIES CONTAINER_TOOLS "/lib"
#define CONTAINER_LOADER "ld.so"

/* The launcher puts this before the name LD_PRELOAD, since the image's libraries may not suit the machine's glibc. */
#define HIDING_PREFIX "GPUPOOL_IMAGE_"
