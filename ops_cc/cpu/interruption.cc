#include "cpu/interruption.h"

#include "core/error.h"
#include "cpu/sigint.h"

namespace gs::cpu {
namespace {

// The hook waits for Python's lock, which another thread may hold for milliseconds.
constexpr std::chrono::milliseconds kBetweenQuestions{200};

std::atomic<InterruptHook> current_hook = nullptr;

}  // namespace

void set_interrupt_hook(InterruptHook hook) { current_hook = hook; }

void Interruption::check() {
  if (!is_requested_ && std::this_thread::get_id() == caller_) {
    const auto now = std::chrono::steady_clock::now();
    if (now < next_question_) return;
    const bool has_just_begun = next_question_ == decltype(next_question_){};
    next_question_ = now + kBetweenQuestions;
    const InterruptHook hook = SigintRelay::is_on_this_thread() ? nullptr : current_hook.load();
    if (hook && !has_just_begun) is_requested_ = hook();
    if (stops_now() >= (has_just_begun ? Stops::kAll : Stops::kLong)) is_requested_ = true;
  }
  if (is_requested_) throw Interrupted();
}

}  // namespace gs::cpu
