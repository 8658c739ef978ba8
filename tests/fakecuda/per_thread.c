/* The forms in which a NULL stream means the thread's own. Each is counted, and made to fail, as its plain form. */
#include "tests/fakecuda/stream.h"

PER_THREAD(cuEventRecord_ptsz, cuEventRecord(event, stream), CUevent event, CUstream stream)
PER_THREAD(cuGraphLaunch_ptsz, cuGraphLaunch(graph, stream), CUgraphExec graph, CUstream stream)
PER_THREAD(cuGraphUpload_ptsz, cuGraphUpload(graph, stream), CUgraphExec graph, CUstream stream)
PER_THREAD(cuGraphInstantiateWithParams_ptsz, cuGraphInstantiateWithParams(out, graph, how), CUgraphExec *out,
           CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *how)
PER_THREAD(cuLaunchHostFunc_ptsz, cuLaunchHostFunc(stream, function, argument), CUstream stream, CUhostFn function,
           void *argument)
PER_THREAD(cuLaunchKernel_ptsz,
           cuLaunchKernel(function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, parameters,
                          extra),
           CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
           unsigned block_z, unsigned shared_bytes, CUstream stream, void **parameters, void **extra)
PER_THREAD(cuMemAllocAsync_ptsz, cuMemAllocAsync(out, size, stream), CUdeviceptr *out, size_t size, CUstream stream)
PER_THREAD(cuMemAllocFromPoolAsync_ptsz, cuMemAllocFromPoolAsync(out, size, pool, stream), CUdeviceptr *out,
           size_t size, CUmemoryPool pool, CUstream stream)
PER_THREAD(cuMemFreeAsync_ptsz, cuMemFreeAsync(address, stream), CUdeviceptr address, CUstream stream)
PER_THREAD(cuMemcpy_ptds, cuMemcpy(to, from, size), CUdeviceptr to, CUdeviceptr from, size_t size)
PER_THREAD(cuMemcpy2DAsync_v2_ptsz, cuMemcpy2DAsync_v2(what, stream), const CUDA_MEMCPY2D *what, CUstream stream)
PER_THREAD(cuMemcpyAsync_ptsz, cuMemcpyAsync(to, from, size, stream), CUdeviceptr to, CUdeviceptr from, size_t size,
           CUstream stream)
PER_THREAD(cuMemcpyDtoD_v2_ptds, cuMemcpyDtoD_v2(to, from, size), CUdeviceptr to, CUdeviceptr from, size_t size)
PER_THREAD(cuMemcpyDtoDAsync_v2_ptsz, cuMemcpyDtoDAsync_v2(to, from, size, stream), CUdeviceptr to, CUdeviceptr from,
           size_t size, CUstream stream)
PER_THREAD(cuMemcpyDtoH_v2_ptds, cuMemcpyDtoH_v2(to, from, size), void *to, CUdeviceptr from, size_t size)
PER_THREAD(cuMemcpyDtoHAsync_v2_ptsz, cuMemcpyDtoHAsync_v2(to, from, size, stream), void *to, CUdeviceptr from,
           size_t size, CUstream stream)
PER_THREAD(cuMemcpyHtoD_v2_ptds, cuMemcpyHtoD_v2(to, from, size), CUdeviceptr to, const void *from, size_t size)
PER_THREAD(cuMemcpyHtoDAsync_v2_ptsz, cuMemcpyHtoDAsync_v2(to, from, size, stream), CUdeviceptr to, const void *from,
           size_t size, CUstream stream)
PER_THREAD(cuMemsetD8_v2_ptds, cuMemsetD8_v2(to, value, size), CUdeviceptr to, unsigned char value, size_t size)
PER_THREAD(cuMemsetD8Async_ptsz, cuMemsetD8Async(to, value, size, stream), CUdeviceptr to, unsigned char value,
           size_t size, CUstream stream)
PER_THREAD(cuStreamAddCallback_ptsz, cuStreamAddCallback(stream, callback, argument, flags), CUstream stream,
           CUstreamCallback callback, void *argument, unsigned flags)
PER_THREAD(cuStreamBeginCapture_v2_ptsz, cuStreamBeginCapture_v2(stream, mode), CUstream stream,
           CUstreamCaptureMode mode)
PER_THREAD(cuStreamEndCapture_ptsz, cuStreamEndCapture(stream, out), CUstream stream, CUgraph *out)
PER_THREAD(cuStreamGetCtx_ptsz, cuStreamGetCtx(stream, out), CUstream stream, CUcontext *out)
PER_THREAD(cuStreamGetFlags_ptsz, cuStreamGetFlags(stream, flags), CUstream stream, unsigned *flags)
PER_THREAD(cuStreamGetId_ptsz, cuStreamGetId(stream, id), CUstream stream, unsigned long long *id)
PER_THREAD(cuStreamGetPriority_ptsz, cuStreamGetPriority(stream, priority), CUstream stream, int *priority)
PER_THREAD(cuStreamIsCapturing_ptsz, cuStreamIsCapturing(stream, status), CUstream stream,
           CUstreamCaptureStatus *status)
PER_THREAD(cuStreamQuery_ptsz, cuStreamQuery(stream), CUstream stream)
PER_THREAD(cuStreamSynchronize_ptsz, cuStreamSynchronize(stream), CUstream stream)
PER_THREAD(cuStreamWaitEvent_ptsz, cuStreamWaitEvent(stream, event, flags), CUstream stream, CUevent event,
           unsigned flags)
PER_THREAD(cuStreamWaitValue32_v2_ptsz, cuStreamWaitValue32_v2(stream, address, value, flags), CUstream stream,
           CUdeviceptr address, cuuint32_t value, unsigned flags)
PER_THREAD(cuStreamWriteValue32_v2_ptsz, cuStreamWriteValue32_v2(stream, address, value, flags), CUstream stream,
           CUdeviceptr address, cuuint32_t value, unsigned flags)
