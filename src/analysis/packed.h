// Values and elements of the 4-bit types, spelled with wider types and views of whole bytes so that no emitter meets
// them.
#pragma once

#include <span>

#include "analysis/facts.h"

namespace tegula {

/// The type in which values of `type` are computed. It differs only for the 4-bit types, which are storage formats.
DType carrier(DType type);
/// `value` rounded or wrapped to a 4-bit type, in that type's carrier.
Expr narrowed_to(DType type, const Expr& value);

/// The element's value, in its type's carrier.
Expr read_packed(const Element& element);
/// Sets the element to a value that its type holds. The other half of its byte is left alone, even while another thread
/// sets that.
Stmt write_packed(const Element& element, const Expr& value, const Facts& facts, const SourceLocation& where);

/// What the statements of one `write_packed` do.
struct PackedWrite {
  static constexpr size_t kStatements = 4;

  Buffer storage;
  Expr inside;    ///< Whether the element is inside its tensor.
  Expr position;  ///< If so, its distance from the start of the storage.
  Let rounded;    ///< The value, perhaps still to be rounded.
  Expr code;      ///< The four bits, as an Int32. It may use `rounded`.

  /// A value for `rounded` that has this code.
  Expr value_of(const Expr& other_code) const;
  /// The write that `statements` end with, if they do.
  static std::optional<PackedWrite> ending(std::span<const Stmt> statements);
};

/// `node`, in fewer steps if it decodes or rounds to float4. The result relies on float16 products of subnormals.
Expr float4_by_subnormals(const Expr& node);

/// The byte that holds two codes. Where both were read from one byte, it is that.
Expr joined_codes(const Expr& low, const Expr& high, const Facts& facts);

}  // namespace tegula
