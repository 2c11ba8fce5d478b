#include "runtime/binding.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "support/error.h"
#include "support/small_float.h"

namespace tegula {
namespace {

using Kind = Argument::Kind;
using Parameter = Artifact::Parameter;

std::string tuple_of(const std::vector<std::string>& parts) {
  return text("({}{})", join(parts), parts.size() == 1 ? "," : "");
}

std::string tuple_of(const Shape& values) {
  std::vector<std::string> parts;
  for (const int64_t value : values) parts.push_back(std::to_string(value));
  return tuple_of(parts);
}

std::string describe(const Argument& argument) {
  if (argument.kind == Kind::Tensor) return text("a tensor of shape {}", tuple_of(argument.shape));
  if (!argument.description.empty()) return argument.description;
  return argument.integer ? text("{}", *argument.integer) : text("the float {}", argument.real);
}

bool is_packed(DType type) { return bits_of(type) < 8; }

__int128 least_of(DType type) { return is_signed(type) ? -(__int128{1} << (bits_of(type) - 1)) : 0; }
__int128 most_of(DType type) { return type == DType::Bool ? 1 : least_of(type) + (__int128{1} << bits_of(type)) - 1; }

/// Whether the symbol is only added, subtracted, and multiplied by what lacks it.
bool is_linear_in(const Formula& formula, size_t symbol) {
  std::vector<bool> has_it;
  for (const Formula::Step& step : formula.steps) {
    if (step.op <= Formula::Op::Symbol) {
      has_it.push_back(step.op == Formula::Op::Symbol && step.operand == symbol);
      continue;
    }
    const bool right = has_it.back();
    has_it.pop_back();
    const bool left = has_it.back();
    if (step.op == Formula::Op::Multiply ? left && right : step.op > Formula::Op::Multiply && (left || right))
      return false;
    has_it.back() = left || right;
  }
  return true;
}

/// A tensor's extents and strides in elements of the parameter's type. Packed elements pair up along the last axis.
class Elements {
 public:
  Elements(const Argument& tensor, DType type) : tensor_(tensor), packed_(is_packed(type)) {}

  /// A tensor with no axes stands for one with a single element.
  size_t rank() const { return std::max<size_t>(1, tensor_.shape.size()); }
  bool is_paired(size_t axis) const { return packed_ && axis + 1 == rank(); }
  int64_t extent(size_t axis) const {
    return (tensor_.shape.empty() ? 1 : tensor_.shape[axis]) * (is_paired(axis) ? 2 : 1);
  }
  /// Whether two elements are ever that axis's stride apart.
  bool steps(size_t axis) const { return !tensor_.shape.empty() && tensor_.shape[axis] > 1 && !tensor_.is_empty(); }
  int64_t stride(size_t axis) const {
    if (tensor_.shape.empty() || (is_paired(axis) && !steps(axis))) return 1;
    // An element's size is a power of two, and a division would be a good part of a call's checks.
    return (tensor_.byte_strides[axis] >> std::countr_zero<uint64_t>(tensor_.element_bytes)) *
           (packed_ && !is_paired(axis) ? 2 : 1);
  }

 private:
  const Argument& tensor_;
  bool packed_;
};

class Binder {
 public:
  Binder(const Artifact& artifact, std::span<const Argument> arguments)
      : artifact_(artifact), arguments_(arguments), givers_(artifact.symbols.size(), kNobody) {
    if (arguments.size() != artifact.parameters.size()) {
      throw Error({}, "{}() takes {} arguments, but got {}", artifact.name, artifact.parameters.size(),
                  arguments.size());
    }
    binding_.symbols.resize(artifact.symbols.size());
    binding_.words.reserve(arguments.size() + artifact.symbols.size() + artifact.workspaces.size());
  }

  Binding run() {
    for (size_t index = 0; index < arguments_.size(); ++index) binding_.words.push_back(word_for(index));
    if (!artifact_.symbols.empty()) read_symbols();
    for (size_t index = 0; index < arguments_.size(); ++index) {
      if (!is_given_tensor(index)) continue;
      check_shape(index);
      check_strides(index);
    }
    for (size_t index = 0; index < arguments_.size(); ++index) {
      if (is_given_tensor(index) && parameter(index).written) check_output(index);
    }
    for (const Artifact::Requirement& requirement : artifact_.requirements) {
      if (requirement.condition.evaluate(binding_.symbols) != 0) continue;
      throw Error({}, "{}(): {}{}", artifact_.name, requirement.message, origins_of(requirement.condition));
    }
    for (const Artifact::Launch& launch : artifact_.launches) check_grid(launch.blocks);
    return std::move(binding_);
  }

 private:
  static constexpr size_t kNobody = SIZE_MAX;

  const Parameter& parameter(size_t index) const { return artifact_.parameters[index]; }
  bool is_given_tensor(size_t index) const {
    return parameter(index).is_tensor && arguments_[index].kind == Kind::Tensor;
  }

  bool has_none() const { return std::ranges::count(arguments_, Kind::None, &Argument::kind) != 0; }

  template <class... Values>
  Error refusal(size_t index, fmt::format_string<const Values&...> pattern, const Values&... values) const {
    return Error({}, "{}(): parameter `{}` {}", artifact_.name, parameter(index).name, text(pattern, values...));
  }

  uint64_t word_for(size_t index) {
    const Argument& argument = arguments_[index];
    if (!parameter(index).is_tensor) {
      const bool is_pointer = parameter(index).type == DType::UInt64 && argument.kind == Kind::Tensor;
      return is_pointer ? address_of(index) : scalar_bits(index);
    }
    if (argument.kind == Kind::Absent || (argument.kind == Kind::None && parameter(index).unused)) return 0;
    if (argument.kind != Kind::Tensor) {
      throw refusal(index, "must be a tensor, but got {}", describe(argument))
          .hint(argument.kind == Kind::None ? "only a tensor that the kernel never touches may be None"
                                            : "pass a NumPy array, a PyTorch tensor or another DLPack array");
    }
    check_elements(index);
    return address_of(index);
  }

  uint64_t scalar_bits(size_t index) const {
    const Argument& argument = arguments_[index];
    const DType type = parameter(index).type;
    if (argument.kind != Kind::Number || !(is_float(type) || argument.is_integer)) {
      throw refusal(index, "must be a scalar of type {}, but got {}", name_of(type), describe(argument));
    }
    if (is_float(type)) {
      if (const auto bits = encode_float(argument.real, type)) return *bits;
      throw refusal(index, "must be in the range of {}, but got {}", name_of(type), describe(argument));
    }
    if (!argument.integer || *argument.integer < least_of(type) || *argument.integer > most_of(type)) {
      throw refusal(index, "must be in the range of {}, {} to {}, but got {}", name_of(type), least_of(type),
                    most_of(type), describe(argument));
    }
    return static_cast<uint64_t>(*argument.integer);
  }

  uint64_t address_of(size_t index) {
    const Argument& tensor = arguments_[index];
    if (tensor.device.kind == Device::Kind::Other) {
      throw refusal(index, "must be on cpu, cuda or hip, but is on {}", to_string(tensor.device));
    }
    if (first_tensor_ == kNobody) {
      first_tensor_ = index;
      binding_.device = tensor.device;
    } else if (tensor.device != binding_.device) {
      throw refusal(index, "must be on the same device as `{}`, {}, but is on {}", parameter(first_tensor_).name,
                    to_string(binding_.device), to_string(tensor.device));
    }
    if (tensor.address == 0 && !tensor.is_empty()) throw refusal(index, "must hold data, but its address is null");
    return tensor.address;
  }

  void check_elements(size_t index) const {
    const Argument& tensor = arguments_[index];
    const DType type = parameter(index).type;
    const bool as_bytes = is_packed(type) && (tensor.type == DType::UInt8 || tensor.type == DType::Int8);
    if (tensor.type != type && !as_bytes) {
      const Error error = refusal(index, "must have dtype {}, but got {}", name_of(type),
                                  tensor.type ? name_of(*tensor.type) : tensor.description);
      throw is_packed(type) ? error.hint("pass uint8, two elements to a byte along the last axis, low half first")
                            : error;
    }
    if (Elements(tensor, type).rank() != parameter(index).shape.size()) {
      throw refusal(index, "must have rank {}, but got rank {}, with shape {}", parameter(index).shape.size(),
                    tensor.shape.size(), tuple_of(tensor.shape));
    }
    if (tensor.is_empty()) return;
    uint64_t offsets = tensor.address;
    for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
      if (tensor.shape[axis] != 1) offsets |= tensor.byte_strides[axis];
    }
    if ((offsets & (tensor.element_bytes - 1)) != 0) {
      throw refusal(index, "must have elements aligned to {} bytes, but got the address {:#x} and byte strides {}",
                    tensor.element_bytes, tensor.address, tuple_of(tensor.byte_strides))
          .hint("pass a copy");
    }
    if (const int alignment = parameter(index).alignment; alignment > 0 && tensor.address % alignment != 0) {
      throw refusal(index, "is accessed {} bytes at a time and must be aligned to that, but got the address {:#x}",
                    alignment, tensor.address)
          .hint("pass a copy");
    }
  }

  /// Calls `visit(index, formula, value, steps)` for each extent given, and then each stride: a size that is both is
  /// read from the shape. `steps` is false for the stride of an axis with no second element, which may be anything.
  template <class Visit>
  void for_each_size(const Visit& visit) const {
    for (const bool strides : {false, true}) {
      for (size_t index = 0; index < arguments_.size(); ++index) {
        if (!is_given_tensor(index)) continue;
        const Elements given(arguments_[index], parameter(index).type);
        for (size_t axis = 0; axis < given.rank(); ++axis) {
          if (strides) {
            visit(index, parameter(index).strides[axis], given.stride(axis), given.steps(axis));
          } else {
            visit(index, parameter(index).shape[axis], given.extent(axis), true);
          }
        }
      }
    }
  }

  /// The one symbol of `formula` that has no value yet, if there is just one.
  std::optional<size_t> only_unknown(const Formula& formula) const {
    std::optional<size_t> unknown;
    for (const Formula::Step& step : formula.steps) {
      if (step.op != Formula::Op::Symbol || givers_[step.operand] != kNobody) continue;
      if (unknown && *unknown != step.operand) return std::nullopt;
      unknown = step.operand;
    }
    return unknown;
  }

  bool fits(size_t symbol, int64_t value) const {
    return value >= 0 && value <= most_of(artifact_.symbols[symbol].type);
  }

  void give(size_t symbol, size_t index, int64_t value) {
    if (const Artifact::Symbol& size = artifact_.symbols[symbol]; !fits(symbol, value)) {
      throw refusal(index, "makes the size `{}` {}, but it must be from 0 to {}", size.name, value, most_of(size.type))
          .hint(value < 0 ? "strides cannot be negative; pass a copy" : "declare it with T.dynamic(name, \"int64\")");
    }
    binding_.symbols[symbol] = value;
    givers_[symbol] = index;
  }

  void read_symbols() {
    const std::vector<Artifact::Symbol>& symbols = artifact_.symbols;
    for (size_t symbol = 0; symbol < symbols.size(); ++symbol) {
      if (symbols[symbol].parameter < 0) continue;
      givers_[symbol] = symbols[symbol].parameter;
      binding_.symbols[symbol] = static_cast<int64_t>(binding_.words[givers_[symbol]]);
    }
    for_each_size([&](size_t index, const Formula& formula, int64_t value, bool steps) {
      if (const auto symbol = only_unknown(formula); symbol && steps && formula.steps.size() == 1)
        give(*symbol, index, value);
    });
    if (std::ranges::count(givers_, kNobody) != 0) guess_symbols();
    for (size_t symbol = 0; symbol < symbols.size(); ++symbol) {
      if (givers_[symbol] == kNobody && !(symbols[symbol].unused && has_none())) {
        throw Error({}, "{}(): no argument gives the size `{}`", artifact_.name, symbols[symbol].name)
            .hint("pass a tensor that has it, instead of None or naming that in out_idx");
      }
      if (symbols[symbol].parameter < 0) binding_.words.push_back(binding_.symbols[symbol]);
    }
  }

  /// For symbols that no extent or stepped stride is by itself. It solves as if each formula were linear, such as
  /// `n + 1`, and the check of the shapes refutes a wrong guess.
  void guess_symbols() {
    // A size that says nothing of its symbol, such as a stride that is never stepped, is the last resort.
    for (bool must_tell = true; std::ranges::count(givers_, kNobody) != 0;) {
      bool has_given = false;
      for_each_size([&](size_t index, const Formula& formula, int64_t value, bool steps) {
        const auto symbol = only_unknown(formula);
        if (!symbol || !is_linear_in(formula, *symbol)) return;
        const auto at = [&](int64_t guess) {
          binding_.symbols[*symbol] = guess;
          return formula.evaluate(binding_.symbols);
        };
        const int64_t slope = at(1) - at(0);
        const int64_t guess = slope == 0 ? 0 : std::max<int64_t>(0, (value - at(0)) / slope);
        if (must_tell ? !steps || slope == 0 : has_given) return;
        give(*symbol, index, steps || fits(*symbol, guess) ? guess : 0);
        has_given = true;
      });
      if (!has_given && !must_tell) return;
      must_tell = has_given;
    }
  }

  Shape values_of(const std::vector<Formula>& formulas) const {
    Shape values;
    for (const Formula& formula : formulas) values.push_back(formula.evaluate(binding_.symbols));
    return values;
  }

  /// " (n = 4, from `A`)", for each symbol that the formula names.
  std::string origins_of(const Formula& formula) const {
    std::vector<std::string> parts;
    for (const Formula::Step& step : formula.steps) {
      if (step.op != Formula::Op::Symbol || givers_[step.operand] == kNobody) continue;
      const std::string part = text("{} = {}, from `{}`", artifact_.symbols[step.operand].name,
                                    binding_.symbols[step.operand], parameter(givers_[step.operand]).name);
      if (std::ranges::count(parts, part) == 0) parts.push_back(part);
    }
    return parts.empty() ? "" : text(" ({})", join(parts, "; "));
  }

  void check_shape(size_t index) const {
    const Parameter& declared = parameter(index);
    const Elements given(arguments_[index], declared.type);
    for (size_t axis = 0; axis < given.rank(); ++axis) {
      const int64_t extent = declared.shape[axis].evaluate(binding_.symbols);
      if (given.is_paired(axis) ? given.extent(axis) / 2 == ceil_divide(extent, 2) : given.extent(axis) == extent)
        continue;
      throw refusal(index, "must have shape {}{}{}, but got {}", tuple_of(tensor_for(declared, binding_.symbols).shape),
                    is_packed(declared.type) ? ", with two elements to a byte" : "", origins_of(declared.shape[axis]),
                    tuple_of(arguments_[index].shape));
    }
  }

  void check_strides(size_t index) const {
    const Parameter& declared = parameter(index);
    const Elements given(arguments_[index], declared.type);
    for (size_t axis = 0; axis < given.rank(); ++axis) {
      if (!given.steps(axis)) continue;
      const int64_t stride = declared.strides[axis].evaluate(binding_.symbols);
      if (given.stride(axis) == stride && (!given.is_paired(axis) || stride == 1)) continue;
      Shape strides;
      for (size_t each = 0; each < given.rank(); ++each) strides.push_back(given.stride(each));
      throw refusal(index, "must have strides {}{}, in elements, but got {}", tuple_of(values_of(declared.strides)),
                    origins_of(declared.strides[axis]), tuple_of(strides))
          .hint(is_packed(declared.type) ? "packed rows must be contiguous, and start on whole bytes"
                                         : "pass a contiguous copy, or declare the strides with T.StridedTensor");
    }
  }

  void check_grid(const Formula& count) const {
    for (const Formula::Step& step : count.steps) {
      if (step.op != Formula::Op::Symbol || binding_.symbols[step.operand] >= 0) continue;
      if (artifact_.symbols[step.operand].type != DType::UInt64) continue;
      const size_t index = givers_[step.operand];
      throw refusal(index, "sizes a grid and must be at most {}, but got {}", INT64_MAX, describe(arguments_[index]));
    }
    if (const int64_t blocks = count.evaluate(binding_.symbols); blocks > INT32_MAX) {
      throw UnsupportedError({}, "{}(): the grid has {} blocks, and the limit is {}", artifact_.name, blocks,
                             INT32_MAX);
    }
  }

  void check_output(size_t index) {
    const Argument& output = arguments_[index];
    if (output.read_only) {
      throw refusal(index, "is written by the kernel and must be writable, but is read-only")
          .hint("let the call allocate it, with out_idx or T.empty");
    }
    if (output.is_empty()) return;
    if (overlaps_itself(output)) {
      throw refusal(index, "is written by the kernel, but its elements overlap: it has shape {} and byte strides {}",
                    tuple_of(output.shape), tuple_of(output.byte_strides));
    }
    for (size_t other = 0; other < arguments_.size(); ++other) {
      if (other == index || !is_given_tensor(other) || parameter(other).unused) continue;
      if (parameter(index).may_overlap && parameter(other).may_overlap) continue;
      if (same_elements(output, arguments_[other])) {
        binding_.has_twins = true;
        if (std::ranges::count(parameter(index).clashes, other) != 0) refuse_clash(index, other);
      } else if (share_memory(output, arguments_[other])) {
        throw refusal(index, "is written by the kernel, but partly overlaps `{}`", parameter(other).name)
            .hint("pass separate tensors, or the very same one");
      }
    }
  }

  [[noreturn]] void refuse_clash(size_t output, size_t other) const {
    const std::string& name = parameter(other).name;
    if (parameter(other).written) {
      throw refusal(output, "is the same tensor as `{}`, and the kernel writes both", name).hint("pass two tensors");
    }
    throw OverwrittenInput{
        refusal(output, "is the same tensor as `{}`, which the kernel may overwrite before it has read it", name)
            .hint(text("pass a copy as `{}`", name)),
        other};
  }

  const Artifact& artifact_;
  std::span<const Argument> arguments_;
  std::vector<size_t> givers_;  ///< The parameter that gave each symbol its value.
  size_t first_tensor_ = kNobody;
  Binding binding_;
};

}  // namespace

Binding bind_arguments(const Artifact& artifact, std::span<const Argument> arguments) {
  return Binder(artifact, arguments).run();
}

std::vector<int> broken_by(const Binding& binding, const Artifact::Assumptions& assumptions) {
  std::vector<int> broken;
  int number = 0;
  for (const int parameter : assumptions.aligned_parameters) {
    if (binding.words[parameter] % Artifact::kAssumedAlignment != 0) broken.push_back(number);
    ++number;
  }
  for (const Artifact::Assumptions::Range& range : assumptions.ranges) {
    const int64_t value = range.value.evaluate(binding.symbols);
    if (value < range.least || value > range.most || value % range.multiple_of != 0) broken.push_back(number);
    ++number;
  }
  if (assumptions.distinct && binding.has_twins) broken.push_back(number);
  return broken;
}

Argument tensor_for(const Parameter& parameter, std::span<const int64_t> symbols) {
  const bool packed = is_packed(parameter.type);
  Argument tensor{
      .kind = Kind::Tensor, .type = packed ? DType::UInt8 : parameter.type, .element_bytes = bytes_of(parameter.type)};
  double reach = 1;  // In elements.
  for (size_t axis = 0; axis < parameter.shape.size(); ++axis) {
    const int64_t extent = parameter.shape[axis].evaluate(symbols);
    const int64_t stride = parameter.strides[axis].evaluate(symbols);
    if (extent < 0) throw Error({}, "axis {} of `{}` would have the negative extent {}", axis, parameter.name, extent);
    tensor.shape.push_back(packed && axis + 1 == parameter.shape.size() ? ceil_divide(extent, 2) : extent);
    tensor.byte_strides.push_back(packed ? ceil_divide(stride, 2) : saturating_product(stride, tensor.element_bytes));
    reach += std::abs(static_cast<double>(stride)) * static_cast<double>(extent - 1);
  }
  if (!tensor.is_empty() &&
      std::max(reach, static_cast<double>(volume(tensor.shape))) * tensor.element_bytes > 0x1p62) {
    throw Error({}, "`{}` would have shape {}, which no memory holds", parameter.name, tuple_of(tensor.shape));
  }
  return tensor;
}

}  // namespace tegula
