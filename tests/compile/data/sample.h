#pragma once
#define BINS 16

__device__ inline long long thread_index() { return blockIdx.x * (long long)blockDim.x + threadIdx.x; }
