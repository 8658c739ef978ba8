/*
 * Calls that the fake lacks, but whose symbols FFmpeg needs before it loads a driver at all. They answer as their
 * look-ups through cuGetProcAddress do, so they have no row in forms.def.
 */
#include "tests/fakecuda/call.h"

#define LACKING(name)                                                                                                  \
    FAKECUDA_API CUresult lacking_##name(void) __asm__(#name);                                                         \
    CUresult lacking_##name(void)                                                                                      \
    {                                                                                                                  \
        return CUDA_ERROR_NOT_SUPPORTED;                                                                               \
    }

LACKING(cuCtxSetLimit)
LACKING(cuDeviceComputeCapability)
LACKING(cuGLGetDevices_v2)
LACKING(cuGraphicsGLRegisterImage)
LACKING(cuGraphicsMapResources)
LACKING(cuGraphicsResourceGetMappedPointer_v2)
LACKING(cuGraphicsSubResourceGetMappedArray)
LACKING(cuGraphicsUnmapResources)
LACKING(cuGraphicsUnregisterResource)
LACKING(cuLinkAddData)
LACKING(cuLinkComplete)
LACKING(cuLinkCreate)
LACKING(cuLinkDestroy)
LACKING(cuMemcpy2D_v2)
LACKING(cuModuleGetGlobal)
LACKING(cuTexObjectCreate)
LACKING(cuTexObjectDestroy)
