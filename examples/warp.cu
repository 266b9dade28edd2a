// Samples images (B, H, W, C) at points (B, h, w, 2), each an x and a y. Outside an image it is 0.
// The grid's z counts the images.
__global__ void warp(const float* images, const float* points, float* out, int height, int width,
                     int channels, int out_height, int out_width) {
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  const int row = blockIdx.y * blockDim.y + threadIdx.y;
  if (column >= out_width || row >= out_height) return;

  const int pixel = (blockIdx.z * out_height + row) * out_width + column;
  const float x = points[2 * pixel], y = points[2 * pixel + 1];
  if (!(x >= -1 && x < width && y >= -1 && y < height)) return;

  const int left = floorf(x), top = floorf(y);
  const float across = x - left, down = y - top;
  const float* image = images + blockIdx.z * height * width * channels;
  const int corner = (top * width + left) * channels, below = width * channels;
  const bool has_left = left >= 0, has_right = left + 1 < width;
  const bool has_top = top >= 0, has_bottom = top + 1 < height;
  for (int c = 0; c < channels; ++c) {
    const float a = has_top && has_left ? image[corner + c] : 0;
    const float b = has_top && has_right ? image[corner + channels + c] : 0;
    const float e = has_bottom && has_left ? image[corner + below + c] : 0;
    const float f = has_bottom && has_right ? image[corner + below + channels + c] : 0;
    const float upper = a + across * (b - a), lower = e + across * (f - e);
    out[pixel * channels + c] = upper + down * (lower - upper);
  }
}
