// Cooperative groups.

namespace cooperative_groups {

// A block, or a tile of a size that is known only as it runs.
struct thread_group {
  unsigned rank, count;
  __device__ unsigned thread_rank() const { return rank; }
  __device__ unsigned num_threads() const { return count; }
  __device__ unsigned size() const { return count; }
  __device__ void sync() const { __syncthreads(); }
};

struct thread_block {
  __device__ static unsigned thread_rank() { return __gs_thread(); }
  __device__ static unsigned num_threads() { return __gs_threads(); }
  __device__ static unsigned size() { return num_threads(); }
  __device__ static dim3 group_index() { return blockIdx; }
  __device__ static dim3 thread_index() { return threadIdx; }
  __device__ static dim3 dim_threads() { return blockDim; }
  __device__ static dim3 group_dim() { return blockDim; }
  __device__ static void sync() { __syncthreads(); }
  __device__ operator thread_group() const { return {thread_rank(), size()}; }
};

struct grid_group {
  __device__ static uint64_t block_rank() {
    return (uint64_t(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  }
  __device__ static uint64_t num_blocks() { return uint64_t(gridDim.x) * gridDim.y * gridDim.z; }
  __device__ static uint64_t thread_rank() { return block_rank() * __gs_threads() + __gs_thread(); }
  __device__ static uint64_t num_threads() { return num_blocks() * __gs_threads(); }
  __device__ static uint64_t size() { return num_threads(); }
  __device__ static dim3 block_index() { return blockIdx; }
  __device__ static dim3 dim_blocks() { return gridDim; }
  __device__ static void sync();
};

template <unsigned kSize, class Parent = void>
struct thread_block_tile {
  unsigned rank_in_parent, parent_size;

  __device__ static constexpr unsigned num_threads() { return kSize; }
  __device__ static constexpr unsigned size() { return kSize; }
  __device__ static unsigned thread_rank() { return __gs_lane(kSize); }
  __device__ unsigned meta_group_rank() const { return rank_in_parent / kSize; }
  __device__ unsigned meta_group_size() const { return (parent_size + kSize - 1) / kSize; }
  __device__ static void sync() { __syncwarp(); }
  __device__ operator thread_group() const { return {thread_rank(), kSize}; }
  template <class Other>
  __device__ operator thread_block_tile<kSize, Other>() const { return {rank_in_parent, parent_size}; }

  __device__ static constexpr int width() {
    static_assert(kSize <= warpSize, "a tile of more than 32 threads cannot shuffle, vote or reduce");
    return kSize;
  }
  __device__ static unsigned mask() { return __gs_group(width()); }
  template <class T> __device__ static T shfl(T x, int rank) { return __shfl_sync(mask(), x, rank, width()); }
  template <class T> __device__ static T shfl_up(T x, unsigned by) { return __shfl_up_sync(mask(), x, by, width()); }
  template <class T> __device__ static T shfl_down(T x, unsigned by) { return __shfl_down_sync(mask(), x, by, width()); }
  template <class T> __device__ static T shfl_xor(T x, unsigned bits) { return __shfl_xor_sync(mask(), x, bits, width()); }

  // From a bit for each lane of the warp to one for each of the tile.
  __device__ static unsigned own(unsigned bits) { return bits >> (__gs_lane() & -width()) & ~0u >> (32 - kSize); }
  __device__ static unsigned ballot(int holds) { return own(__gs_ballot(mask(), holds)); }
  __device__ static int any(int holds) { return ballot(holds) != 0; }
  __device__ static int all(int holds) { return ballot(!holds) == 0; }
  template <class T> __device__ static unsigned match_any(T x) { return own(__match_any_sync(mask(), x)); }
};

__device__ inline thread_block this_thread_block() { return {}; }
__device__ inline grid_group this_grid() { return {}; }
template <class Group> __device__ void sync(const Group& group) { group.sync(); }

template <unsigned kSize, class Parent>
__device__ thread_block_tile<kSize, Parent> tiled_partition(const Parent& parent) {
  return {parent.thread_rank(), parent.size()};
}
__device__ inline thread_group tiled_partition(thread_group parent, unsigned size) {
  return {parent.thread_rank() % size, size};
}

#define __GS_COMBINER(name, combined) \
  template <class T> struct name { __device__ T operator()(T a, T b) const { return combined; } };
__GS_COMBINER(plus, a + b) __GS_COMBINER(less, b < a ? b : a) __GS_COMBINER(greater, a < b ? b : a)
__GS_COMBINER(bit_and, a & b) __GS_COMBINER(bit_or, a | b) __GS_COMBINER(bit_xor, a ^ b)

template <unsigned kSize, class Parent, class T, class Op>
__device__ T reduce(const thread_block_tile<kSize, Parent>& tile, T value, Op op) {
  for (int distance = kSize / 2; distance > 0; distance /= 2) {
    value = op(value, tile.shfl_xor(value, distance));
  }
  return value;
}

template <unsigned kSize, class Parent, class T, class Op = plus<T>>
__device__ T inclusive_scan(const thread_block_tile<kSize, Parent>& tile, T value, Op op = Op()) {
  return __gs_scan_lanes(value, op, tile.width());
}

template <unsigned kSize, class Parent, class T, class Op = plus<T>>
__device__ T exclusive_scan(const thread_block_tile<kSize, Parent>& tile, T value, Op op = Op()) {
  const T before = tile.shfl_up(inclusive_scan(tile, value, op), 1);
  return tile.thread_rank() == 0 ? T() : before;
}

}  // namespace cooperative_groups

namespace cg = cooperative_groups;
