#include "driver.h"

#include <mutex>

namespace gs::cuda {
namespace {

// Of CUdevice_attribute.
constexpr int kMultiprocessors = 16, kMajor = 75, kMinor = 76, kMaxSharedBytesOnRequest = 97;

Card describe(int ordinal) {
  const auto attribute = [&](int which) {
    int value;
    driver().device_attribute.checked(&value, which, ordinal);
    return value;
  };
  char name[256] = {};
  size_t memory;
  driver().device_name.checked(name, sizeof(name) - 1, ordinal);
  driver().device_memory.checked(&memory, ordinal);
  return {ordinal,
          name,
          10 * attribute(kMajor) + attribute(kMinor),
          attribute(kMultiprocessors),
          static_cast<int64_t>(memory),
          attribute(kMaxSharedBytesOnRequest)};
}

}  // namespace

const Driver& driver() {
  static const Driver functions;
  return functions;
}

std::string driver_version() {
  int version;
  if (!driver().version || driver().version(&version) != 0) return "";
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

const Card& Card::current() {
  static auto* const mutex = new std::mutex;
  static auto* const cards = new std::map<int, Card>;
  int ordinal;
  driver().current_device.checked(&ordinal);
  const std::lock_guard lock(*mutex);
  const auto known = cards->find(ordinal);
  return (known != cards->end() ? known : cards->emplace(ordinal, describe(ordinal)).first)->second;
}

void Stream::download(const void* from, int64_t bytes, void* to) {
  if (bytes > 0) driver().download.checked(to, from, bytes, handle);
}

void Stream::upload(const void* from, int64_t bytes, void* to) {
  if (bytes > 0) driver().upload.checked(to, from, bytes, handle);
}

void Stream::copy(const void* from, int64_t bytes, void* to) {
  if (bytes > 0) driver().copy.checked(to, from, bytes, handle);
}

void Stream::set(void* to, unsigned char value, int64_t bytes) {
  if (bytes > 0) driver().set.checked(to, value, bytes, handle);
}

void Stream::wait() { driver().wait.checked(handle); }

}  // namespace gs::cuda
