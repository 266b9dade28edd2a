#include "cpu/sigint.h"

#include <signal.h>

#include <atomic>

namespace gs::cpu {
namespace {

std::atomic<Stops> wanted = Stops::kNone, current = Stops::kNone;
std::atomic<void (*)(int)> next_handler = nullptr;

void relay(int signal) {
  current = wanted.load();
  next_handler.load()(signal);
}

// Python puts its own handler back whenever a program sets one, as a notebook does for each cell.
void install_relay() {
  struct sigaction action;
  if (sigaction(SIGINT, nullptr, &action) != 0 || action.sa_flags & SA_SIGINFO) return;
  const auto handler = action.sa_handler;
  if (handler == relay || handler == SIG_DFL || handler == SIG_IGN) return;
  next_handler = handler;
  action.sa_handler = relay;
  sigaction(SIGINT, &action, nullptr);
}

}  // namespace

SigintRelay::SigintRelay(Stops stops) {
  install_relay();
  wanted = stops;
}

SigintRelay::~SigintRelay() {
  wanted = Stops::kNone;
  current = Stops::kNone;
}

Stops stops_now() { return current; }

}  // namespace gs::cpu
