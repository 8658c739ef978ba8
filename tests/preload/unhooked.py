"""The functions that look as if they might take or free device memory, and why each has no hook."""

# These very symbols have 32-bit addresses and sizes, which a 64-bit program cannot use. Their later forms are hooked.
FORMS_OF_32_BITS = {"cuMemAlloc", "cuMemAllocPitch", "cuMemFree", "cuMemGetInfo", "cuArrayCreate", "cuArray3DCreate"}

# From here on, a name stands for all forms of its function.
HARMLESS = {
    "host memory": "cuMemAllocHost cuMemHostAlloc cuMemFreeHost cuMemHostGetFlags",
    "addresses without memory": "cuMemAddressReserve cuMemAddressFree",
    "memory that its exporter, or a graphics API, has allocated": """
        cuIpcOpenMemHandle cuIpcCloseMemHandle cuMemImportFromShareableHandle cuMemPoolImportFromShareableHandle
        cuMemPoolImportPointer cuImportExternalMemory cuDestroyExternalMemory cuExternalMemoryGetMappedBuffer
        cuExternalMemoryGetMappedMipmappedArray cuGraphicsMapResources cuGraphicsUnmapResources
        cuGraphicsResourceGetMappedMipmappedArray cuGraphicsResourceGetMappedPointer cuGraphicsResourceSetMapFlags
        cuGraphicsSubResourceGetMappedArray""",
    "exports memory that has been counted": "cuIpcGetMemHandle cuMemPoolExportPointer cuMemPoolExportToShareableHandle",
    "maps memory that was counted in cuMemCreate": """
        cuMemMapArrayAsync cuMulticastCreate cuMulticastBindAddr cuMulticastBindMem cuMulticastUnbind""",
    "moves managed memory, which counts in full wherever it is": """
        cuMemPrefetchAsync cuMemPrefetchBatchAsync cuMemDiscardBatchAsync cuMemDiscardAndPrefetchBatchAsync
        cuStreamAttachMemAsync""",
    "chooses or sets up a pool, which grows only in the calls that allocate from it": """
        cuDeviceGetDefaultMemPool cuDeviceGetMemPool cuDeviceSetMemPool cuMemSetMemPool cuMemPoolSetAccess
        cuMemPoolSetAttribute""",
    "backs or frees a graph's allocations, which count from when their nodes are made": """
        cuGraphInstantiate cuGraphInstantiateWithFlags cuGraphInstantiateWithParams cuGraphUpload cuGraphLaunch
        cuGraphDestroy cuGraphExecDestroy""",
    "cannot make, change or remove a node that allocates or frees": """
        cuGraphCreate cuGraphClone cuGraphDestroyNode cuGraphRemoveDependencies cuGraphAddChildGraphNode
        cuGraphChildGraphNodeGetGraph cuGraphNodeSetParams cuGraphExecNodeSetParams cuGraphAddBatchMemOpNode
        cuGraphBatchMemOpNodeSetParams cuGraphExecBatchMemOpNodeSetParams cuGraphExecChildGraphNodeSetParams""",
    "an object of a few bytes, or one that lives in host memory": """
        cuEventCreate cuEventDestroy cuIpcGetEventHandle cuIpcOpenEventHandle cuImportExternalSemaphore
        cuDestroyExternalSemaphore cuStreamCreate cuStreamCreateWithPriority cuGreenCtxStreamCreate cuStreamDestroy
        cuTexObjectCreate cuTexObjectDestroy cuTexRefCreate cuTexRefDestroy cuSurfObjectCreate cuSurfObjectDestroy
        cuUserObjectCreate cuUserObjectRetain cuUserObjectRelease cuGraphRetainUserObject cuGraphReleaseUserObject
        cuGraphConditionalHandleCreate cuLinkCreate cuLinkDestroy""",
    "only asks": """
        cuMemGetAllocationGranularity cuMemGetAllocationPropertiesFromHandle cuMemPoolGetAccess cuMemPoolGetAttribute
        cuGraphMemAllocNodeGetParams cuGraphMemFreeNodeGetParams cuPointerGetAttribute cuModuleGetLoadingMode
        cuDeviceGetAttribute cuFuncIsLoaded cuLogsDumpToFile cuLogsDumpToMemory""",
    "concerns the cache": "cuCtxResetPersistingL2Cache",
    "moves a whole process to the host and back, which keeps its charge meanwhile": """
        cuCheckpointProcessLock cuCheckpointProcessCheckpoint cuCheckpointProcessRestore cuCheckpointProcessUnlock
        cuCheckpointProcessGetState cuCheckpointProcessGetRestoreThreadId""",
}

# These do take device memory, in amounts that the driver does not tell. A job's limit does not cover them.
UNCOUNTED = {
    "a context's own memory, with its threads' stacks and its heap for kernels": """
        cuCtxCreate cuCtxAttach cuDevicePrimaryCtxRetain cuDevicePrimaryCtxSetFlags cuCtxSetLimit cuGreenCtxCreate
        cuGreenCtxDestroy""",
    "code, and its global variables": """
        cuModuleLoad cuModuleLoadData cuModuleLoadDataEx cuModuleLoadFatBinary cuModuleUnload cuLibraryLoadData
        cuLibraryLoadFromFile cuLibraryUnload cuFuncLoad""",
}

NAMES = [name for names in (*HARMLESS.values(), *UNCOUNTED.values()) for name in names.split()]
