// CUB's reductions and scans of a warp or a block. They use shared memory of their own, and leave
// their TempStorage alone.

namespace cub {

enum BlockReduceAlgorithm {
  BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY, BLOCK_REDUCE_RAKING, BLOCK_REDUCE_WARP_REDUCTIONS
};
enum BlockScanAlgorithm { BLOCK_SCAN_RAKING, BLOCK_SCAN_RAKING_MEMOIZE, BLOCK_SCAN_WARP_SCANS };

template <class Key, class Value>
struct KeyValuePair {
  Key key;
  Value value;
  KeyValuePair() = default;
  __GS_ANY KeyValuePair(Key key, Value value) : key(key), value(value) {}
};

#define __GS_FUNCTOR(name, combined) \
  struct name { template <class T> __GS_ANY T operator()(T a, T b) const { return combined; } };
__GS_FUNCTOR(Sum, a + b) __GS_FUNCTOR(Max, b > a ? b : a) __GS_FUNCTOR(Min, b < a ? b : a)
__GS_FUNCTOR(ArgMax, b.value > a.value || (b.value == a.value && b.key < a.key) ? b : a)
__GS_FUNCTOR(ArgMin, b.value < a.value || (b.value == a.value && b.key < a.key) ? b : a)

#define __GS_COLLECTIVE(name)              \
  struct TempStorage { char unused; };     \
  name() = default;                        \
  __device__ name(TempStorage&) {}

template <class T, int kWidth = warpSize, int = 0>
struct WarpReduce {
  static_assert((kWidth & (kWidth - 1)) == 0, "a logical warp must have a power of two of threads");
  __GS_COLLECTIVE(WarpReduce)

  // Only the first lane has the result.
  template <class Op>
  __device__ T Reduce(T value, Op op, int valid = kWidth) {
    for (int distance = 1; distance < kWidth; distance *= 2) {
      const T other = __gs_shuffle(__gs_group(kWidth), value, distance);
      if (valid >= kWidth || (__gs_lane(kWidth) ^ distance) < valid) value = op(value, other);
    }
    return value;
  }
  __device__ T Sum(T value, int valid = kWidth) { return Reduce(value, cub::Sum(), valid); }
};

template <class T, int kWidth = warpSize, int = 0>
struct WarpScan {
  static_assert((kWidth & (kWidth - 1)) == 0, "a logical warp must have a power of two of threads");
  __GS_COLLECTIVE(WarpScan)

  __device__ T Broadcast(T value, int lane) { return __shfl_sync(__gs_group(kWidth), value, lane, kWidth); }

  template <class Op>
  __device__ void Scan(T in, T& inclusive, T& exclusive, Op op) {
    inclusive = __gs_scan_lanes(in, op, kWidth);
    exclusive = __shfl_up_sync(__gs_group(kWidth), inclusive, 1, kWidth);
  }
  template <class Op>
  __device__ void InclusiveScan(T in, T& out, Op op) { out = __gs_scan_lanes(in, op, kWidth); }
  template <class Op>
  __device__ void InclusiveScan(T in, T& out, Op op, T& total) {
    InclusiveScan(in, out, op);
    total = Broadcast(out, kWidth - 1);
  }
  template <class Op>
  __device__ void ExclusiveScan(T in, T& out, T first, Op op, T& total) {
    ExclusiveScan(in, out, op, total);
    out = __gs_lane(kWidth) == 0 ? first : T(op(first, out));
  }
  template <class Op>
  __device__ void ExclusiveScan(T in, T& out, Op op, T& total) {
    Scan(in, total, out, op);
    total = Broadcast(total, kWidth - 1);
  }
  template <class Op>
  __device__ void ExclusiveScan(T in, T& out, T first, Op op) { ExclusiveScan(in, out, first, op, in); }
  template <class Op>
  __device__ void ExclusiveScan(T in, T& out, Op op) { ExclusiveScan(in, out, op, in); }

  __device__ void InclusiveSum(T in, T& out) { InclusiveScan(in, out, cub::Sum()); }
  __device__ void ExclusiveSum(T in, T& out) { ExclusiveScan(in, out, T(), cub::Sum()); }
  __device__ void InclusiveSum(T in, T& out, T& total) { InclusiveScan(in, out, cub::Sum(), total); }
  __device__ void ExclusiveSum(T in, T& out, T& total) { ExclusiveScan(in, out, T(), cub::Sum(), total); }
};

// Shares one value of each warp with the block. As bytes, since shared memory takes no constructor.
template <class T, int kWarps>
__device__ const T* __gs_by_warp(T value, bool is_giver) {
  __shared__ char bytes[kWarps * sizeof(T)];
  T* const values = reinterpret_cast<T*>(bytes);
  __syncthreads();
  if (is_giver) values[__gs_thread() / warpSize] = value;
  __syncthreads();
  return values;
}

template <class T, int kX, BlockReduceAlgorithm = BLOCK_REDUCE_WARP_REDUCTIONS, int kY = 1, int kZ = 1, int = 0>
struct BlockReduce {
  static constexpr int kThreads = kX * kY * kZ, kWarps = (kThreads + warpSize - 1) / warpSize;
  __GS_COLLECTIVE(BlockReduce)

  // Only the first thread has the result.
  template <class Op>
  __device__ T Reduce(T value, Op op, int valid = kThreads) {
    const int in_warp = valid % warpSize == 0 ? warpSize : valid - int(__gs_thread() & -warpSize);
    value = WarpReduce<T>().Reduce(value, op, in_warp);
    if constexpr (kWarps > 1) {
      const T* const parts = __gs_by_warp<T, kWarps>(value, __gs_lane() == 0);
      if (__gs_thread() == 0) {
        for (int warp = 1; warp < kWarps && warp * warpSize < valid; ++warp) value = op(value, parts[warp]);
      }
    }
    return value;
  }
  template <int kItems, class Op>
  __device__ T Reduce(T (&values)[kItems], Op op) {
    T value = values[0];
    for (int i = 1; i < kItems; ++i) value = op(value, values[i]);
    return Reduce(value, op);
  }
  __device__ T Sum(T value, int valid = kThreads) { return Reduce(value, cub::Sum(), valid); }
  template <int kItems> __device__ T Sum(T (&values)[kItems]) { return Reduce(values, cub::Sum()); }
};

template <class T, int kX, BlockScanAlgorithm = BLOCK_SCAN_RAKING, int kY = 1, int kZ = 1, int = 0>
struct BlockScan {
  static constexpr int kThreads = kX * kY * kZ, kWarps = (kThreads + warpSize - 1) / warpSize;
  __GS_COLLECTIVE(BlockScan)

  template <class Op> using IfOperator = decltype((*(Op*)nullptr)(*(T*)nullptr, *(T*)nullptr));

  // `values` is one T or an array of them, and is scanned in place. `start(total, prefix)` gives
  // whether anything stands before the block.
  template <bool kInclusive, class Values, class Op, class Start>
  __device__ static void scan(Values& values, Op op, Start start) {
    constexpr int kItems = sizeof(Values) / sizeof(T);
    T* const items = reinterpret_cast<T*>(&values);
    T own = items[0];
    for (int i = 1; i < kItems; ++i) own = op(own, items[i]);
    own = __gs_scan_lanes(own, op, warpSize);
    const T in_warp = __shfl_up_sync(~0u, own, 1);
    const T* const parts = __gs_by_warp<T, kWarps>(own, __gs_lane() == warpSize - 1 || __gs_thread() == kThreads - 1);

    T total = parts[0], before_warp = total;
    for (int warp = 1; warp < kWarps; ++warp) {
      if (warp == __gs_thread() / warpSize) before_warp = total;
      total = op(total, parts[warp]);
    }
    T prefix = total;
    bool has_prefix = start(total, prefix);
    const auto append = [&](T value) { prefix = has_prefix ? T(op(prefix, value)) : value, has_prefix = true; };
    if (__gs_thread() >= warpSize) append(before_warp);
    if (__gs_lane() > 0) append(in_warp);
    for (int i = 0; i < kItems; ++i) {
      const T before = prefix;
      append(items[i]);
      items[i] = kInclusive ? prefix : before;
    }
  }

  __device__ static T& copied(T in, T& out) { return out = in; }
  template <int kItems>
  __device__ static auto& copied(const T (&in)[kItems], T (&out)[kItems]) {
    for (int i = 0; i < kItems; ++i) out[i] = in[i];
    return out;
  }

  // The last argument of a scan takes the block's total, or is asked what stands before the block.
  __device__ static auto ending(T& wanted) {
    return [&wanted](T total, T&) { return wanted = total, false; };
  }
  template <class Callback>
  __device__ static auto ending(Callback& callback) {
    return [&callback](T total, T& prefix) {
      if (__gs_thread() < warpSize) prefix = callback(total);
      return prefix = *__gs_by_warp<T, 1>(prefix, __gs_thread() == 0), true;
    };
  }

  template <class In, class Out, class Op, class End>
  __device__ void InclusiveScan(const In& in, Out& out, Op op, End& end) { scan<true>(copied(in, out), op, ending(end)); }
  template <class In, class Out, class Op, class End, class = IfOperator<Op>>
  __device__ void ExclusiveScan(const In& in, Out& out, Op op, End& end) { scan<false>(copied(in, out), op, ending(end)); }
  template <class In, class Out, class Op>
  __device__ void ExclusiveScan(const In& in, Out& out, T first, Op op, T& wanted) {
    scan<false>(copied(in, out), op, [&](T total, T& prefix) { return wanted = total, prefix = first, true; });
  }

  template <class In, class Out, class Op>
  __device__ void InclusiveScan(const In& in, Out& out, Op op) { T total; InclusiveScan(in, out, op, total); }
  template <class In, class Out, class Op>
  __device__ void ExclusiveScan(const In& in, Out& out, Op op) { T total; ExclusiveScan(in, out, op, total); }
  template <class In, class Out, class Op, class = IfOperator<Op>>
  __device__ void ExclusiveScan(const In& in, Out& out, T first, Op op) { T total; ExclusiveScan(in, out, first, op, total); }

  template <class In, class Out, class... End>
  __device__ void InclusiveSum(const In& in, Out& out, End&... end) { InclusiveScan(in, out, cub::Sum(), end...); }
  template <class In, class Out>
  __device__ void ExclusiveSum(const In& in, Out& out) { ExclusiveScan(in, out, T(), cub::Sum()); }
  template <class In, class Out>
  __device__ void ExclusiveSum(const In& in, Out& out, T& total) { ExclusiveScan(in, out, T(), cub::Sum(), total); }
  template <class In, class Out, class Callback>
  __device__ void ExclusiveSum(const In& in, Out& out, Callback& callback) { ExclusiveScan(in, out, cub::Sum(), callback); }
};

}  // namespace cub
