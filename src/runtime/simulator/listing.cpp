#include "runtime/simulator/listing.h"

#include <algorithm>
#include <cstdlib>

#include "support/cuda_text.h"

namespace tegula::simulator {

Listing::Listing(std::string_view kernels, const Artifact& artifact)
    : has_fences_(kernels.find("__threadfence(") != std::string_view::npos) {
  for (size_t start = 0; start < kernels.size();) {
    const size_t end = std::min(kernels.find('\n', start), kernels.size());
    start = std::min(kernels.find_first_not_of(' ', start), end);
    lines_.emplace_back(kernels.substr(start, end - start));
    if (first_kernel_line_ == 0 && lines_.back().starts_with("[[max_total_threads"))
      first_kernel_line_ = static_cast<int>(lines_.size());
    start = end + 1;
  }
  for (const auto& parameter : artifact.parameters) tensors_.push_back(parameter.name);
  for (const auto& workspace : artifact.workspaces) tensors_.push_back(workspace.name);
}

SourceLocation Listing::where(int line) const {
  constexpr std::string_view kComment = "// ";
  for (int index = std::min<int>(line, lines_.size()) - 1; index >= 0; index--) {
    const std::string& content = lines_[index];
    const size_t colon = content.rfind(':');
    if (!content.starts_with(kComment) || colon == std::string::npos) continue;
    const int number = std::atoi(content.c_str() + colon + 1);
    if (number <= 0) continue;
    return {std::make_shared<const std::string>(content.substr(kComment.size(), colon - kComment.size())), number};
  }
  return {};
}

std::string Listing::name(const Span& buffer) const {
  if (buffer.origin < 0) return tensors_.at(-1 - buffer.origin);
  // A declaration ends in `name;`, `name = ...;` or `name TG_DEFINED;`.
  const std::string& content = lines_.at(buffer.origin - 1);
  const size_t end = std::min({content.find(" = "), content.find(" TG_DEFINED"), content.find(';')});
  if (end == std::string::npos) return "a view";
  const size_t start = content.rfind(' ', end - 1) + 1;
  // The emitter adds an underscore to a name that C++ might have taken.
  return content.substr(start, end - start - (content[end - 1] == '_' ? 1 : 0));
}

bool Listing::is_speculative(int line) const {
  return line >= 2 && line <= std::ssize(lines_) && lines_[line - 2] == kSpeculativeComment;
}

size_t Listing::local_bytes() const {
  constexpr size_t kWidestElement = 8 * (1 + sizeof(Mark));
  constexpr size_t kBookkeeping = 64;
  size_t bytes = 0;
  for (const std::string& content : lines_) {
    if (!content.starts_with("alignas(16) tg::Local<")) continue;
    bytes += std::strtoull(content.c_str() + content.find(',') + 1, nullptr, 10) * kWidestElement + kBookkeeping;
  }
  return bytes;
}

}  // namespace tegula::simulator
