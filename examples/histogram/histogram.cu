// Adds to counts[0..bins) the values in equal bins over [low, high). Needs bins * 4 bytes of shared memory.
template <typename T>
__global__ void histogram(const T* values, long long n, double low, double high, unsigned long long* counts, int bins) {
    extern __shared__ unsigned block_counts[];
    for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) block_counts[bin] = 0;
    __syncthreads();

    long long stride = gridDim.x * (long long)blockDim.x;
    for (long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x; i < n; i += stride) {
        double position = (values[i] - low) * bins / (high - low);
        if (position >= 0 && position < bins) atomicAdd(&block_counts[(int)position], 1u);
    }
    __syncthreads();

    for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) {
        atomicAdd(&counts[bin], (unsigned long long)block_counts[bin]);
    }
}
