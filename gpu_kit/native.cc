// Runs ops and compiled kernels on the first GPU, for native.py. It needs neither TensorFlow nor
// Python's headers. Linked with the emulator, it runs them there.
//
// A function that can fail gives null for success, and otherwise the message.
#include <cstdio>
#include <map>
#include <utility>

#include "driver.h"
#include "gpu.h"

#define GS_KIT extern "C" __attribute__((visibility("default")))

namespace gs::cuda {
namespace {

// Like a framework, it keeps memory that is freed. Each piece has its exact size, so that
// compute-sanitizer sees an access past its end.
class Pool {
 public:
  std::shared_ptr<void> allocate(int64_t bytes) {
    void* memory;
    if (auto spare = spare_.extract(bytes)) {
      memory = spare.mapped();
    } else if (allocate_(&memory, std::max<int64_t>(bytes, 1))) {
      throw std::bad_alloc();
    }
    return {memory, [this, bytes](void* memory) { spare_.emplace(bytes, memory); }};
  }

  void release() {
    for (const auto& [bytes, memory] : spare_) free_(memory);
    spare_.clear();
  }

 private:
  DriverFunction<void**, size_t> allocate_{"cuMemAlloc_v2"};
  DriverFunction<void*> free_{"cuMemFree_v2"};
  std::multimap<int64_t, void*> spare_;
};

// Not the default stream, so that a launch that strays there is not ordered with the others.
Handle open_stream() {
  constexpr unsigned kNonBlocking = 1;
  Handle context = nullptr, stream = nullptr;
  DriverFunction<unsigned>("cuInit").checked(0);
  DriverFunction<Handle*, int>("cuDevicePrimaryCtxRetain").checked(&context, 0);
  DriverFunction<Handle>("cuCtxSetCurrent").checked(context);
  DriverFunction<Handle*, unsigned>("cuStreamCreate").checked(&stream, kNonBlocking);
  return stream;
}

struct Session {
  Stream stream{open_stream()};
  Pool pool;
  // Fresh results are filled with NaN, so that one that is never written shows.
  bool poisons = true;
  // The kernels that the compiler hands out, by their names.
  std::map<std::string, Compiler::Code> kernels;

  Tensor allocate(DType dtype, const Shape& shape) {
    const auto memory = pool.allocate(shape.size() * size_of(dtype));
    if (poisons) stream.set(memory.get(), 0xff, shape.size() * size_of(dtype));
    return {memory.get(), dtype, shape, memory};
  }
};

Session& session() {
  static auto* const session = new Session;
  return *session;
}

struct Step final : Outputs {
  const Op* op = nullptr;
  Attributes attributes;
  std::optional<UserKernel> kernel;
  std::vector<const Tensor*> inputs;
  std::vector<Tensor*> outputs;

  Tensor allocate(int output, const Shape& shape, int) override {
    Tensor& tensor = *outputs.at(output);
    tensor.owner = nullptr;
    return tensor = session().allocate(tensor.dtype, shape);
  }

  bool share(int input, int output, const Shape& shape) override {
    *outputs.at(output) = inputs.at(input)->reshaped(shape);
    return true;
  }

  void run() {
    Tensors given;
    for (const Tensor* input : inputs) given.push_back(*input);
    Placement placement = place({}, session().stream.handle, [](int64_t bytes) {
      return session().allocate(DType::kBool, {bytes}).owner;
    });
    op ? placement.run(*op, attributes, given, *this)
       : placement.run(*kernel, given, outputs.size(), *this);
  }
};

template <class Body>
const char* guarded(const Body& body) {
  static std::string message;
  try {
    body();
    // A result that the host has computed would prove nothing of the GPU.
    static std::map<std::string, int64_t> seen = fallbacks();
    for (const auto& [reason, count] : fallbacks()) {
      if (std::exchange(seen[reason], count) != count) throw std::runtime_error(reason);
    }
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace

GS_KIT const char* kit_open(char* name, int size, int* capability, bool poisons) {
  return guarded([&] {
    session().poisons = poisons;
    const Card& card = Card::current();
    std::snprintf(name, size, "%s, with a driver for CUDA %s", card.name.c_str(),
                  driver_version().c_str());
    *capability = card.capability;
    const auto compile = [](const std::string& name, const auto&...) {
      return session().kernels.at(name);
    };
    set_compiler(std::make_shared<Compiler>(Compiler{nullptr, compile}));
  });
}

// Without `values` it is an output, which a step will fill. Values on the host must stay alive.
GS_KIT const char* kit_tensor(Tensor** tensor, int dtype, int rank, const int64_t* lengths,
                              void* values, bool is_on_host) {
  return guarded([&] {
    const Shape shape = Shape::of(std::vector(lengths, lengths + rank));
    *tensor = new Tensor{values, static_cast<DType>(dtype), shape, nullptr, is_on_host};
    if (!values || is_on_host) return;
    **tensor = session().allocate((*tensor)->dtype, shape);
    session().stream.upload(values, (*tensor)->bytes(), (*tensor)->data);
    session().stream.wait();
  });
}

GS_KIT int64_t kit_size(const Tensor* tensor) { return tensor->size(); }

GS_KIT const char* kit_download(const Tensor* tensor, void* to) {
  return guarded([&] {
    session().stream.download(tensor->data, tensor->bytes(), to);
    session().stream.wait();
  });
}

// A step of a kernel has a `plan` and a `path`, and its name must tell it from any other.
GS_KIT const char* kit_step(Step** step, const char* name, const char* plan, const char* path,
                            Tensor** inputs, int input_count, Tensor** outputs, int output_count) {
  return guarded([&] {
    Step& made = *(*step = new Step);
    made.inputs.assign(inputs, inputs + input_count);
    made.outputs.assign(outputs, outputs + output_count);
    if (plan) {
      session().kernels[name] = {plan, path};
      made.kernel.emplace(name);
    } else {
      made.op = &find_op(name);
      made.attributes = made.op->defaults;
    }
  });
}

// It takes the text, or as many of the numbers as the attribute's type has.
GS_KIT const char* kit_set_attribute(Step* step, const char* name, const char* text,
                                     const int64_t* numbers, int count) {
  return guarded([&] {
    Attribute& value = step->attributes.at(name);
    if (std::holds_alternative<std::string>(value)) value = std::string(text);
    if (std::holds_alternative<Integers>(value)) value = Integers(numbers, numbers + count);
    if (std::holds_alternative<int64_t>(value)) value = numbers[0];
    if (std::holds_alternative<bool>(value)) value = numbers[0] != 0;
  });
}

GS_KIT const char* kit_run(Step** steps, int count) {
  return guarded([&] { std::for_each(steps, steps + count, [](Step* step) { step->run(); }); });
}

GS_KIT const char* kit_wait() {
  return guarded([] { session().stream.wait(); });
}

GS_KIT void kit_free(Step** steps, int step_count, Tensor** tensors, int tensor_count) {
  std::for_each(steps, steps + step_count, std::default_delete<Step>());
  std::for_each(tensors, tensors + tensor_count, std::default_delete<Tensor>());
  session().pool.release();
}

}  // namespace gs::cuda
