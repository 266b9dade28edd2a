// Lets Ctrl-C stop an op that has run for a while.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "loops/frame.h"

namespace gs::cpu {

// Tells whether the calling thread should give up what it is doing. There is none until Python
// sets it, since the signals of a program in another language are its own affair.
using InterruptHook = bool (*)();
void set_interrupt_hook(InterruptHook hook);

// One for each call of an op, made by the calling thread. Only that thread asks the hook, because
// Python handles signals on no other. Those that help it learn the answer here.
class Interruption final : public Watch {
 public:
  // Throws Interrupted, once the hook has said so.
  void check() override;

 private:
  const std::thread::id caller_ = std::this_thread::get_id();
  std::chrono::steady_clock::time_point next_question_{};
  std::atomic<bool> is_requested_ = false;
};

}  // namespace gs::cpu
