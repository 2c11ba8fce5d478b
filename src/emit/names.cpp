#include "emit/names.h"

#include <algorithm>

#include "support/text.h"

namespace tegula {
namespace {

constexpr size_t kLongestName = 48;

// Macros in capitals, and names that start or end like the families in `is_reserved`, need no entry.
constexpr std::string_view kReservedWords =
    // C++, with the GNU extensions.
    " alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept const consteval"
    " constexpr constinit const_cast continue co_await co_return co_yield decltype default delete do double"
    " dynamic_cast else enum explicit export extern false final float for friend goto if import inline int long main"
    " module mutable namespace new noexcept not not_eq nullptr operator or or_eq override private protected public"
    " register reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast struct"
    " switch template this thread_local throw true try typedef typeid typename typeof typeof_unqual union unsigned"
    " using virtual void volatile while xor xor_eq contract_assert defined std tg"
    // Macros that compilers and the C library define.
    " assert errno i386 linux math_errhandling mips powerpc printf sparc stderr stdin stdout sun unix"
    // CUDA.
    " blockDim blockIdx dim3 gridDim threadIdx warpSize"
    // Metal.
    " bfloat constant device fragment half kernel metal ray_data object_data sampler thread threadgroup"
    " threadgroup_imageblock uchar uint ulong ushort vertex ";

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_lower(char c) { return c >= 'a' && c <= 'z'; }
bool is_upper(char c) { return c >= 'A' && c <= 'Z'; }

/// Whether it is a vector or matrix type of CUDA or Metal, such as float4 or half4x4.
bool is_vector_type(std::string_view name) {
  const std::string_view stem = name.substr(0, name.find_first_of("0123456789"));
  return stem != name && std::string_view(" bool char uchar short ushort int uint long ulong half bfloat float double ")
                                 .find(text(" {} ", stem)) != std::string_view::npos;
}

bool is_reserved(std::string_view name) {
  const bool looks_like_macro = name.size() > 2 && std::ranges::none_of(name.substr(0, 3), is_lower) &&
                                (std::ranges::none_of(name, is_lower) || name.find('_') > 1);
  if (looks_like_macro || is_vector_type(name) || name.ends_with("_t")) return true;
  for (const std::string_view prefix : {"M_", "L_", "P_tmpdir", "cuda", "hip", "tg_"}) {
    if (name.starts_with(prefix)) return true;
  }
  return kReservedWords.find(text(" {} ", name)) != std::string_view::npos;
}

}  // namespace

std::string safe_identifier(std::string_view wish) {
  // No underscore leads, trails or follows another: the first and the last are reserved to compilers, and a trailing
  // one marks a name that was moved out of a keyword's way.
  std::string name;
  for (const char c : wish.substr(0, kLongestName)) {
    if (is_digit(c) || is_lower(c) || is_upper(c)) {
      name += c;
    } else if (!name.empty() && name.back() != '_') {
      name += '_';
    }
  }
  if (name.ends_with('_')) name.pop_back();
  if (name.empty() || is_digit(name.front())) name.insert(0, "v");
  return is_reserved(name) ? name + '_' : name;
}

std::string string_literal(std::string_view content) {
  std::string literal = "\"";
  for (const char c : content) {
    if (c == '\n') {
      literal += "\\n";
    } else if (c < ' ' || c > '~' || c == '"' || c == '\\' || c == '?') {
      literal += text("\\{:03o}", static_cast<unsigned char>(c));
    } else {
      literal += c;
    }
  }
  return literal + '"';
}

std::string Names::take(std::string_view wish) {
  const std::string stem = safe_identifier(wish);
  int& count = counts_[stem];
  Loan loan{.stem = stem, .earlier_count = count};
  do {
    loan.identifier = count == 0 ? stem : safe_identifier(text("{}_{}", stem.substr(0, kLongestName / 2), count));
    ++count;
  } while (!taken_.insert(loan.identifier).second);
  return scopes_.back().emplace_back(std::move(loan)).identifier;
}

void Names::leave() {
  const std::vector<Loan>& loans = scopes_.back();
  for (auto loan = loans.rbegin(); loan != loans.rend(); ++loan) {
    taken_.erase(loan->identifier);
    counts_[loan->stem] = loan->earlier_count;
  }
  scopes_.pop_back();
}

}  // namespace tegula
