#include "ir/foreign_calls.h"

#include <algorithm>

#include "ir/visit.h"
#include "support/source_text.h"

namespace tegula {
namespace {

bool source_has_word(const Program& program, bool (*is_wanted)(std::string_view)) {
  return std::ranges::any_of(program.sources, [&](const std::string& source) {
    const std::string code = without_comments(source);
    return std::ranges::any_of(identifiers_in(code), is_wanted);
  });
}

}  // namespace

Stmts foreign_calls(const Program& program) {
  Stmts calls;
  for (const Launch& launch : program.launches) {
    walk(launch.body, [&](const Stmt& stmt) {
      if (stmt.is<Foreign>()) calls.push_back(stmt);
    });
  }
  return calls;
}

Program drop_foreign_calls(Program program, const std::vector<bool>& dropped) {
  size_t next = 0;
  for (Launch& launch : program.launches) {
    launch.body = rewrite_each<Foreign>(
        launch.body, [&](const Foreign&, const Stmt& stmt) { return dropped.at(next++) ? Stmt() : stmt; });
  }
  return program;
}

bool calls_block_wide_source(const Launch& launch, const Program& program) {
  const auto is_block_wide = [](std::string_view word) {
    return word == "blockDim" || word == "ntid" || word == "__shared__" || word == "bar" || word == "barrier" ||
           word.starts_with("__syncthreads");
  };
  return contains<Foreign>(launch.body) && source_has_word(program, is_block_wide);
}

bool source_names_threads(const Program& program) {
  return source_has_word(program, [](std::string_view word) {
    return word == "threadIdx" || word == "tid" || word == "warpid" || word == "this_thread_block" ||
           word.starts_with("hipThreadIdx") || word.starts_with("__builtin_amdgcn_workitem_id");
  });
}

}  // namespace tegula
