// Types for a kernel's parameters. It includes nothing, and its private names keep clear of macros such as N and T.
#ifndef CUDRV_H
#define CUDRV_H

namespace cudrv {

// Debugging information has no namespaces, so this name is what tells a view from a struct that looks like one.
typedef long long cudrv_index;

// An array in any layout. Strides count elements, and may be negative or zero.
template <class cudrv_T, int cudrv_N> struct view {
    static_assert(cudrv_N > 0, "a view has at least one dimension: take a pointer for a single element");

    cudrv_T* data;  // the element whose indexes are all zero
    cudrv_index shape[cudrv_N];
    cudrv_index strides[cudrv_N];

    template <class... cudrv_I> __host__ __device__ cudrv_T& operator()(cudrv_I... cudrv_i) const {
        static_assert(sizeof...(cudrv_I) == cudrv_N, "a view takes one index for each of its dimensions");
        const cudrv_index cudrv_at[] = {cudrv_index(cudrv_i | 0)...};  // `| 0` refuses a float
        cudrv_index cudrv_offset = 0;
        for (int cudrv_d = 0; cudrv_d < cudrv_N; ++cudrv_d) cudrv_offset += cudrv_at[cudrv_d] * strides[cudrv_d];
        return data[cudrv_offset];
    }

    // Whether there is an element at these indexes.
    template <class... cudrv_I> __host__ __device__ bool contains(cudrv_I... cudrv_i) const {
        static_assert(sizeof...(cudrv_I) == cudrv_N, "a view takes one index for each of its dimensions");
        const cudrv_index cudrv_at[] = {cudrv_index(cudrv_i | 0)...};
        for (int cudrv_d = 0; cudrv_d < cudrv_N; ++cudrv_d)
            if (cudrv_at[cudrv_d] < 0 || cudrv_at[cudrv_d] >= shape[cudrv_d]) return false;
        return true;
    }

    __host__ __device__ cudrv_index size() const {
        cudrv_index cudrv_count = 1;
        for (int cudrv_d = 0; cudrv_d < cudrv_N; ++cudrv_d) cudrv_count *= shape[cudrv_d];
        return cudrv_count;
    }

    template <class cudrv_U, class = decltype(static_cast<cudrv_U (*)[1]>((cudrv_T(*)[1]) nullptr))>
    __host__ __device__ operator view<cudrv_U, cudrv_N>() const {
        view<cudrv_U, cudrv_N> cudrv_same = {data, {}, {}};
        for (int cudrv_d = 0; cudrv_d < cudrv_N; ++cudrv_d) {
            cudrv_same.shape[cudrv_d] = shape[cudrv_d];
            cudrv_same.strides[cudrv_d] = strides[cudrv_d];
        }
        return cudrv_same;
    }
};

}  // namespace cudrv

#endif
