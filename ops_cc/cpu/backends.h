// The devices that can run on this host, and which of them the ops use.
#pragma once

#include <string>

#include "core/device.h"
#include "cpu/threads.h"

namespace gs::cpu {

struct Backend {
  std::string name;
  bool runs_here;
  std::function<std::unique_ptr<Device>(Threads)> make_device;
};

// The instruction sets in this binary, from the oldest, and then whatever add_backend was given.
std::vector<const Backend*> backends();

// For the CUDA emulator, when it is loaded.
void add_backend(Backend backend);

// Rejects a name that is unknown, or that this CPU cannot run.
const Backend& find_backend(const std::string& name);

// At first the one that GRADSMITH_ISA names, or else the newest instruction set that the CPU has.
const Backend& current_backend();
void use_backend(const std::string& name);

}  // namespace gs::cpu
