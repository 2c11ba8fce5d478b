// The members of any plain struct, found by the compiler, so that code which must see them all cannot miss a new one.
#pragma once

#include <cstddef>
#include <tuple>
#include <type_traits>
#include <utility>

namespace tegula {

/// Stands for an initialiser of any type. Never defined.
template <size_t>
struct Anything {
  template <class Value>
  operator Value() const;  // NOLINT(google-explicit-constructor)
};

template <class Struct, size_t... Index>
constexpr bool takes_initialisers(std::index_sequence<Index...>) {
  return requires { Struct{Anything<Index>{}...}; };
}

/// The most initialisers that the struct takes.
template <class Struct, size_t Most = 40>
constexpr size_t member_count() {
  if constexpr (Most == 0 || takes_initialisers<Struct>(std::make_index_sequence<Most>())) {
    return Most;
  } else {
    return member_count<Struct, Most - 1>();
  }
}

/// A tuple of references to the members of an aggregate. A wrong count does not compile.
template <class Struct>
auto members_of(Struct& value) {
  constexpr size_t kCount = member_count<std::remove_const_t<Struct>>();
  static_assert(kCount >= 1 && kCount <= 36, "add a line below for a struct with this many members");
#define TEGULA_MEMBERS(count, ...)   \
  if constexpr (kCount == (count)) { \
    auto& [__VA_ARGS__] = value;     \
    return std::tie(__VA_ARGS__);    \
  }
  // clang-format off
  TEGULA_MEMBERS(1, a)
  TEGULA_MEMBERS(2, a, b)
  TEGULA_MEMBERS(3, a, b, c)
  TEGULA_MEMBERS(4, a, b, c, d)
  TEGULA_MEMBERS(5, a, b, c, d, e)
  TEGULA_MEMBERS(6, a, b, c, d, e, f)
  TEGULA_MEMBERS(7, a, b, c, d, e, f, g)
  TEGULA_MEMBERS(8, a, b, c, d, e, f, g, h)
  TEGULA_MEMBERS(9, a, b, c, d, e, f, g, h, i)
  TEGULA_MEMBERS(10, a, b, c, d, e, f, g, h, i, j)
  TEGULA_MEMBERS(11, a, b, c, d, e, f, g, h, i, j, k)
  TEGULA_MEMBERS(12, a, b, c, d, e, f, g, h, i, j, k, l)
  TEGULA_MEMBERS(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  TEGULA_MEMBERS(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  TEGULA_MEMBERS(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  TEGULA_MEMBERS(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
  TEGULA_MEMBERS(17, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q)
  TEGULA_MEMBERS(18, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r)
  TEGULA_MEMBERS(19, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s)
  TEGULA_MEMBERS(20, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t)
  TEGULA_MEMBERS(21, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u)
  TEGULA_MEMBERS(22, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v)
  TEGULA_MEMBERS(23, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w)
  TEGULA_MEMBERS(24, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x)
  TEGULA_MEMBERS(25, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y)
  TEGULA_MEMBERS(26, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z)
  TEGULA_MEMBERS(27, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, A)
  TEGULA_MEMBERS(28, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, A, B)
  TEGULA_MEMBERS(29, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, A, B, C)
  TEGULA_MEMBERS(30, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, A, B, C, D)
  TEGULA_MEMBERS(31, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, A, B, C, D, E)
  TEGULA_MEMBERS(32, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, A, B, C, D, E, F)
  TEGULA_MEMBERS(33, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z, A, B, C, D, E, F, G)
  TEGULA_MEMBERS(34, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z,
                 A, B, C, D, E, F, G, H)
  TEGULA_MEMBERS(35, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z,
                 A, B, C, D, E, F, G, H, I)
  TEGULA_MEMBERS(36, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x, y, z,
                 A, B, C, D, E, F, G, H, I, J)
  // clang-format on
#undef TEGULA_MEMBERS
}

}  // namespace tegula
