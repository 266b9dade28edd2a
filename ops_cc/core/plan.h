// The plan by which compiled code is run: one record to a line, with named fields. The compiler
// writes it (see docs/formats.md). It may come from a file, so each getter rejects a bad field.
#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/tensor.h"

namespace gs {

class Plan {
 public:
  static constexpr int64_t kVersion = 2;

  class Value {
   public:
    Value(std::string name, std::string text) : name_(std::move(name)), text_(std::move(text)) {}

    const std::string& text() const { return text_; }
    Value after(size_t characters) const { return {name_, text_.substr(characters)}; }
    int64_t integer(int64_t least = 0, int64_t most = INT64_MAX) const;
    // A position among so many items.
    int64_t index(size_t count) const { return integer(0, static_cast<int64_t>(count) - 1); }
    bool flag() const { return choice<bool>({"false", "true"}); }
    DType dtype() const;
    // Its items, which commas part.
    std::vector<Value> list(size_t most) const;

    // The names are in the order of the enum.
    template <class Enum>
    Enum choice(std::initializer_list<const char*> names) const {
      const auto found = std::find(names.begin(), names.end(), text_);
      if (found == names.end()) refuse();
      return static_cast<Enum>(found - names.begin());
    }

    [[noreturn]] void refuse() const;

   private:
    std::string name_, text_;
  };

  class Record {
   public:
    explicit Record(const std::string& line);

    const std::string& name() const { return name_; }
    bool has(const std::string& field) const { return fields_.count(field); }
    Value operator[](const std::string& field) const;
    // Of a field that may be left out, which gives -1.
    int64_t optional_index(const std::string& field, size_t count) const;

   private:
    std::string name_;
    std::map<std::string, std::string> fields_;
  };

  explicit Plan(const std::string& text);

  const Record& header() const { return records_.front(); }
  const std::vector<Record>& records() const { return records_; }
  // Rejects more than `most` of them.
  std::vector<Record> all(const std::string& name, size_t most = SIZE_MAX) const;
  // What follows a second header: the plan of other code in the same file.
  std::optional<Plan> sequel() const;

 private:
  std::vector<Record> records_;
  std::string sequel_;
};

}  // namespace gs
