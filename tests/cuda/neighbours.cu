// Kernels in which several threads read one element, or add to it.

// One step of diffusion whose rate grows with the value.
__global__ void stencil(const float* u, float* next, float rate, int height, int width) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x;
  const int y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x < 1 || y < 1 || x >= width - 1 || y >= height - 1) return;
  const int i = y * width + x;
  const float curve = u[i - 1] + u[i + 1] + u[i - width] + u[i + width] - 4 * u[i];
  next[i] = u[i] + rate * (1 + u[i] * u[i]) * curve;
}

// Each value is shared between its two nearest bins.
__global__ void histogram(const float* x, const float* weight, float* bins, int* counts, int n,
                          int size) {
  GPU_1D_KERNEL_LOOP(i, n) {
    const float place = x[i] * (size - 1);
    const int low = min((int)place, size - 2);
    atomicAdd(&bins[low], weight[i] * (low + 1 - place));
    atomicAdd(bins + low + 1, weight[i] * (place - low));
    atomicAdd(&counts[low], 1);
  }
}

// Softened gravity. A body is its position and its mass.
__global__ void nbody(const float4* bodies, float3* force, float softening, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  const float4 self = bodies[i];
  float3 pull = {0, 0, 0};
  for (int j = 0; j < n; ++j) {
    const float4 other = bodies[j];
    const float dx = other.x - self.x, dy = other.y - self.y, dz = other.z - self.z;
    const float inverse = rsqrtf(dx * dx + dy * dy + dz * dz + softening);
    const float strength = other.w * inverse * inverse * inverse;
    pull.x += strength * dx;
    pull.y += strength * dy;
    pull.z += strength * dz;
  }
  force[i] = make_float3(self.w * pull.x, self.w * pull.y, self.w * pull.z);
}

__global__ void sparse_product(const int* starts, const long long* columns, const float* entries,
                               const float* x, float* y) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  for (int k = starts[row]; k < starts[row + 1]; ++k) y[row] += entries[k] * x[columns[k]];
}

__constant__ float kTaps[2][2] = {{0.5f, -0.25f}, {2}};

__global__ void volume(const float* in, float* out, int depth, int height, int width) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  const int z = blockIdx.z * blockDim.z + threadIdx.z;
  if (x < width && y < height && z < depth) {
    const int i = (z * height + y) * width + x;
    out[i] = tanhf(in[i]) * kTaps[z & 1][y & 1] + in[i] * x;
  }
}

// Even cells change in place, from odd ones that threads of other blocks read too.
__global__ void red_black(float* u, int n) {
  const int i = 2 * (blockIdx.x * blockDim.x + threadIdx.x + 1);
  if (i + 1 < n) u[i] = u[i] * u[i - 1] + sinf(u[i + 1]);
}
