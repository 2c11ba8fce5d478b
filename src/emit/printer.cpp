// Lines, names and statements. Expressions are in printer_expressions.cpp.
#include "emit/printer.h"

#include <algorithm>

#include "support/cuda_text.h"

namespace tegula {

void Printer::line(std::string_view content) {
  // Every line needs its own, since a compiler counts on from the last.
  if (has_line_directives_ && where_ && where_.line > 0 && !content.empty()) {
    // NVRTC copies the path into a string of PTX, and escapes nothing.
    std::string path = *where_.file;
    std::ranges::replace_if(
        path, [](unsigned char c) { return c < ' ' || c == '"' || c == '\\'; }, '_');
    text_ += text("#line {} {}\n", where_.line, string_literal(path));
  }
  if (!content.empty()) text_.append(2 * static_cast<size_t>(depth_), ' ').append(content);
  text_ += '\n';
}

void Printer::open(std::string_view header) {
  line(header.empty() ? "{" : text("{} {{", header));
  ++depth_;
  names_.enter();
}

void Printer::close(std::string_view header) {
  --depth_;
  names_.leave();
  if (header.empty()) return line("}");
  open(text("}} {}", header));
}

void Printer::locate(const SourceLocation& where) {
  if (!where) return;
  where_ = where;
  if (has_line_directives_) return;
  std::string location = where.brief();
  // The comment ends in the line number, so only a control character could end it early or carry it on.
  std::ranges::replace_if(
      location, [](unsigned char c) { return c < ' ' || c > '~'; }, '_');
  if (location == location_) return;
  location_ = std::move(location);
  line("// " + location_);
}

std::string Printer::declare(const Expr& variable) { return variables_[variable->integer] = fresh(variable->name); }

std::string Printer::declare(const Buffer& buffer) { return buffers_[root(buffer)->id] = fresh(root(buffer)->name); }

const std::string& Printer::name(const Expr& variable) const {
  const auto found = variables_.find(variable->integer);
  if (found == variables_.end()) internal_error(text("the variable `{}` is not declared", variable->name), where_);
  return found->second;
}

const std::string& Printer::name(const Buffer& buffer) const {
  const auto found = buffers_.find(root(buffer)->id);
  if (found == buffers_.end()) internal_error(text("the buffer `{}` is not declared", buffer->name), where_);
  return found->second;
}

bool Printer::is_scalar(const Buffer& buffer) {
  const Buffer& owner = root(buffer);
  return owner->scope == Scope::Local && volume(constant_shape(owner)) == 1;
}

std::string Printer::pointer(const Buffer& buffer) const {
  const std::string storage = storage_name(buffer->type);
  const std::string start = (is_scalar(buffer) ? "&" : "") + name(buffer);
  if (storage != storage_name(root(buffer)->type)) return text("(({}*){})", storage, start);
  return is_scalar(buffer) ? text("({})", start) : start;
}

std::string Printer::lvalue(const Element& element) {
  if (!element.placed) internal_error(text("an element of `{}` has not been placed", element.buffer->name), where_);
  if (is_scalar(element.buffer) && element.buffer->type == root(element.buffer)->type) return name(element.buffer);
  return text("{}[{}]", pointer(element.buffer), print(element.indices.front()));
}

std::string Printer::address(const Element& element) { return "&" + lvalue(element); }

std::string Printer::place(const Element& element) {
  if (!element.placed) internal_error(text("an element of `{}` has not been placed", element.buffer->name), where_);
  return text("{} + {}", pointer(element.buffer), print(element.indices.front(), Level::Product));
}

Printer::Code Printer::load_element(const Element& element) { return {lvalue(element)}; }

void Printer::store_element(const Element& element, const Expr& value) {
  const std::string stored = print(value);
  line(text("{} = {};", lvalue(element), stored));
}

void Printer::loop_hints(const For& loop) {
  if (loop.unroll == For::kUnrollFully) line("#pragma unroll");
  if (loop.unroll > 0) line(text("#pragma unroll {}", loop.unroll));
}

static bool is_speculative(const Stmt& stmt) {
  if (const auto* move = stmt.as<Move>()) return move->to.buffer->speculative;
  return stmt.is<Store>() && stmt.as<Store>()->to.buffer->speculative && stmt.as<Store>()->value->reads_memory;
}

void Printer::print(const Stmt& stmt) {
  if (!stmt) return;
  if (const auto* sequence = stmt.as<Block>()) {
    for (const Stmt& inner : sequence->body) print(inner);
  } else if (!stmt.is<Assume>()) {
    locate(stmt.where());
    if (is_speculative(stmt)) line(kSpeculativeComment);
    statement(stmt);
  }
}

void Printer::statement(const Stmt& stmt) {
  if (const auto* let = stmt.as<Let>()) {
    const std::string value = print(let->value);
    return line(text("const {} {} = {};", type_name(let->variable->type), declare(let->variable), value));
  }
  if (const auto* allocate = stmt.as<Allocate>()) return print_allocate(*allocate);
  if (const auto* store = stmt.as<Store>()) return store_element(store->to, store->value);
  if (const auto* branch = stmt.as<If>()) return print_if(*branch);
  if (const auto* loop = stmt.as<For>()) return print_for(*loop);
  if (const auto* loop = stmt.as<While>()) return print_while(*loop);
  if (const auto* call = stmt.as<Foreign>()) return print_foreign(*call);
  if (const auto* jump = stmt.as<Jump>()) return line(jump->breaks ? "break;" : "continue;");
  internal_error("a statement reached an emitter that cannot print it", stmt.where());
}

std::string Printer::printf_arguments(const Print& message) {
  std::string format;
  std::string values;
  for (size_t index = 0; index < message.pieces.size(); ++index) {
    for (const char c : message.pieces[index]) format += c == '%' ? "%%" : c == '\0' ? "\\0" : std::string(1, c);
    if (index == message.values.size()) break;
    const DType type = message.values[index]->type;
    const DType passed = is_float(type) ? DType::Float64 : type == DType::UInt64 ? type : DType::Int64;
    format += type == DType::Float64 ? "%.16g" : is_float(type) ? "%.7g" : type == DType::UInt64 ? "%llu" : "%lld";
    values += ", " + convert(passed, type, code(message.values[index])).text;
  }
  return string_literal(format + '\n') + values;
}

void Printer::print_allocate(const Allocate& allocate) {
  const Buffer& buffer = allocate.buffer;
  const std::string storage = storage_name(buffer->type);
  if (allocate.address) {
    const std::string start = print(allocate.address, Level::Prefix);
    return line(text("{0}* const {1} = ({0}*){2};", storage, declare(buffer), start));
  }
  if (is_scalar(buffer)) return line(text("{} {};", storage, declare(buffer)));
  // Vector accesses and views may take up to 16 bytes at once.
  const int64_t count = std::max<int64_t>(storage_bytes(buffer) / bytes_of(buffer->type), 1);
  line(text("alignas(16) {} {}[{}];", storage, declare(buffer), count));
}

void Printer::print_if(const If& branch) {
  open(text("if ({})", print(branch.condition)));
  print(branch.then);
  if (branch.otherwise) {
    close("else");
    print(branch.otherwise);
  }
  close();
}

void Printer::print_for(const For& loop) {
  const std::string extent = print(loop.extent, Level::Shift);
  loop_hints(loop);
  names_.enter();
  open(text("for ({0} {1} = 0; {1} < {2}; ++{1})", type_name(loop.variable->type), declare(loop.variable), extent));
  print(loop.body);
  close();
  names_.leave();
}

void Printer::print_while(const While& loop) {
  if (is_large(loop.condition)) {
    open("while (true)");
    line(text("if (!{}) break;", print(loop.condition, Level::Prefix)));
  } else {
    open(text("while ({})", print(loop.condition)));
  }
  print(loop.body);
  close();
}

}  // namespace tegula
