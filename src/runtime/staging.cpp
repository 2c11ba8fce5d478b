#include "runtime/staging.h"

#include <algorithm>

namespace tegula {

void stage_in(std::span<const Argument> arguments, std::span<uint64_t> words,
              const std::function<uint64_t(const ByteRange&)>& upload) {
  std::vector<size_t> order;
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (arguments[index].kind == Argument::Kind::Tensor && !arguments[index].is_empty()) order.push_back(index);
  }
  std::ranges::sort(order, {}, [&](size_t index) { return arguments[index].span().first; });
  for (auto next = order.begin(); next != order.end();) {
    ByteRange range = arguments[*next].span();
    auto end = next;
    for (; end != order.end() && arguments[*end].span().first < range.last; ++end) {
      range.last = std::max(range.last, arguments[*end].span().last);
    }
    const uint64_t copy = upload(range);
    for (; next != end; ++next) words[*next] += copy - range.first;
  }
}

void stage_out(const Artifact& artifact, std::span<const Argument> arguments, std::span<const uint64_t> words,
               const std::function<void(const ByteRange&, uint64_t)>& download) {
  for (size_t index = 0; index < arguments.size(); ++index) {
    const Argument& tensor = arguments[index];
    const Artifact::Parameter& parameter = artifact.parameters[index];
    if (tensor.kind != Argument::Kind::Tensor || tensor.is_empty() || tensor.read_only) continue;
    if (parameter.is_tensor && !parameter.written) continue;
    const ByteRange range = tensor.span();
    download(range, words[index] - (tensor.address - range.first));
  }
}

}  // namespace tegula
