// Barriers, shuffles and votes. meetings.py brings the lanes of a mask together. A thread that is not
// there gives 0.

__device__ void __syncthreads();
__device__ int __syncthreads_count(int holds);
__device__ inline int __syncthreads_or(int holds) { return __syncthreads_count(holds) != 0; }
__device__ inline int __syncthreads_and(int holds) { return __syncthreads_count(!holds) == 0; }
__device__ inline void __syncwarp(unsigned = ~0u) { __syncthreads(); }
// Other threads of the block see nothing before a barrier anyway.
__device__ inline void __threadfence_block() {}
__device__ inline void __nanosleep(unsigned) {}
__device__ void __threadfence(), __threadfence_system();

// The value of lane `own ^ distance`.
template <class T> __device__ T __gs_shuffle(unsigned mask, T value, int distance);
__device__ unsigned __gs_ballot(unsigned mask, bool holds);

__device__ inline unsigned __gs_thread() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}
__device__ inline unsigned __gs_threads() { return blockDim.x * blockDim.y * blockDim.z; }
__device__ inline int __gs_lane(int width = warpSize) { return __gs_thread() & (width - 1); }
// The mask of a thread's own group of `width` lanes.
__device__ inline unsigned __gs_group(int width) {
  return width == warpSize ? ~0u : ~(~0u << width) << (__gs_lane() & -width);
}

template <class T>
__device__ T __shfl_sync(unsigned mask, T value, int lane, int width = warpSize) {
  return __gs_shuffle(mask, value, (__gs_thread() ^ lane) & (width - 1));
}

template <class T>
__device__ T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  const unsigned lane = __gs_lane(width);
  return __gs_shuffle(mask, value, lane >= delta ? lane ^ (lane - delta) : 0);
}

template <class T>
__device__ T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  const unsigned lane = __gs_lane(width);
  return __gs_shuffle(mask, value, delta < width - lane ? lane ^ (lane + delta) : 0);
}

// It reaches earlier groups of `width` lanes, but no later ones.
template <class T>
__device__ T __shfl_xor_sync(unsigned mask, T value, int bits, int width = warpSize) {
  bits &= warpSize - 1;
  const int lane = __gs_lane();
  return __gs_shuffle(mask, value, bits < width || (lane ^ bits) < lane ? bits : 0);
}

__device__ inline unsigned __activemask() { return __gs_ballot(0, true); }
__device__ inline unsigned __ballot_sync(unsigned mask, int holds) { return __gs_ballot(mask, holds) & mask; }
__device__ inline int __any_sync(unsigned mask, int holds) { return __ballot_sync(mask, holds) != 0; }
__device__ inline int __all_sync(unsigned mask, int holds) { return __ballot_sync(mask, !holds) == 0; }
__device__ inline int __uni_sync(unsigned mask, int holds) {
  return __all_sync(mask, holds) | __all_sync(mask, !holds);
}

template <class T>
__device__ unsigned __match_any_sync(unsigned mask, T value) {
  unsigned peers = 0;
  for (int distance = 0; distance < warpSize; ++distance) {
    peers |= unsigned(__gs_shuffle(mask, value, distance) == value) << (__gs_lane() ^ distance);
  }
  return peers & __ballot_sync(mask, true);
}

template <class T>
__device__ unsigned __match_all_sync(unsigned mask, T value, int* agree) {
  *agree = __match_any_sync(mask, value) == __ballot_sync(mask, true);
  return *agree ? mask : 0;
}

// Over the lanes in the mask, wherever they lie.
template <class T, class Op>
__device__ T __gs_reduce_lanes(unsigned mask, T value, Op op) {
  const unsigned present = __ballot_sync(mask, true);
  T total = value;
  bool is_first = true;
  for (int lane = 0; lane < warpSize; ++lane) {
    const T other = __shfl_sync(mask, value, lane);
    if (present >> lane & 1) total = is_first ? other : T(op(total, other)), is_first = false;
  }
  return total;
}
#define __GS_REDUCE(name, combined)                                          \
  template <class T> __device__ T __reduce_##name##_sync(unsigned mask, T value) { \
    return __gs_reduce_lanes(mask, value, [](T a, T b) { return combined; }); \
  }
__GS_REDUCE(add, a + b) __GS_REDUCE(min, min(a, b)) __GS_REDUCE(max, max(a, b))
__GS_REDUCE(and, a & b) __GS_REDUCE(or, a | b) __GS_REDUCE(xor, a ^ b)

// In each group of `width` lanes: all values up to a lane's own, combined in their order.
template <class T, class Op>
__device__ T __gs_scan_lanes(T value, Op op, int width) {
  for (int delta = 1; delta < width; delta *= 2) {
    const T before = __shfl_up_sync(__gs_group(width), value, delta, width);
    if (__gs_lane(width) >= delta) value = op(before, value);
  }
  return value;
}

// The forms from before the masks wait for no lane.
#define __shfl(...) __shfl_sync(0, __VA_ARGS__)
#define __shfl_up(...) __shfl_up_sync(0, __VA_ARGS__)
#define __shfl_down(...) __shfl_down_sync(0, __VA_ARGS__)
#define __shfl_xor(...) __shfl_xor_sync(0, __VA_ARGS__)
#define __ballot(holds) __gs_ballot(0, holds)
#define __any(holds) int(__ballot(holds) != 0)
#define __all(holds) int(__ballot(!(holds)) == 0)
