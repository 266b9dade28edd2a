// Neural rendering: encodings, splats and samples along rays.

#include <cooperative_groups.h>

#include <cstdint>
#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>

namespace cg = cooperative_groups;

struct GridOptions {
  int levels;
  uint32_t table_size;
  float growth = 2.0f;
  bool smooth = false;

  __device__ float zoom(int level) const { return powf(growth, (float)level); }
};

inline __device__ float3 operator-(float3 a, float3 b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }
inline __device__ float3 operator*(float3 a, float3 b) { return {a.x * b.x, a.y * b.y, a.z * b.z}; }
inline __device__ float3 operator*(float k, float3 a) { return {k * a.x, k * a.y, k * a.z}; }
inline __device__ void operator+=(float3& a, float3 b) {
  a = make_float3(a.x + b.x, a.y + b.y, a.z + b.z);
}

// Coarse levels fit in the table whole, and so are spared the collisions of a hash.
__device__ uint32_t slot_of(uint3 node, uint3 nodes, uint32_t table_size) {
  if ((uint64_t)nodes.x * nodes.y * nodes.z <= table_size) {
    return (node.z * nodes.y + node.y) * nodes.x + node.x;
  }
  return (node.x * 73856093u ^ node.y * 19349663u ^ node.z * 83492791u) % table_size;
}

// A thread encodes one point at level blockIdx.y. The points are inside the unit cube at `origin`,
// and the table is (levels, table_size, kFeatures).
template <int kFeatures>
__global__ void hash_grid(const float3* __restrict__ points, const float* __restrict__ table,
                          float* __restrict__ out, int n, const float3 origin,
                          const int3 resolution, const GridOptions options) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x, level = blockIdx.y;
  if (i >= n) return;
  table += (size_t)level * options.table_size * kFeatures;

  const float3 cells = options.zoom(level) * make_float3(resolution.x, resolution.y, resolution.z);
  const uint3 nodes = make_uint3(ceilf(cells.x) + 1, ceilf(cells.y) + 1, ceilf(cells.z) + 1);
  const float3 at = (points[i] - origin) * cells;
  const uint3 cell =
      make_uint3(__float2uint_rd(at.x), __float2uint_rd(at.y), __float2uint_rd(at.z));
  float fraction[3] = {at.x - cell.x, at.y - cell.y, at.z - cell.z};
  if (options.smooth) {
    for (float& f : fraction) f = f * f * (3.0f - 2.0f * f);
  }

  float features[kFeatures] = {};
#pragma unroll
  for (uint32_t corner = 0; corner < 8; ++corner) {
    float weight = 1.0f;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      weight *= corner >> axis & 1 ? fraction[axis] : 1.0f - fraction[axis];
    }
    const uint3 node{cell.x + (corner & 1), cell.y + (corner >> 1 & 1), cell.z + (corner >> 2)};
    const float* entry = table + slot_of(node, nodes, options.table_size) * kFeatures;
#pragma unroll
    for (int f = 0; f < kFeatures; ++f) features[f] += weight * __ldg(entry + f);
  }
#pragma unroll
  for (int f = 0; f < kFeatures; ++f)
    out[(i * options.levels + level) * kFeatures + f] = features[f];
}

struct Splat {
  float2 centre;
  float4 shape;  // The inverse covariance as xx, xy and yy, and then the opacity.
  float3 colour;

  __device__ float alpha_at(float2 pixel) const {
    const float dx = pixel.x - centre.x, dy = pixel.y - centre.y;
    const float distance = 0.5f * (shape.x * dx * dx + shape.z * dy * dy) + shape.y * dx * dy;
    return fminf(shape.w * __expf(-distance), 0.99f);
  }
};

// Blends Gaussians from front to back. A block takes a square of pixels, whose splats are listed
// by depth in its span of `order`, and fetches them a batch at a time until all pixels are opaque.
template <int kSide>
__global__ void __launch_bounds__(kSide* kSide)
    splat_tiles(const int2* __restrict__ spans, const int* __restrict__ order,
                const float2* __restrict__ centres, const float4* __restrict__ shapes,
                const float3* __restrict__ colours, float3* __restrict__ image,
                float* __restrict__ coverage, int2 size, float3 background, float least_light) {
  constexpr int kBatch = kSide * kSide;
  __shared__ Splat batch[kBatch];

  auto block = cg::this_thread_block();
  const dim3 tile = block.group_index(), within = block.thread_index();
  const int x = tile.x * kSide + within.x, y = tile.y * kSide + within.y;
  const float2 pixel = {x + 0.5f, y + 0.5f};
  const int2 span = spans[tile.y * gridDim.x + tile.x];

  // Threads beyond the image's edge stay, to help with the fetching.
  const bool is_inside = x < size.x && y < size.y;
  bool finished = !is_inside;
  float light = 1.0f;
  float3 colour = {};

  for (int start = span.x; start < span.y; start += kBatch) {
    // This is also the barrier that lets the last batch be overwritten.
    if (__syncthreads_count(finished) == kBatch) break;
    const int count = min(kBatch, span.y - start), rank = block.thread_rank();
    if (rank < count) {
      const int id = order[start + rank];
      batch[rank] = Splat{centres[id], shapes[id], colours[id]};
    }
    block.sync();

    for (int j = 0; j < count && !finished; ++j) {
      const Splat& splat = batch[j];
      const float alpha = splat.alpha_at(pixel);
      if (alpha < 1.0f / 255.0f) continue;
      colour += alpha * light * splat.colour;
      light *= 1.0f - alpha;
      finished = light < least_light;
    }
  }

  if (is_inside) {
    colour += light * background;
    image[y * size.x + x] = colour;
    coverage[y * size.x + x] = 1.0f - light;
  }
}

__device__ __forceinline__ float inclusive_warp_sum(float value, int lane) {
#pragma unroll
  for (int reach = 1; reach < 32; reach <<= 1) {
    const float earlier = __shfl_up_sync(0xffffffff, value, reach);
    if (lane >= reach) value += earlier;
  }
  return value;
}

// The share of each sample in its ray's colour. A warp takes a ray, of any length.
__global__ void ray_weights(const int* __restrict__ starts, const float* __restrict__ density,
                            const float* __restrict__ step, float* __restrict__ weights,
                            float* __restrict__ opacity, int rays) {
  const int ray = (blockIdx.x * blockDim.x + threadIdx.x) / warpSize, lane = threadIdx.x & 31;
  if (ray >= rays) return;

  const int end = starts[ray + 1];
  float carried = 0.0f;
  for (int i = starts[ray] + lane; !__all_sync(0xffffffff, i >= end); i += warpSize) {
    const float own = i < end ? density[i] * step[i] : 0.0f;
    const float depth = carried + inclusive_warp_sum(own, lane);
    if (i < end) weights[i] = expf(own - depth) * -expm1f(-own);
    carried = __shfl_sync(0xffffffff, depth, 31);
  }
  // All lanes agree on this.
  opacity[ray] = -expm1f(-carried);
}

// How far apart a ray's weights lie: the sum over all pairs of intervals, in linear time. The block
// is (kLanes, kRays), and a ray has one more edge than it has samples.
template <int kLanes, int kRays>
__global__ void distortion_loss(const float* __restrict__ weights, const float* __restrict__ edges,
                                float* __restrict__ loss, int rays, int samples) {
  typedef cub::WarpScan<float, kLanes> WarpScan;
  typedef cub::WarpReduce<float, kLanes> WarpReduce;
  __shared__ typename WarpScan::TempStorage weight_storage[kRays], moment_storage[kRays];
  __shared__ typename WarpReduce::TempStorage sum_storage[kRays];

  const int ray = blockIdx.x * kRays + threadIdx.y;
  if (ray >= rays) return;
  weights += ray * samples;
  edges += ray * (samples + 1);

  float weight_so_far = 0.0f, moment_so_far = 0.0f, sum = 0.0f;
  for (int start = 0; start < samples; start += kLanes) {
    const int i = start + threadIdx.x;
    float w = 0.0f, middle = 0.0f, length = 0.0f;
    if (i < samples) {
      w = weights[i];
      middle = 0.5f * (edges[i] + edges[i + 1]);
      length = edges[i + 1] - edges[i];
    }
    float weight, moment, all_weight, all_moment;
    WarpScan(weight_storage[threadIdx.y]).ExclusiveSum(w, weight, all_weight);
    WarpScan(moment_storage[threadIdx.y]).InclusiveSum(w * middle, moment, all_moment);
    __syncwarp();
    sum += 2.0f * w * (middle * (weight_so_far + weight + w) - (moment_so_far + moment));
    sum += w * w * length / 3.0f;
    weight_so_far += all_weight;
    moment_so_far += all_moment;
  }
  sum = WarpReduce(sum_storage[threadIdx.y]).Sum(sum);
  if (threadIdx.x == 0) loss[ray] = sum;
}
