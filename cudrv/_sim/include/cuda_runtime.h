// The runtime API, declared so that the host half of a .cu file compiles. That half is never linked or run.
#pragma once

#include <limits.h>
#include <math.h>

#ifndef __CUDACC_RTC__
#include <stdlib.h>
#include <string.h>

#define main cudrv_sim_unused_main  // so that it is dropped, with all that it calls

enum cudaError { cudaSuccess, cudaErrorInvalidValue, cudaErrorMemoryAllocation, cudaErrorNotReady = 600 };
enum cudaMemcpyKind {
    cudaMemcpyHostToHost, cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice, cudaMemcpyDefault
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize = 8 };
enum { cudaStreamDefault, cudaStreamNonBlocking, cudaEventDisableTiming, cudaHostAllocDefault = 0 };
typedef cudaError cudaError_t;
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;

struct cudaDeviceProp {
    char name[256];
    size_t totalGlobalMem, totalConstMem, sharedMemPerBlock;
    int major, minor, warpSize, regsPerBlock, multiProcessorCount;
    int maxThreadsPerBlock, maxThreadsPerMultiProcessor, maxThreadsDim[3], maxGridSize[3];
};

const char* cudaGetErrorName(cudaError_t);
const char* cudaGetErrorString(cudaError_t);

#define CUDRV_SIM_API(name) cudaError_t cuda##name(...);
CUDRV_SIM_API(Malloc) CUDRV_SIM_API(MallocManaged) CUDRV_SIM_API(MallocHost) CUDRV_SIM_API(MallocPitch)
CUDRV_SIM_API(MallocAsync) CUDRV_SIM_API(HostAlloc) CUDRV_SIM_API(Free) CUDRV_SIM_API(FreeHost)
CUDRV_SIM_API(FreeAsync) CUDRV_SIM_API(MemGetInfo) CUDRV_SIM_API(Memcpy) CUDRV_SIM_API(MemcpyAsync)
CUDRV_SIM_API(Memcpy2D) CUDRV_SIM_API(MemcpyToSymbol) CUDRV_SIM_API(MemcpyFromSymbol) CUDRV_SIM_API(Memset)
CUDRV_SIM_API(MemsetAsync) CUDRV_SIM_API(GetLastError) CUDRV_SIM_API(PeekAtLastError) CUDRV_SIM_API(SetDevice)
CUDRV_SIM_API(GetDevice) CUDRV_SIM_API(GetDeviceCount) CUDRV_SIM_API(GetDeviceProperties)
CUDRV_SIM_API(DeviceSynchronize) CUDRV_SIM_API(DeviceReset) CUDRV_SIM_API(StreamCreate)
CUDRV_SIM_API(StreamCreateWithFlags) CUDRV_SIM_API(StreamDestroy) CUDRV_SIM_API(StreamSynchronize)
CUDRV_SIM_API(StreamWaitEvent) CUDRV_SIM_API(EventCreate) CUDRV_SIM_API(EventCreateWithFlags)
CUDRV_SIM_API(EventDestroy) CUDRV_SIM_API(EventRecord) CUDRV_SIM_API(EventSynchronize)
CUDRV_SIM_API(EventElapsedTime) CUDRV_SIM_API(FuncSetAttribute) CUDRV_SIM_API(OccupancyMaxPotentialBlockSize)
CUDRV_SIM_API(OccupancyMaxActiveBlocksPerMultiprocessor)
#endif
