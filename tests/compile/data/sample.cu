// Kernels for the embedding tests. format1.py was generated from this file.
#include "sample.h"

__constant__ float bias[2];

__global__ void axpy(float a, const float* x, float* y, long long n) {
    long long i = thread_index();
    if (i < n) y[i] += a * x[i] + bias[0];
}

template <class T>
__global__ void hist(const T* values, unsigned* bins, int n) {
    if (thread_index() < n) atomicAdd(&bins[values[thread_index()] % BINS], 1u);
}
