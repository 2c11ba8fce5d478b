// The language's scalars and buffers.
#include "api/trace.h"
#include "builder/scalars.h"

namespace tegula::v1::language {
namespace {

using builder::Builder;

int64_t open_block() { return Trace::current() != nullptr ? Trace::current()->builder.top().id : 0; }

builder::Moment now() { return Trace::current() != nullptr ? Trace::current()->builder.now() : builder::Moment(); }

tegula::Expr as_of(const builder::Moment& moment, const tegula::Expr& value) {
  return value && value->reads_memory && Trace::current() != nullptr ? Trace::current()->builder.as_of(moment, value)
                                                                     : value;
}

/// Scalars may also be computed outside a program, such as shapes from dynamic sizes.
template <class Work>
Expr computed(Location where, const Work& work) {
  const auto compute = [&](auto&&...) { return work(internal(where)); };
  return external(Trace::current() != nullptr ? traced(where, compute) : guarded(where, compute), where);
}

Expr binary(Op op, const Expr& a, const Expr& b, const Expr& located) {
  return computed(Access::where(located),
                  [&](const SourceLocation& at) { return builder::apply_binary(op, internal(a), internal(b), at); });
}

Expr unary(Op op, const Expr& a) {
  return computed(Access::where(a),
                  [&](const SourceLocation& at) { return builder::apply_unary(op, internal(a), at); });
}

Expr limit(DType type, builder::Limit limit, Location where) {
  return computed(where, [&](const SourceLocation& at) { return builder::limit_of(internal(type), limit, at); });
}

bool is_real(const Expr& value) { return is_float(Access::node(value).value->type); }

Buffer allocate(Scope scope, const std::string& name, const Exprs& shape, DType type, Location where) {
  return traced(where, [&](Builder& builder) {
    return external(builder::allocate(builder, name, internal(type), scope, internal(shape)), where);
  });
}

Element element_of(const Variable& variable, Location where) { return Access::cell(variable)(Expr(0, where)); }

}  // namespace

Expr external(tegula::Expr value, Location where) {
  return Access::make<Expr>(Access::ExprNode{std::move(value), now()}, where);
}

Exprs external(const tegula::Exprs& values, Location where) {
  Exprs all;
  for (const tegula::Expr& value : values) all.push_back(external(value, where));
  return all;
}

Buffer external(const tegula::Buffer& buffer, Location where) {
  return Access::wrap<Buffer>(Access::make<Operand>(Access::OperandNode{builder::Operand::whole(buffer)}, where));
}

tegula::Expr internal(const Expr& value) { return as_of(Access::node(value).moment, Access::node(value).value); }

tegula::Exprs internal(const Exprs& values) {
  tegula::Exprs all;
  for (const Expr& value : values) all.push_back(internal(value));
  return all;
}

builder::Operand internal(const Operand& operand) {
  builder::Operand place = Access::node(operand).operand;
  for (tegula::Exprs* part : {&place.starts, &place.extents}) {
    for (tegula::Expr& value : *part) value = as_of(Access::node(operand).moment, value);
  }
  return place;
}

Expr::Expr(std::shared_ptr<const Node> node, Location where)
    : node_(std::move(node)), where_(where), block_(open_block()) {}

Expr::Expr(const Expr& other, Location where) : Expr(other.node_, where) {}

Expr::Expr(Literal literal, Location where) : where_(where), block_(open_block()) {
  const auto convert = []<class Number>(Number number) -> tegula::Expr {
    if constexpr (std::is_same_v<Number, bool>) return tegula::boolean(number);
    if constexpr (std::is_same_v<Number, double>) return real(number);
    const auto bits = static_cast<int64_t>(number);
    return std::is_unsigned_v<Number> && bits < 0 ? integer(bits, tegula::DType::UInt64) : tegula::Expr(bits);
  };
  node_ = std::make_shared<const Node>(Node{std::visit(convert, literal)});
}

Expr::Expr(const Element& element, Location where)
    : Expr(traced(where,
                  [&](Builder& builder) {
                    const Access::OperandNode& point = Access::node(element);
                    const tegula::Element place = builder::element_at(builder, point.operand, "an expression");
                    return std::make_shared<const Node>(Node{builder::read(place, builder.where), point.moment});
                  }),
           where) {}

Expr::Expr(const Variable& variable, Location where) : Expr(element_of(variable, where), where) {}

Expr& Expr::operator=(Expr other) {
  guarded(other.where_, [&] {
    if (block_ == open_block()) return;
    throw tegula::Error({}, "a T::Expr cannot be assigned in a loop, branch or launch that began after it was made")
        .hint("T::alloc_var makes a scalar that the kernel can change");
  });
  node_ = other.node_;
  return *this;
}

Expr operator+(Expr a, Expr b) { return binary(Op::Add, a, b, a); }
Expr operator-(Expr a, Expr b) { return binary(Op::Subtract, a, b, a); }
Expr operator*(Expr a, Expr b) { return binary(Op::Multiply, a, b, a); }
Expr operator/(Expr a, Expr b) { return binary(is_real(a) || is_real(b) ? Op::Divide : Op::TruncDivide, a, b, a); }
Expr operator%(Expr a, Expr b) { return binary(Op::TruncModulo, a, b, a); }
Expr operator&(Expr a, Expr b) { return binary(Op::BitAnd, a, b, a); }
Expr operator|(Expr a, Expr b) { return binary(Op::BitOr, a, b, a); }
Expr operator^(Expr a, Expr b) { return binary(Op::BitXor, a, b, a); }
Expr operator<<(Expr a, Expr b) { return binary(Op::ShiftLeft, a, b, a); }
Expr operator>>(Expr a, Expr b) { return binary(Op::ShiftRight, a, b, a); }
Expr operator==(Expr a, Expr b) { return binary(Op::Equal, a, b, a); }
Expr operator!=(Expr a, Expr b) { return binary(Op::NotEqual, a, b, a); }
Expr operator<(Expr a, Expr b) { return binary(Op::Less, a, b, a); }
Expr operator<=(Expr a, Expr b) { return binary(Op::LessEqual, a, b, a); }
Expr operator>(Expr a, Expr b) { return binary(Op::Less, b, a, a); }
Expr operator>=(Expr a, Expr b) { return binary(Op::LessEqual, b, a, a); }
Expr operator&&(Expr a, Expr b) { return binary(Op::And, a, b, a); }
Expr operator||(Expr a, Expr b) { return binary(Op::Or, a, b, a); }
Expr operator-(Expr a) { return unary(Op::Negate, a); }
Expr operator~(Expr a) { return unary(Op::BitNot, a); }
Expr operator!(Expr a) { return unary(Op::Not, a); }
Expr floordiv(Expr a, Expr b) { return binary(Op::FloorDivide, a, b, a); }
Expr floormod(Expr a, Expr b) { return binary(Op::FloorModulo, a, b, a); }
Expr ceildiv(Expr a, Expr b) { return floordiv(binary(Op::Add, a, b, a) - 1, b); }
Expr min(Expr a, Expr b) { return binary(Op::Min, a, b, a); }
Expr max(Expr a, Expr b) { return binary(Op::Max, a, b, a); }

Expr if_then_else(const Expr& condition, const Expr& then, const Expr& otherwise, Location where) {
  return computed(where, [&](const SourceLocation& at) {
    return builder::choose(internal(condition), internal(then), internal(otherwise), at);
  });
}

Expr cast(const Expr& value, DType type, Location where) {
  return computed(where, [&](const SourceLocation&) { return builder::convert(internal(value), internal(type)); });
}

Expr reinterpret(const Expr& value, DType type, Location where) {
  return computed(where,
                  [&](const SourceLocation& at) { return builder::same_bits(internal(value), internal(type), at); });
}

Expr infinity(DType type, Location where) { return limit(type, builder::Limit::Infinity, where); }
Expr min_value(DType type, Location where) { return limit(type, builder::Limit::Lowest, where); }
Expr max_value(DType type, Location where) { return limit(type, builder::Limit::Highest, where); }

Expr let(const std::string& name, const Expr& value, Location where) {
  return traced(where, [&](Builder& builder) { return external(builder.bind(name, internal(value)), where); });
}

Expr call(const std::string& name, const Exprs& operands, Location where) {
  return computed(where, [&](const SourceLocation& at) {
    if (name.starts_with("ieee_") || name.starts_with("__")) {
      throw tegula::UnsupportedError(at, "the function T.{} is offered only in Python", name);
    }
    if (operands.empty() || (name == "sigmoid" && operands.size() != 1)) {
      throw tegula::Error(at, "T.{} cannot take {} operands", name, operands.size());
    }
    return builder::apply_function(name, internal(operands), at);
  });
}

void Element::operator=(const Expr& value) && {
  traced(where_, [&](Builder& builder) { builder::store(builder, internal(*this), internal(value)); });
}

Location Buffer::line_of(const Expr& index) { return Access::where(index); }

Operand Buffer::subscript(const std::vector<Exprs>& axes, Location where) const {
  return traced(where, [&](Builder& builder) {
    std::vector<builder::Subscript> subscripts;
    for (const Exprs& axis : axes) {
      tegula::Exprs bounds = internal(axis);
      bounds.resize(2);
      subscripts.push_back({bounds[0], bounds[1], axis.size() != 1});
    }
    return Access::make<Operand>(Node{builder::subscript(internal(*this), subscripts, &builder, builder.where), now()},
                                 where);
  });
}

Exprs Buffer::shape() const {
  return guarded(where_, [&] { return external(internal(*this).shape(), where_); });
}

void Variable::operator=(Expr value) { element_of(*this, Access::where(value)) = value; }
void Variable::operator+=(Expr value) { element_of(*this, Access::where(value)) += value; }
void Variable::operator-=(Expr value) { element_of(*this, Access::where(value)) -= value; }
void Variable::operator*=(Expr value) { element_of(*this, Access::where(value)) *= value; }
void Variable::operator/=(Expr value) { element_of(*this, Access::where(value)) /= value; }

Buffer Tensor(const std::string& name, const Exprs& shape, DType type, Location where) {
  return StridedTensor(name, shape, {}, type, where);
}

Buffer StridedTensor(const std::string& name, const Exprs& shape, const Exprs& strides, DType type, Location where) {
  return traced(where, [&](Builder& builder) {
    const auto tensor = builder::make_tensor(name, internal(type), internal(shape), internal(strides), builder.where);
    builder.add_parameter({tensor});
    ++Trace::current()->parameters;
    return external(tensor, where);
  });
}

Expr Scalar(const std::string& name, DType type, Location where) {
  return traced(where, [&](Builder& builder) {
    if (bits_of(internal(type)) < 8)
      throw tegula::UnsupportedError({}, "the scalar `{}` cannot have a 4-bit type", name);
    const Var scalar(name, internal(type));
    builder.add_parameter({.scalar = scalar});
    ++Trace::current()->parameters;
    return external(scalar, where);
  });
}

Expr dynamic(const std::string& name, DType type, Location where) {
  return computed(where, [&](const SourceLocation& at) -> tegula::Expr {
    if (type == int32 || type == int64) return Var(name, internal(type));
    throw tegula::Error(at, "the dynamic size `{}` must be an int32 or an int64, not {}", name,
                        name_of(internal(type)));
  });
}

Buffer alloc_shared(const std::string& name, const Exprs& shape, DType type, Location where) {
  return allocate(Scope::Shared, name, shape, type, where);
}

Buffer alloc_fragment(const std::string& name, const Exprs& shape, DType type, Location where) {
  return allocate(Scope::Fragment, name, shape, type, where);
}

Buffer alloc_local(const std::string& name, const Exprs& shape, DType type, Location where) {
  return allocate(Scope::Local, name, shape, type, where);
}

Buffer alloc_global(const std::string& name, const Exprs& shape, DType type, Location where) {
  return traced(where, [&](Builder& builder) {
    const auto tensor = builder::make_tensor(name, internal(type), internal(shape), {}, builder.where);
    builder.add_workspace(tensor);
    return external(tensor, where);
  });
}

Variable alloc_var(const std::string& name, DType type, const Expr& init, Location where) {
  Variable variable = Access::wrap<Variable>(alloc_local(name, {1}, type, where));
  element_of(variable, where) = init;
  return variable;
}

Buffer view(const Buffer& buffer, const Exprs& shape, DType type, Location where) {
  return traced(where, [&](Builder& builder) {
    const builder::Operand source = internal(buffer);
    return external(builder::make_view(builder, source.name(), source, internal(shape), internal(type)), where);
  });
}

}  // namespace tegula::v1::language
