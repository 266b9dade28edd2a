#include "core/plan.h"

#include <charconv>
#include <iomanip>

#include "core/error.h"

namespace gs {
namespace {

template <class... Parts>
[[noreturn]] void damaged(const Parts&... parts) {
  reject("the plan of the compiled code is damaged: ", parts...);
}

}  // namespace

int64_t Plan::Value::integer(int64_t least, int64_t most) const {
  int64_t value;
  const char* const last = text_.data() + text_.size();
  const auto [end, error] = std::from_chars(text_.data(), last, value);
  if (error != std::errc() || end != last || value < least || value > most) refuse();
  return value;
}

DType Plan::Value::dtype() const {
  return choice<DType>({"bool", "int32", "int64", "float16", "bfloat16", "float32", "float64"});
}

std::vector<Plan::Value> Plan::Value::list(size_t most) const {
  std::vector<Value> items;
  std::istringstream stream(text_);
  for (std::string item; std::getline(stream, item, ',');) items.emplace_back(name_, item);
  if (items.size() > most) refuse();
  return items;
}

void Plan::Value::refuse() const { damaged(name_, " cannot be '", text_.substr(0, 60), "'"); }

Plan::Record::Record(const std::string& line) {
  std::istringstream stream(line);
  stream >> name_;
  for (std::string field; std::getline(stream >> std::ws, field, '=');) {
    if (!(stream >> std::quoted(fields_[field]))) damaged("a field of ", name_, " has no value");
  }
}

Plan::Value Plan::Record::operator[](const std::string& field) const {
  const auto found = fields_.find(field);
  if (found == fields_.end()) damaged(name_, " lacks its ", field);
  return {"the " + field + " of " + name_, found->second};
}

int64_t Plan::Record::optional_index(const std::string& field, size_t count) const {
  return has(field) ? (*this)[field].index(count) : -1;
}

Plan::Plan(const std::string& text) {
  const size_t end = text.find("\nplan ");
  if (end != text.npos) sequel_ = text.substr(end + 1);
  std::istringstream lines(text.substr(0, end));
  for (std::string line; std::getline(lines, line);) records_.emplace_back(line);
  if (records_.empty() || header().name() != "plan") damaged("it has no header");
  if (const int64_t version = header()["version"].integer(); version != kVersion) {
    reject("the plan has version ", version, ", and this Gradsmith reads version ", kVersion);
  }
}

std::optional<Plan> Plan::sequel() const {
  return sequel_.empty() ? std::nullopt : std::optional(Plan(sequel_));
}

std::vector<Plan::Record> Plan::all(const std::string& name, size_t most) const {
  std::vector<Record> found;
  for (const Record& record : records_) {
    if (record.name() == name) found.push_back(record);
  }
  if (found.size() > most) reject("compiled code may have at most ", most, " ", name, "s");
  return found;
}

}  // namespace gs
