/* The release that these headers belong to. gpupool_version() gives that of the library, which may be a later one. */
#ifndef GPUPOOL_VERSION_H
#define GPUPOOL_VERSION_H

/* The build and the packages all take their version from these three lines. */
#define GPUPOOL_VERSION_MAJOR 0
#define GPUPOOL_VERSION_MINOR 2
#define GPUPOOL_VERSION_PATCH 0

/* The same as a string literal: "MAJOR.MINOR.PATCH". */
#define GPUPOOL_VERSION GPUPOOL_JOIN_VERSION(GPUPOOL_VERSION_MAJOR, GPUPOOL_VERSION_MINOR, GPUPOOL_VERSION_PATCH)

#define GPUPOOL_JOIN_VERSION(major, minor, patch) GPUPOOL_QUOTE_VERSION(major, minor, patch)
#define GPUPOOL_QUOTE_VERSION(major, minor, patch) #major "." #minor "." #patch

#endif
