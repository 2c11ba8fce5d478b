// The printer of thread-level IR that every C-family emitter derives from.
//
// Its text needs no header, only these names in namespace tg. prelude/scalar.h has those that are the same everywhere;
// each dialect supplies the rest, as prelude/host.h does for the host:
//
//   to_float(half | bfloat16), to_half(float), to_bfloat16(float)
//   min, max                 of two floats or two doubles (integers are in scalar.h)
//   each Function, as `name_of` names it, on float and double; popcount and clz on u32 and u64
//
// Floats narrower than 32 bits are enumerations that hold their bits. An operation on them is done in float and
// rounded.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "emit/names.h"
#include "ir/program.h"

namespace tegula {

class Printer {
 public:
  virtual ~Printer() = default;

  /// From now on, the user's lines are given by `#line` with whole paths, and not by comments.
  void use_line_directives() { has_line_directives_ = true; }

  /// The type of a value.
  static std::string type_name(DType type);
  /// Writes the user's own source after `prelude`, and keeps later names away from its macros and from what `program`
  /// calls. Does nothing for a program that calls nothing foreign.
  void print_sources(const Program& program, std::string_view prelude);

 protected:
  /// C's levels of precedence, loosest first.
  enum class Level : uint8_t { Select, Or, And, Bitwise, Compare, Shift, Sum, Product, Prefix, Primary };
  /// The text of an expression, and how tightly its outermost operator binds.
  struct Code {
    std::string text;
    Level level = Level::Primary;
    /// The text, in parentheses unless it binds at least as tightly as `least`.
    std::string at(Level least) const { return level < least ? "(" + text + ")" : text; }
  };

  // ---- Lines.

  void line(std::string_view content);
  /// Writes `header {` and starts a scope.
  void open(std::string_view header);
  /// Ends a scope with `}`, or ends one and starts the next with `} header {`.
  void close(std::string_view header = {});
  /// Writes `// file.py:12` if that is not what the last such comment said.
  void locate(const SourceLocation& where);
  /// The constant tables, then all the lines.
  std::string finish() const { return tables_text_ + text_; }

  // ---- Names. Each lasts to the end of the scope that was open when it was declared.

  /// A scope without braces, for names that a header declares, such as a function's parameters.
  void enter_scope() { names_.enter(); }
  void leave_scope() { names_.leave(); }
  std::string declare(const Expr& variable);
  std::string declare(const Buffer& buffer);
  /// An identifier for the emitter's own use.
  std::string fresh(std::string_view wish) { return names_.take(wish); }
  /// Keeps the user's names away from an identifier that the emitter spells out.
  void reserve(std::string identifier) { names_.reserve(std::move(identifier)); }
  const std::string& name(const Expr& variable) const;
  /// The name of `root(buffer)`, which is a pointer or an array unless `is_scalar(buffer)`.
  const std::string& name(const Buffer& buffer) const;

  // ---- Expressions. Printing a large one first writes lines that bind its parts, so get the text of all expressions
  // of a line just before writing it, and use that text at once.

  /// Text that binds at least as tightly as `least`.
  std::string print(const Expr& expr, Level least = Level::Select) { return code(expr).at(least); }
  Code code(const Expr& expr);
  /// The type that a pointer to such elements points to: `type_name`, but tg::u8 for the packed types.
  static std::string storage_name(DType type);
  /// Whether the storage is declared as a plain variable: it is Local and has one element.
  static bool is_scalar(const Buffer& buffer);
  /// A pointer to the start of the storage, of `buffer`'s own type also in a view. Binds as Level::Primary.
  virtual std::string pointer(const Buffer& buffer) const;
  /// A placed element as an lvalue, and its address. Both bind as Level::Prefix or better.
  std::string lvalue(const Element& element);
  std::string address(const Element& element);
  /// A pointer to it, as a sum.
  std::string place(const Element& element);

  // ---- Statements.

  /// Writes the location comment and the statement.
  void print(const Stmt& stmt);
  /// The format and the values with which printf writes this line.
  std::string printf_arguments(const Print& message);

  // ---- Hooks.

  /// Prints one statement, other than a Block. An override handles those it knows and passes on the rest. This one
  /// knows Let, Allocate, Store, If, For, While, Jump, Assume and Foreign.
  virtual void statement(const Stmt& stmt);
  /// Spells one node, calling `code` or `print` on its operands. An override may pass on to this one.
  virtual Code spell(const Expr& expr);
  /// The value of a placed element.
  virtual Code load_element(const Element& element);
  /// Writes the line that stores `value`, which has the buffer's type, to a placed element.
  virtual void store_element(const Element& element, const Expr& value);
  /// The address of a placed element, for foreign source that calls its type `type`.
  virtual std::string foreign_pointer(const Element& element, const std::string& type);
  /// Writes the pragmas that go just before a loop.
  virtual void loop_hints(const For& loop);
  /// What stands before `int name[] = {...};` in the definition of a constant table, outside any function.
  virtual std::string table_qualifiers() const { return "static const"; }

 private:
  static Code constant(const Expr& expr);
  static Code convert(DType to, DType from, Code value);
  Code reinterpretation(const Expr& expr);
  Code arithmetic(const Expr& expr);
  Code division(const Expr& expr);
  Code function_call(const Expr& expr);
  Code infix(const Expr& expr, std::string_view symbol, Level level);
  Code widened(const Expr& expr);
  Code table_element(const Expr& expr);
  void print_allocate(const Allocate& allocate);
  void print_foreign(const Foreign& call);
  void print_if(const If& branch);
  void print_for(const For& loop);
  void print_while(const While& loop);
  /// Whether `code` would write lines for it.
  static bool is_large(const Expr& expr);
  std::string bind_part(const Expr& expr);
  void assign_lazily(const std::string& result, const Expr& expr);

  std::string text_;
  std::string tables_text_;
  int depth_ = 0;
  bool has_line_directives_ = false;
  std::string location_;
  SourceLocation where_;
  Names names_;
  std::unordered_map<int64_t, std::string> variables_;
  std::unordered_map<int64_t, std::string> buffers_;
  std::map<std::vector<int32_t>, std::string> tables_;
  /// The names bound to the large parts of the expression being printed: one map for each lazy operand entered.
  std::vector<std::unordered_map<const ExprNode*, std::string>> parts_;
};

}  // namespace tegula
