// Runs the code for a formula: nests of loops, one after another, and some again and again.
#pragma once

#include <variant>

#include "core/engines.h"
#include "core/executable.h"
#include "core/lengths.h"
#include "core/plan.h"

namespace gs {

// Its plan (see _compiler/codegen/nest_plan.py) tells which shapes the code is good for, which
// buffers it needs, and the size of each nest.
class Nests final : public Executable {
 public:
  explicit Nests(const Plan& plan);

  Kind kind() const override { return Kind::kNests; }
  std::optional<OpenShapes> output_shapes(const OpenShapes& inputs) const override;
  bool takes(const Tensors& inputs) const override;
  void load(Device& device, const std::string& code_path) override;
  void run(Device& device, const Tensors& inputs, Outputs& results) const override;

 private:
  struct Buffer {
    DType dtype;
    Dimensions dimensions;
    // A temporary's place in the arena.
    int64_t arena_slot = 0;
  };

  // What a nest does with a buffer. The first three are those of Fold.
  enum class Use { kSum, kMax, kMin, kScatter, kPlain, kUpdate };

  struct Slot {
    int64_t buffer;
    Use use;
  };

  struct Nest {
    Dimensions grid, sweep, inner;
    int64_t cost;
    NestSize::Lanes lanes;
    int64_t max_segment_length, min_segment_length;
    Dimensions team_steps, tile_items, steps;
    std::vector<Slot> slots;
    // What its code finds in the frame.
    Dimensions lengths;
    // The name of that code, which equal nests share.
    std::string function;
    const void* code = nullptr;
    bool is_step = false;
  };

  // How a nest runs at the lengths of a call.
  struct Launch {
    NestSize size;
    NestCut cut;
    int64_t steps;
  };

  // Its body is the commands after it, up to `end`. The other fields are those of Steps.
  struct Repeat {
    int64_t counter;
    Dimension start, length, limit, stride;
    bool reverse, skips_last_chunk, is_while;
    size_t end;

    Steps positions(const Lengths& lengths) const;
  };

  struct Measure {
    int64_t counter, buffer;
  };

  struct Routine {
    // The kinds of a DrawJob come last, in their order.
    enum class Name { kSort, kCholesky, kLu, kSolveLower, kSolveUpper, kSolveLu, kFirstDraw };

    Name name;
    bool transposed;
    // Its result and its operands, each with the shape in which it sees that buffer.
    std::vector<std::pair<int64_t, Dimensions>> tensors;
  };

  struct Product {
    // Its rows, its terms and its columns.
    Dimensions lengths;
    // As in a StripsJob. The products of several pairs are added up.
    std::vector<int64_t> buffers;
    bool transpose_a, transpose_b, accumulates;
  };

  struct Contraction {
    // A ContractedAxis, whose strides are products.
    struct Axis {
      Dimension length;
      Dimensions result, left, right;
    };

    // Its result, and its two factors.
    std::vector<int64_t> buffers;
    bool keeps_ties;
    std::vector<Axis> axes;

    ContractedAxes at(const Lengths& lengths) const;
    // The one whose length is this counter.
    size_t axis_of(int64_t counter) const;
  };

  // The commands after it, up to `end`, take a few of the rows at a time.
  struct Strips {
    int64_t counter, first;
    Dimension rows;
    std::vector<int64_t> totals;
    size_t end;
  };

  using Command = std::variant<Nest, Repeat, Measure, Routine, Product, Contraction, Strips>;

  class Call;

  void read_commands(const Plan& plan);
  Nest read_nest(const Plan::Record& record) const;
  // A result and its factors, which all have one type of real.
  std::vector<int64_t> read_factors(const Plan::Value& field) const;
  Product read_product(const Plan::Record& record) const;
  Contraction::Axis read_axis(const Plan::Record& record) const;
  Routine read_routine(const Plan::Record& record) const;

  // The lengths that the inputs have, before any is derived from them.
  std::optional<Lengths> given_lengths(const Tensors& inputs) const;
  // Where each temporary starts, if they have these sizes, and then where the last slot ends.
  std::vector<int64_t> lay_out(const std::vector<int64_t>& sizes) const;
  static Launch launch_of(const Device& device, const Nest& nest, const Lengths& lengths,
                          const Tensors& buffers);
  static void run_nest(Device& device, const Nest& nest, const Launch& launch,
                       const Lengths& lengths, const Tensors& buffers, Frame& frame);
  static void run_product(Device& device, const Product& product, const Lengths& lengths,
                          const Tensors& buffers);
  static void run_routine(Device& device, const Routine& routine, const Lengths& lengths,
                          const Tensors& buffers);
  // Whether the threads should rather share each command of some strips, with all rows at once.
  bool runs_whole(size_t command, const Lengths& lengths) const;
  StripsJob strips_job(size_t command, Lengths lengths, const Tensors& buffers) const;

  LengthRules rules_;
  // The inputs, the outputs, and then the temporaries.
  std::vector<Buffer> buffers_;
  size_t input_count_;
  std::vector<Command> commands_;
  bool checks_indices_;
};

}  // namespace gs
