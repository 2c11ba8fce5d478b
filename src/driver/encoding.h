// Values as bytes and back, for one build on one kind of machine. Plain structs are taken member by member, so a new
// field is covered with no edit here; one of a type that cannot be covered does not compile.
#pragma once

#include <cstdint>
#include <cstring>
#include <iterator>
#include <memory>
#include <string>
#include <string_view>

#include "support/members.h"

namespace tegula {

template <class Value>
concept IsScalar = std::is_arithmetic_v<Value> || std::is_enum_v<Value>;
template <class Value>
concept IsSequence = requires(Value& value) {
  std::begin(value);
  std::size(value);
};
/// A pointer or an optional.
template <class Value>
concept IsNullable = requires(Value& value) {
  *value;
  static_cast<bool>(value);
};
template <class Value>
concept IsTuple = requires {
  std::tuple_size<Value>::value;
};

/// Appends `value` to `sink.bytes`. Different values of one type give different bytes, and neither starts the other.
/// A sink takes a type into its own hands with a `write` for it, and all plain structs with `write_members`.
template <class Sink, class Value>
void encode(Sink& sink, const Value& value) {
  if constexpr (requires { sink.write(value); }) {
    sink.write(value);
  } else if constexpr (IsScalar<Value>) {
    sink.bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  } else if constexpr (std::is_convertible_v<Value, std::string_view>) {
    encode(sink, std::string_view(value).size());
    sink.bytes += value;
  } else if constexpr (IsSequence<Value>) {
    encode(sink, std::size(value));
    for (const auto& item : value) encode(sink, item);
  } else if constexpr (IsNullable<Value>) {
    encode(sink, static_cast<bool>(value));
    if (value) encode(sink, *value);
  } else if constexpr (IsTuple<Value>) {
    std::apply([&](const auto&... items) { (encode(sink, items), ...); }, value);
  } else if constexpr (requires { sink.write_members(value); }) {
    sink.write_members(value);
  } else {
    static_assert(std::is_aggregate_v<Value>, "a class needs a `write` in the sink: see key_writer.h");
    encode(sink, members_of(value));
  }
}

template <class... Values>
std::string encoded(const Values&... values) {
  struct {
    std::string bytes;
  } sink;
  (encode(sink, values), ...);
  return std::move(sink.bytes);
}

/// Reads what `encoded` wrote. It never reads past the end, whatever the bytes are.
class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}

  /// Whether the bytes were exactly what has been read.
  bool finished() const { return !overran_ && rest_.empty(); }

  template <class Value>
  void read(Value& value) {
    if constexpr (IsScalar<Value>) {
      const std::string_view bytes = take(sizeof value);
      if (!bytes.empty()) std::memcpy(&value, bytes.data(), sizeof value);
    } else if constexpr (std::is_same_v<Value, std::string>) {
      value = take(next<size_t>());
    } else if constexpr (IsSequence<Value>) {
      const auto count = next<size_t>();
      overran_ |= count > rest_.size();
      if constexpr (requires { value.resize(count); }) value.resize(overran_ ? 0 : count);
      for (auto& item : value) read(item);
    } else if constexpr (requires { typename Value::weak_type; }) {
      using Held = std::remove_const_t<typename Value::element_type>;
      value = next<bool>() ? std::make_shared<Held>(next<Held>()) : nullptr;
    } else if constexpr (IsNullable<Value>) {
      value = next<bool>() ? Value(next<typename Value::value_type>()) : Value();
    } else if constexpr (IsTuple<Value>) {
      std::apply([&](auto&... items) { (read(items), ...); }, value);
    } else {
      auto members = members_of(value);
      read(members);
    }
  }

  template <class Value>
  Value next() {
    Value value{};
    read(value);
    return value;
  }

 private:
  std::string_view take(size_t count) {
    overran_ |= count > rest_.size();
    if (overran_) return {};
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::string_view rest_;
  bool overran_ = false;
};

}  // namespace tegula
