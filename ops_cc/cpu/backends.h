// The devices that can run on this host, and which of them the ops use.
#pragma once

#include <string>

#include "core/placement.h"
#include "cpu/threads.h"

namespace gs::cpu {

// What a framework lends to a call, and asks of it.
struct Host {
  Threads threads;
  bool is_deterministic = false;
  // Whether a GPU may round the factors of a float32 product to 10 bits.
  bool allows_tf32 = false;
  // Whether a GPU must first pass its trials.
  bool tests_gpu = false;
};

struct Variant;

struct Backend {
  std::string name;
  bool runs_here;
  std::function<Placement(Host)> place;
  // Null for one that was added.
  const Variant* variant = nullptr;
};

// The instruction sets in this binary, from the oldest, and then whatever add_backend was given.
std::vector<const Backend*> backends();

// On the instruction set that GRADSMITH_ISA names, or else the newest that the CPU has.
std::unique_ptr<Device> make_device(Threads threads);

// For the CUDA emulator, when it is loaded.
void add_backend(Backend backend);

// Rejects a name that is unknown, or that this CPU cannot run.
const Backend& find_backend(const std::string& name);

// At first that of `make_device`.
const Backend& current_backend();
void use_backend(const std::string& name);

}  // namespace gs::cpu
