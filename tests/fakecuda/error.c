/* The names of errors. These calls work at any time, and are neither counted nor made to fail. */
#include "tests/fakecuda/call.h"

#define NAMED(name)                                                                                                    \
    {                                                                                                                  \
        CUDA_ERROR_##name, "CUDA_ERROR_" #name                                                                         \
    }

static const struct {
    CUresult code;
    const char *name;
} errors[] = {
    {CUDA_SUCCESS, "CUDA_SUCCESS"},
    NAMED(INVALID_VALUE),
    NAMED(OUT_OF_MEMORY),
    NAMED(NOT_INITIALIZED),
    NAMED(DEINITIALIZED),
    NAMED(STUB_LIBRARY),
    NAMED(DEVICE_UNAVAILABLE),
    NAMED(NO_DEVICE),
    NAMED(INVALID_DEVICE),
    NAMED(INVALID_CONTEXT),
    NAMED(MAP_FAILED),
    NAMED(UNMAP_FAILED),
    NAMED(ALREADY_MAPPED),
    NAMED(ECC_UNCORRECTABLE),
    NAMED(PEER_ACCESS_UNSUPPORTED),
    NAMED(OPERATING_SYSTEM),
    NAMED(INVALID_HANDLE),
    NAMED(ILLEGAL_STATE),
    NAMED(NOT_FOUND),
    NAMED(NOT_READY),
    NAMED(ILLEGAL_ADDRESS),
    NAMED(LAUNCH_TIMEOUT),
    NAMED(PEER_ACCESS_ALREADY_ENABLED),
    NAMED(PEER_ACCESS_NOT_ENABLED),
    NAMED(CONTEXT_IS_DESTROYED),
    NAMED(ASSERT),
    NAMED(TOO_MANY_PEERS),
    NAMED(HOST_MEMORY_ALREADY_REGISTERED),
    NAMED(HOST_MEMORY_NOT_REGISTERED),
    NAMED(LAUNCH_FAILED),
    NAMED(NOT_PERMITTED),
    NAMED(NOT_SUPPORTED),
    NAMED(SYSTEM_NOT_READY),
    NAMED(SYSTEM_DRIVER_MISMATCH),
    NAMED(COMPAT_NOT_SUPPORTED_ON_DEVICE),
    NAMED(STREAM_CAPTURE_UNSUPPORTED),
    NAMED(STREAM_CAPTURE_INVALIDATED),
    NAMED(STREAM_CAPTURE_MERGE),
    NAMED(STREAM_CAPTURE_UNMATCHED),
    NAMED(STREAM_CAPTURE_ISOLATION),
    NAMED(STREAM_CAPTURE_IMPLICIT),
    NAMED(STREAM_CAPTURE_WRONG_THREAD),
    NAMED(CAPTURED_EVENT),
    NAMED(UNKNOWN),
};

CUresult cuGetErrorName(CUresult code, const char **out)
{
    REQUIRE(out, CUDA_ERROR_INVALID_VALUE);
    *out = NULL;
    for (size_t i = 0; i < sizeof(errors) / sizeof(errors[0]); i++) {
        if (errors[i].code == code)
            *out = errors[i].name;
    }
    return *out ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult code, const char **out)
{
    return cuGetErrorName(code, out);
}
