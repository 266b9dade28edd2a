// Point clouds, detection and optical flow.

#include <cuda_runtime.h>

#include <cmath>
#include <initializer_list>

#define FULL_MASK 0xffffffffu

// For each centre, the first `limit` points within the radius, as offsets in units of it. Unfilled
// places repeat the first, or are zero if there is none. The block is (32, centres in a block).
__global__ void ball_group(const float* __restrict__ points, const float* __restrict__ centres,
                           float* __restrict__ groups, int* __restrict__ counts, int n, int m,
                           int limit, float radius) {
  const int lane = threadIdx.x, c = blockIdx.x * blockDim.y + threadIdx.y;
  if (c >= m) return;
  const float cx = centres[3 * c], cy = centres[3 * c + 1], cz = centres[3 * c + 2];
  float3* group = reinterpret_cast<float3*>(groups) + c * limit;
  const unsigned lanes_below = (1u << lane) - 1;

  float3 filler = make_float3(0.0f, 0.0f, 0.0f);
  int found = 0;
  for (int base = 0; base < n && found < limit; base += 32) {
    const float* p = points + 3 * min(base + lane, n - 1);
    const float3 d = make_float3((p[0] - cx) / radius, (p[1] - cy) / radius, (p[2] - cz) / radius);
    const bool is_near = base + lane < n && d.x * d.x + d.y * d.y + d.z * d.z < 1.0f;
    if (!__any_sync(FULL_MASK, is_near)) continue;

    const unsigned hits = __ballot_sync(FULL_MASK, is_near);
    if (found == 0) {
      const int leader = __ffs(hits) - 1;
      filler.x = __shfl_sync(FULL_MASK, d.x, leader);
      filler.y = __shfl_sync(FULL_MASK, d.y, leader);
      filler.z = __shfl_sync(FULL_MASK, d.z, leader);
    }
    const int place = found + __popc(hits & lanes_below);
    if (is_near && place < limit) group[place] = d;
    found += __popc(hits);
  }
  for (int place = found + lane; place < limit; place += 32) group[place] = filler;
  if (lane == 0) counts[c] = min(found, limit);
}

// A set with open addressing, whose capacity is a power of two and above the number of keys.
class KeySet {
 public:
  static constexpr int kEmpty = -1;

  __device__ KeySet(int* slots, int capacity) : slots_(slots), mask_(capacity - 1) {}

  // True for just one of the threads that bring a key.
  __device__ bool insert(int key) {
    for (unsigned slot = key * 2654435761u >> 8;; ++slot) {
      const int seen = atomicCAS(&slots_[slot & mask_], kEmpty, key);
      if (seen == kEmpty) return true;
      if (seen == key) return false;
    }
  }

 private:
  int* slots_;
  unsigned mask_;
};

// Sums lidar returns (x, y, z, intensity) into upright pillars, each relative to its voxel's
// centre. Notes each pillar's first point and highest voxel, and counts the pillars and voxels in
// use.
__global__ void scatter_pillars(const float4* __restrict__ points, float* sums, int* first_point,
                                int* top_voxel, int* totals, int* occupied, int* slots, int n,
                                int capacity, float3 origin, float3 voxel, int3 shape) {
  KeySet voxels(slots, capacity);
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    const float4 p = __ldg(&points[i]);
    const float3 at = {(p.x - origin.x) / voxel.x, (p.y - origin.y) / voxel.y,
                       (p.z - origin.z) / voxel.z};
    const int x = __float2int_rd(at.x), y = __float2int_rd(at.y), z = __float2int_rd(at.z);
    if (x < 0 || x >= shape.x || y < 0 || y >= shape.y || z < 0 || z >= shape.z) continue;

    const int pillar = y * shape.x + x;
    float* sum = sums + 4 * pillar;
    for (float offset : {at.x - x, at.y - y, at.z - z}) atomicAdd(sum++, p.w * (offset - 0.5f));
    atomicAdd(sum, p.w);

    atomicMin(first_point + pillar, i);
    atomicMax(top_voxel + pillar, z);
    if (atomicExch(occupied + pillar, 1) == 0) atomicAdd(&totals[0], 1);
    if (voxels.insert(pillar * shape.z + z)) atomicAdd(&totals[1], 1);
  }
}

namespace geometry {

template <typename T>
struct Vector {
  T x, y;

  __host__ __device__ Vector(T x = 0, T y = 0) : x(x), y(y) {}
  __host__ __device__ Vector operator+(const Vector& v) const { return {x + v.x, y + v.y}; }
  __host__ __device__ Vector operator-(const Vector& v) const { return Vector(x - v.x, y - v.y); }
  __host__ __device__ Vector& operator*=(T k) {
    x *= k;
    y *= k;
    return *this;
  }
  friend __host__ __device__ Vector operator*(T k, Vector v) { return v *= k; }
};

struct Covariance {
  float xx = 0.0f, xy = 0.0f, yy = 0.0f;

  __device__ Covariance& add(const Vector<float>& v, float weight = 1.0f) {
    xx += weight * v.x * v.x;
    xy += weight * v.x * v.y;
    yy += weight * v.y * v.y;
    return *this;
  }
  __device__ float determinant() const { return xx * yy - xy * xy; }
  __device__ float squared_length(const Vector<float>& v) const {
    return (yy * v.x * v.x - 2.0f * xy * v.x * v.y + xx * v.y * v.y) / determinant();
  }
};

struct Box {
  Vector<float> centre, along, across;
  float angle;

  // From x, y, width, height and angle.
  __device__ explicit Box(const float* fields) : centre(fields[0], fields[1]), angle(fields[4]) {
    float s, c;
    sincosf(angle, &s, &c);
    along = 0.5f * fields[2] * Vector<float>(c, s);
    across = 0.5f * fields[3] * Vector<float>(-s, c);
  }

  // That of a point drawn evenly from the box.
  __device__ Covariance covariance() const {
    return Covariance().add(along, 1.0f / 3.0f).add(across, 1.0f / 3.0f);
  }

  template <typename Visit>
  __device__ void for_each_corner(Visit&& visit) const {
    for (const float u : {-1.0f, 1.0f}) {
      for (const float v : {-1.0f, 1.0f}) visit(centre + u * along + v * across);
    }
  }
};

}  // namespace geometry

// Three losses for each pair of rotated boxes: the Bhattacharyya distance of their Gaussians, how
// far the predicted corners are from the target in its own metric, and the turn between them.
__global__ void rotated_box_loss(const float* predicted, const float* wanted, float* losses,
                                 int n) {
  using namespace geometry;
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  const Box boxes[] = {Box(predicted + 5 * i), Box(wanted + 5 * i)};
  const Box &guess = boxes[0], &target = boxes[1];

  Covariance mean;
  float log_areas = 0.0f;
  for (const auto& box : boxes) {
    mean.add(box.along, 1.0f / 6.0f).add(box.across, 1.0f / 6.0f);
    log_areas += logf(box.covariance().determinant());
  }
  losses[3 * i] = mean.squared_length(guess.centre - target.centre) / 8.0f +
                  0.5f * logf(mean.determinant()) - 0.25f * log_areas;

  float reach = 0.0f;
  guess.for_each_corner([&reach, &target, metric = target.covariance()](const auto& corner) {
    reach += log1pf(metric.squared_length(corner - target.centre));
  });
  losses[3 * i + 1] = reach / 4.0f;

  // Half a turn leaves a box as it was.
  const float turn = remainderf(guess.angle - target.angle, (float)M_PI);
  losses[3 * i + 2] = turn * turn;
}

// The frame at `time` between two others, which are sampled at both ends of each pixel's flow and
// are zero beyond their edges. Frames are (height, width, kChannels).
template <int kChannels>
__global__ void interpolate_frames(const float* __restrict__ before,
                                   const float* __restrict__ after, const float2* __restrict__ flow,
                                   float* __restrict__ out, int height, int width, float time) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= width || y >= height) return;

  const auto pixel = [=](const float* frame, int row, int column) -> const float* {
    const bool is_inside = row >= 0 && row < height && column >= 0 && column < width;
    return is_inside ? frame + (row * width + column) * kChannels : nullptr;
  };
  const float* frames[2] = {before, after};
  const float2 motion = flow[y * width + x];

  float colour[kChannels] = {};
  for (int side : {0, 1}) {
    const float travel = side - time, share = side ? time : 1.0f - time;
    const float u = x + travel * motion.x, v = y + travel * motion.y;
    const int left = floorf(u), top = floorf(v);
    const float a = u - left, b = v - top;

    const float weights[] = {(1 - a) * (1 - b), a * (1 - b), (1 - a) * b, a * b};
    const float* taps[4];
    for (int k = 0; k < 4; ++k) taps[k] = pixel(frames[side], top + k / 2, left + k % 2);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (!taps[k]) continue;
      for (int c = 0; c < kChannels; ++c) colour[c] += share * weights[k] * taps[k][c];
    }
  }
  float* to = out + (y * width + x) * kChannels;
  for (float value : colour) *to++ = value;
}
