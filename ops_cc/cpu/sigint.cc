#include "cpu/sigint.h"

#include <signal.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

namespace gs::cpu {
namespace {

std::atomic<Stops> wanted = Stops::kNone, current = Stops::kNone;
std::atomic<void (*)(int)> next_handler = nullptr;
std::mutex labels_mutex;
std::vector<std::string> stopped_labels;
thread_local const std::string* running = nullptr;
thread_local int relays_here = 0;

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
  // A handler that came after ours may pass the signal on to it.
  if (next_handler && next_handler != handler) return;
  next_handler = handler;
  action.sa_handler = relay;
  sigaction(SIGINT, &action, nullptr);
}

}  // namespace

SigintRelay::SigintRelay(Stops stops, std::vector<std::string> labels) : stops_(stops) {
  ++relays_here;
  if (stops == Stops::kNone) return;
  install_relay();
  const std::lock_guard lock(labels_mutex);
  stopped_labels = std::move(labels);
  wanted = stops;
}

SigintRelay::~SigintRelay() {
  --relays_here;
  if (stops_ != Stops::kNone) current = wanted = Stops::kNone;
}

bool SigintRelay::has_fired() const { return stops_ != Stops::kNone && current != Stops::kNone; }

bool SigintRelay::is_on_this_thread() { return relays_here > 0; }

Running::Running(const std::string& label) : outer_(std::exchange(running, &label)) {}

Running::~Running() { running = outer_; }

Stops stops_now() {
  if (current == Stops::kNone || !running) return Stops::kNone;
  const std::lock_guard lock(labels_mutex);
  const bool is_meant = std::count(stopped_labels.begin(), stopped_labels.end(), *running);
  return is_meant ? current.load() : Stops::kNone;
}

}  // namespace gs::cpu
