// Passes Ctrl-C on to kernels that run on other threads, while Python's main thread waits for them.
#pragma once

#include <string>
#include <vector>

namespace gs::cpu {

// Which kernels give up: none, those that have run for a while, or even those about to begin.
enum class Stops { kNone, kLong, kAll };

// While one exists, a signal stops the kernels with these labels, and no other thread's work. The
// handler that was there still gets it too.
class SigintRelay {
 public:
  SigintRelay(Stops stops, std::vector<std::string> labels);
  ~SigintRelay();
  bool has_fired() const;
  // Then it alone decides what is stopped, though an op may run where Python could be asked.
  static bool is_on_this_thread();

 private:
  const Stops stops_;
};

// Names the kernel that this thread runs.
class Running {
 public:
  explicit Running(const std::string& label);
  ~Running();

 private:
  const std::string* outer_;
};

// What the relay asks of that kernel, once a signal has come.
Stops stops_now();

}  // namespace gs::cpu
