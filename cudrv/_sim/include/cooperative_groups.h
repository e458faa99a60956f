// Blocks, grids and tiles of up to a warp, with the reductions and scans of a tile.
#pragma once

namespace cooperative_groups {

struct thread_block {
    static void sync() { __syncthreads(); }
    static unsigned thread_rank() { return cudrv_sim::thread_rank(); }
    static unsigned num_threads() { return blockDim.x * blockDim.y * blockDim.z; }
    static unsigned size() { return num_threads(); }
    static dim3 group_index() { return blockIdx; }
    static dim3 thread_index() { return threadIdx; }
    static dim3 dim_threads() { return blockDim; }
    static dim3 group_dim() { return blockDim; }
};

struct grid_group {
    using Count = unsigned long long;
    static bool is_valid() { return cudrv_sim::builtins()->cooperative; }
    static void sync() { cudrv_sim::services().sync_grid(); }
    static Count block_rank() { return (Count(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x; }
    static Count thread_rank() { return block_rank() * thread_block::size() + thread_block::thread_rank(); }
    static Count num_blocks() { return Count(gridDim.x) * gridDim.y * gridDim.z; }
    static Count num_threads() { return num_blocks() * thread_block::size(); }
    static Count size() { return num_threads(); }
    static dim3 block_index() { return blockIdx; }
    static dim3 dim_blocks() { return gridDim; }
    static dim3 group_dim() { return gridDim; }
};

template <unsigned width, class Parent = void>
class thread_block_tile {
    static_assert(width <= 32, "the simulator's tiles are at most a warp");
    unsigned parent_rank, parent_size;

    static unsigned first_lane() { return cudrv_sim::lane() / width * width; }
    static unsigned mask() { return ~0u >> (32 - width) << first_lane(); }

  public:
    thread_block_tile(unsigned rank, unsigned size) : parent_rank(rank), parent_size(size) {}
    template <class Other>
    thread_block_tile(const thread_block_tile<width, Other>& tile)
        : parent_rank(tile.meta_group_rank() * width), parent_size(tile.meta_group_size() * width) {}

    static void sync() { __syncwarp(mask()); }
    static unsigned thread_rank() { return cudrv_sim::lane() % width; }
    static constexpr unsigned num_threads() { return width; }
    static constexpr unsigned size() { return width; }
    unsigned meta_group_rank() const { return parent_rank / width; }
    unsigned meta_group_size() const { return (parent_size + width - 1) / width; }

    template <class T> T shfl(T value, int source) const { return __shfl_sync(mask(), value, source, width); }
    template <class T> T shfl_up(T value, unsigned by) const { return __shfl_up_sync(mask(), value, by, width); }
    template <class T> T shfl_down(T value, unsigned by) const { return __shfl_down_sync(mask(), value, by, width); }
    template <class T> T shfl_xor(T value, unsigned by) const { return __shfl_xor_sync(mask(), value, by, width); }
    template <class T> unsigned match_any(T value) const { return __match_any_sync(mask(), value) >> first_lane(); }
    unsigned ballot(int predicate) const { return __ballot_sync(mask(), predicate) >> first_lane(); }
    int any(int predicate) const { return __any_sync(mask(), predicate); }
    int all(int predicate) const { return __all_sync(mask(), predicate); }
};

inline thread_block this_thread_block() { return {}; }
inline grid_group this_grid() { return {}; }

template <unsigned width, class Parent>
thread_block_tile<width, Parent> tiled_partition(const Parent& parent) {
    return {unsigned(parent.thread_rank()), unsigned(parent.size())};
}

template <class Group> void sync(const Group& group) { group.sync(); }

template <class T> struct plus { T operator()(T a, T b) const { return a + b; } };
template <class T> struct less { T operator()(T a, T b) const { return b < a ? b : a; } };
template <class T> struct greater { T operator()(T a, T b) const { return a < b ? b : a; } };
template <class T> struct bit_and { T operator()(T a, T b) const { return a & b; } };
template <class T> struct bit_or { T operator()(T a, T b) const { return a | b; } };
template <class T> struct bit_xor { T operator()(T a, T b) const { return a ^ b; } };

template <class Tile, class T, class Combine>
T reduce(const Tile& tile, T value, Combine combine) {
    for (unsigned step = tile.size() / 2; step; step /= 2) value = combine(value, tile.shfl_xor(value, step));
    return value;
}

template <class Tile, class T, class Combine = plus<T>>
T inclusive_scan(const Tile& tile, T value, Combine combine = {}) {
    for (unsigned step = 1; step < tile.size(); step *= 2) {
        const T earlier = tile.shfl_up(value, step);
        if (tile.thread_rank() >= step) value = combine(earlier, value);
    }
    return value;
}

template <class Tile, class T, class Combine = plus<T>>
T exclusive_scan(const Tile& tile, T value, Combine combine = {}) {
    const T earlier = tile.shfl_up(inclusive_scan(tile, value, combine), 1);
    return tile.thread_rank() ? earlier : T{};
}

}  // namespace cooperative_groups
