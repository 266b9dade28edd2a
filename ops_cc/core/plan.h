// Reads the integers in which the compiler describes its code. A list is its length and its items.
#pragma once

#include <sstream>
#include <stdexcept>
#include <vector>

namespace gs {

class PlanReader {
 public:
  explicit PlanReader(const std::string& text) : stream_(text) {}

  template <class T = int64_t>
  T next() {
    int64_t value;
    if (!(stream_ >> value)) throw std::logic_error("the plan of a kernel is cut short");
    return static_cast<T>(value);
  }

  template <class Read>
  auto list(const Read& read) {
    std::vector<decltype(read())> items;
    for (int64_t count = next(); count > 0; --count) items.push_back(read());
    return items;
  }

  std::vector<int64_t> numbers() {
    return list([&] { return next(); });
  }

  // Those after the current one.
  std::vector<std::string> remaining_lines() {
    std::vector<std::string> lines;
    std::string line;
    for (std::getline(stream_, line); std::getline(stream_, line);) lines.push_back(line);
    return lines;
  }

 private:
  std::istringstream stream_;
};

}  // namespace gs
