// Passes Ctrl-C on to kernels that run on other threads, while Python's main thread waits for them.
#pragma once

namespace gs::cpu {

// Which kernels give up: none, those that have run for a while, or even those about to begin.
enum class Stops { kNone, kLong, kAll };

// While one exists, a signal stops these kernels. The handler that was there still gets it too.
class SigintRelay {
 public:
  explicit SigintRelay(Stops stops);
  ~SigintRelay();
};

// What the relay has asked for, once a signal has come.
Stops stops_now();

}  // namespace gs::cpu
