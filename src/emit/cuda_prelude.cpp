#include "emit/cuda_prelude.h"

#include <algorithm>

#include <cctype>
#include <span>

#include "emit/printer.h"
#include "support/sections.h"
#include "target/target.h"

namespace tegula {
namespace {

constexpr std::string_view kHeading = R"(#define TG_FUNCTION __device__ __forceinline__
#define TG_CUDA_VERSION (100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__)
#if __CUDA_ARCH__ >= 900 || (__CUDA_ARCH__ >= 890 && TG_CUDA_VERSION >= 1201)
#define TG_NATIVE_FLOAT8
#endif
)";

/// On sm_120, a load that might go to another block of a cluster is a call of a library function. PTX can say that it
/// does not from CUDA 12.8 on, as can every compiler that knows that architecture.
constexpr std::string_view kBulkLoadSpaces = R"(#if TG_CUDA_VERSION >= 1208
#define TG_TO_OWN_BLOCK "shared::cta.global"
#else
#define TG_TO_OWN_BLOCK "shared::cluster.global"
#endif
)";

/// Makes the text choose the instructions of an older GPU than it is compiled for.
std::string heading_as(int capability) {
  return text(R"(#if __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200
#define TG_FLOAT8_AS_HALVES
#endif
#undef __CUDA_ARCH__
#define __CUDA_ARCH__ {}0
)",
              capability);
}

/// The last is only for a target with tensor memory.
constexpr std::string_view kFiles[] = {
#include "prelude/cpp_types.h.inc"
    ""
#include "prelude/scalar.h.inc"
    ""
#include "prelude/cpp_scalar.h.inc"
    ,
#include "prelude/cuda_scalar.cuh.inc"
    ,
#include "prelude/cuda_common.h.inc"
    ,
#include "prelude/device_buffers.h.inc"
    ,
#include "prelude/cuda_memory.cuh.inc"
    ,
#include "prelude/cuda_instructions.cuh.inc"
    ,
#include "prelude/cuda_tensor_memory.cuh.inc"
};

/// The operands of one asm statement, which must list those that it writes first.
class AsmOperands {
 public:
  /// Returns the operand's place in the text, such as "%3".
  std::string add(std::string_view constraint, std::string_view value) {
    (constraint.size() > 1 ? outputs_ : inputs_).push_back(text("\"{}\"({})", constraint, value));
    return text("%{}", outputs_.size() + inputs_.size() - 1);
  }

  /// The registers that hold `count` elements at `pointer`, in braces. `use` is "+", "=" or nothing.
  std::string add_registers(std::string_view use, std::string_view pointer, DType type, int count,
                            bool are_sums = false) {
    const bool floats = type == DType::Float64 || (are_sums && type == DType::Float32);
    const std::string constraint = text("{}{}", use, !floats ? 'r' : type == DType::Float32 ? 'f' : 'd');
    std::vector<std::string> places;
    for (int index = 0; index < (floats ? count : count * bytes_of(type) / 4); index++) {
      places.push_back(
          add(constraint, floats ? text("{}[{}]", pointer, index) : text("((u32*){})[{}]", pointer, index)));
    }
    return text("{{{}}}", join(places));
  }

  /// A specialisation whose body is the statement.
  std::string define(std::string_view signature, std::string_view instruction, bool touches_memory) const {
    return text("template <>\nTG_FUNCTION void {} {{\n  asm volatile(\"{}\"\n      : {}\n      : {}{});\n}}\n",
                signature, instruction, join(outputs_), join(inputs_), touches_memory ? " : \"memory\"" : "");
  }

 private:
  std::vector<std::string> outputs_, inputs_;
};

std::string_view ptx_type(DType type, bool accumulates) {
  switch (type) {
    case DType::Int8: return "s8";
    case DType::UInt8: return "u8";
    case DType::Int32: return "s32";
    case DType::Float8E4M3: return "e4m3";
    case DType::Float8E5M2: return "e5m2";
    case DType::Float16: return "f16";
    case DType::BFloat16: return "bf16";
    case DType::Float32: return accumulates ? "f32" : "tf32";
    case DType::Float64: return "f64";
    default: internal_error(text("no matrix instruction takes {}", name_of(type)));
  }
}

std::string parameter_for(const MatrixMultiply::Operand& operand) {
  const std::string type = Printer::type_name(operand.start.buffer->type);
  return operand.start.buffer->scope == Scope::Shared ? text("Tile<{}, {}>", type, operand.k_major) : type + "*";
}

/// A block-scaled mma.sync of `unit`, as the body of `signature`. The factors are C++ expressions.
std::string define_scaled(std::string_view signature, const MatrixUnit& unit, DType a, DType b,
                          const MatrixUnit::Scaling& scaling, std::string_view of_a, std::string_view of_b) {
  const bool packed = bits_of(unit.types.front().a) < 8;
  const bool by_powers = scaling.type == DType::Float8E8M0;
  AsmOperands operands;
  const std::vector<std::string> places{operands.add_registers("+", "c", DType::Float32, 4, true),
                                        operands.add_registers("", "a", a, 16), operands.add_registers("", "b", b, 8),
                                        operands.add("r", of_a), operands.add("r", of_b)};
  const std::string form = text("m16n8k{}.row.col.kind::{}.block_scale.scale_vec::{}X.f32.{}.{}.f32.{}", unit.k,
                                !packed     ? "mxf8f6f4"
                                : by_powers ? "mxf4"
                                            : "mxf4nvf4",
                                unit.k / scaling.run, packed ? "e2m1" : ptx_type(a, false),
                                packed ? "e2m1" : ptx_type(b, false), by_powers ? "ue8m0" : "ue4m3");
  return operands.define(signature,
                         text("mma.sync.aligned.{0} {1}, {2}, {3}, {1}, {4}, {{0, 0}}, {5}, {{0, 0}};", form, places[0],
                              places[1], places[2], places[3], places[4]),
                         false);
}

/// A float8 mma.sync, in the form that is right and quickest on each GPU. On a GeForce Blackwell, the scaled form with
/// factors of one has twice the rate of the plain.
std::string define_float8(std::string_view signature, const MatrixUnit& unit, DType a, DType b,
                          std::string_view plain) {
  return text(R"(#if (__CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200) || defined(TG_FLOAT8_AS_HALVES)
template <>
TG_FUNCTION void {} {{ mma_as_halves(c, a, b); }}
#elif defined(__CUDA_ARCH_FEAT_SM120_ALL) || defined(__CUDA_ARCH_FEAT_SM121_ALL)
{}#else
{}#endif
)",
              signature, define_scaled(signature, unit, a, b, {DType::Float8E8M0, unit.k}, "127", "127"), plain);
}

}  // namespace

std::string CudaPrelude::function_for(const MatrixMultiply& product) {
  const MatrixUnit& unit = *product.unit;
  const DType a = product.a.start.buffer->type;
  const DType b = product.b.start.buffer->type;
  const DType c = product.c.buffer->type;
  if (const auto& scaling = unit.scaling) {
    const std::string function =
        text("scaled_mma<{}, {}, {}>", unit.k, scaling->run, Printer::type_name(scaling->type));
    const std::string signature = text("{}(float* c, {} a, {} b, u32* a_factors, u32* b_factors)", function,
                                       parameter_for(product.a), parameter_for(product.b));
    definitions_.insert(define_scaled(signature, unit, a, b, *scaling, "*a_factors", "*b_factors"));
    return "tg::" + function;
  }
  const std::string shape = text("m{}n{}k{}", unit.m, product.n, unit.k);
  const std::string types = text("{}.{}.{}", ptx_type(c, true), ptx_type(a, false), ptx_type(b, false));
  const std::string parameters = text("{}* c, {} a, {} b{}", Printer::type_name(c), parameter_for(product.a),
                                      parameter_for(product.b), product.pattern ? ", u16* pattern" : "");
  const std::string_view sparse = product.pattern ? "sparse_" : "";

  AsmOperands operands;
  const bool a_is_shared = product.a.start.buffer->scope == Scope::Shared;
  const std::string sums = operands.add_registers("+", "c", c, unit.m * product.n / unit.threads, true);
  const int held = unit.m * unit.k / unit.threads / (product.pattern ? 2 : 1);
  const std::string left = a_is_shared ? operands.add("l", "a.descriptor") : operands.add_registers("", "a", a, held);
  const auto add_pattern = [&] { return product.pattern ? text(", {}, 0", operands.add("r", "*(u32*)pattern")) : ""; };
  if (unit.family == MatrixUnit::Family::MmaSync) {
    const std::string right = operands.add_registers("", "b", b, product.n * unit.k / unit.threads);
    const std::string function = text("{}mma<{}, {}, {}>", sparse, unit.m, product.n, unit.k);
    const std::string signature = text("{}({})", function, parameters);
    const std::string instruction = text("{0}.sync.aligned.{1}.row.col.{2}.{3} {4}, {5}, {6}, {4}{7};",
                                         product.pattern ? R"(" TG_SPARSE_MMA ")" : "mma", shape, types,
                                         ptx_type(c, true), sums, left, right, add_pattern());
    const std::string native = operands.define(signature, instruction, false);
    const bool is_float8 = is_float(a) && bits_of(a) == 8 && !product.pattern;
    definitions_.insert(is_float8 ? define_float8(signature, unit, a, b, native) : native);
    return "tg::" + function;
  }

  std::string right = operands.add("l", "b.descriptor");
  right += add_pattern();
  const std::string accumulate = operands.add("r", "u32(accumulate)");
  // Floats take a sign for each factor, and 16-bit ones also a flag for each shared factor that is transposed.
  std::string options = is_float(a) ? ", 1, 1" : "";
  if (bits_of(a) == 16 && a_is_shared) options += product.a.k_major ? ", 0" : ", 1";
  if (bits_of(a) == 16) options += product.b.k_major ? ", 0" : ", 1";
  const std::string function = text("{}wgmma<{}>", sparse, product.n);
  definitions_.insert(operands.define(
      text("{}({}, bool accumulate)", function, parameters),
      text("{{.reg .pred adds; setp.ne.u32 adds, {}, 0; wgmma.mma_async{}.sync.aligned.{}.{} {}, {}, {}, adds{};}}",
           accumulate, product.pattern ? ".sp" : "", shape, types, sums, left, right, options),
      false));
  return "tg::" + function;
}

std::string CudaPrelude::wmma_transfer(const Buffer& array, int count, Scope memory, bool column_major, bool stores) {
  const MatrixTiles& tiles = array->tiles.value();
  const char role = "abc"[static_cast<int>(tiles.role)];
  const bool shared = memory == Scope::Shared;
  const std::string type = Printer::type_name(array->type);
  AsmOperands operands;
  const std::string registers = operands.add_registers(stores ? "" : "=", "tile", array->type, count, true);
  const std::string address =
      shared ? operands.add("r", "shared_address(start)") : operands.add("l", "__cvta_generic_to_global(start)");
  const std::string stride = operands.add("r", "stride");
  const std::string form =
      text("sync.aligned.{}.m{}n{}k{}.{}.{}", column_major ? "col" : "row", tiles.unit->m, tiles.unit->n, tiles.unit->k,
           shared ? "shared" : "global", ptx_type(array->type, true));
  const std::string function = stores ? text("wmma_store<{}, {}>", column_major, shared)
                                      : text("wmma_load<'{}', {}, {}>", role, column_major, shared);
  definitions_.insert(
      operands.define(text("{0}({1}* tile, {2}{1}* start, int stride)", function, type, stores ? "" : "const "),
                      stores ? text("wmma.store.d.{} [{}], {}, {};", form, address, registers, stride)
                             : text("wmma.load.{}.{} {}, [{}], {};", role, form, registers, address, stride),
                      true));
  return "tg::" + function;
}

std::string CudaPrelude::wmma_product(const MatrixMultiply& product, int operand_count, int sum_count) {
  const MatrixTiles& left = product.a.start.buffer->tiles.value();
  const MatrixTiles& right = product.b.start.buffer->tiles.value();
  const DType a = product.a.start.buffer->type;
  const DType c = product.c.buffer->type;
  AsmOperands operands;
  const std::vector<std::string> registers{
      operands.add_registers("=", "d", c, sum_count, true), operands.add_registers("", "a", a, operand_count, false),
      operands.add_registers("", "b", a, operand_count, false), operands.add_registers("", "c", c, sum_count, true)};
  const std::string factors = a == DType::Float16 ? "" : text("{0}.{0}.", ptx_type(a, false));
  const std::string function = text("wmma_multiply<{}, {}>", left.column_major, right.column_major);
  definitions_.insert(operands.define(
      text("{0}({1}* d, {2}* a, {2}* b, {1}* c)", function, Printer::type_name(c), Printer::type_name(a)),
      text("wmma.mma.sync.aligned.{0}.{1}.m{2}n{3}k{4}.{5}.{6}{5} {7};", left.column_major ? "col" : "row",
           right.column_major ? "col" : "row", left.unit->m, left.unit->n, left.unit->k, ptx_type(c, true), factors,
           join(registers)),
      false));
  return "tg::" + function;
}

std::string CudaPrelude::function_for(const BulkMove& move) {
  const std::string_view eviction = move.eviction == Eviction::First  ? "tg::EvictFirst"
                                    : move.eviction == Eviction::Last ? "tg::EvictLast"
                                                                      : "tg::EvictNormal";
  AsmOperands operands;
  const std::string shared = text("[{}]", operands.add("r", "shared_address(shared)"));
  const std::string map = operands.add("l", "&map");
  std::string parameters = move.barrier ? "void* shared, u64* barrier" : "const void* shared";
  parameters += ", const TensorMap& map";
  std::vector<std::string> innermost_first;
  for (size_t axis = 0; axis < move.corner.size(); axis++) {
    parameters += text(", int i{}", axis);
    innermost_first.insert(innermost_first.begin(), operands.add("r", text("i{}", axis)));
  }
  const std::string global = text("[{}, {{{}}}]", map, join(innermost_first));

  std::string opcode = text("cp.{}async.bulk.tensor.{}d.", move.adds ? "reduce." : "", move.corner.size());
  const std::string to = move.paired           ? "cta_group::2.shared::cluster.global"
                         : move.receivers != 0 ? "shared::cluster.global"
                                               : R"(" TG_TO_OWN_BLOCK ")";
  opcode += move.barrier ? to + ".mbarrier::complete_tx::bytes"
                         : text("global.shared::cta{}.bulk_group", move.adds ? ".add" : "");
  if (move.barrier) definitions_.emplace(kBulkLoadSpaces);
  std::vector<std::string> arguments{global, shared};
  const char* barrier = move.paired ? "in_first_of_pair(barrier)" : "shared_address(barrier)";
  if (move.barrier) arguments = {shared, global, text("[{}]", operands.add("r", barrier))};
  if (move.receivers != 0) {
    opcode += ".multicast::cluster";
    arguments.push_back(operands.add("h", text("u16({})", move.receivers)));
  }
  if (move.eviction != Eviction::Normal) {
    opcode += ".L2::cache_hint";
    arguments.push_back(operands.add("l", text("cache_policy<{}>()", eviction)));
  }

  std::string function = move.barrier ? "bulk_load" : move.adds ? "bulk_add" : "bulk_store";
  if (move.receivers != 0) {
    function = text("multicast<{}, {}>", move.receivers, eviction);
  } else if (move.paired) {
    function = text("load_for_pair<{}>", eviction);
  } else if (move.eviction != Eviction::Normal) {
    function += text("<{}>", eviction);
  }
  definitions_.insert(
      operands.define(text("{}({})", function, parameters), text("{} {};", opcode, join(arguments)), true));
  return "tg::" + function;
}

std::string CudaPrelude::function_for(const TensorMove& move) {
  const DType type = move.registers.buffer->type;
  const int lanes = move.by_rows ? kLanes : kLanes / 2;
  const int bits = move.by_rows ? 32 : bytes_of(type) == 4 ? 256 : 128;
  const int repeats = move.count * bits_of(type) * kLanes / (lanes * bits);
  AsmOperands operands;
  const std::string registers = operands.add_registers(move.stores ? "" : "=", "registers", type, move.count, true);
  const std::string address = operands.add("r", "address");
  const std::string form = text("sync.aligned.{}x{}b.x{}.b32", lanes, bits, repeats);
  const std::string function = text("{}_tensor<{}, {}>", move.stores ? "store" : "load", bits, repeats);
  definitions_.insert(operands.define(text("{}({}* registers, u32 address)", function, Printer::type_name(type)),
                                      move.stores ? text("tcgen05.st.{} [{}], {};", form, address, registers)
                                                  : text("tcgen05.ld.{} {}, [{}];", form, registers, address),
                                      true));
  return "tg::" + function;
}

std::string CudaPrelude::tensor_product(const MatrixMultiply& product, int blocks) {
  const DType type = product.a.start.buffer->type;
  const bool is_scaled = !product.scales.empty();
  std::string kind = is_scaled             ? "Mxf8f6f4"
                     : !is_float(type)     ? "I8"
                     : bits_of(type) == 8  ? "F8f6f4"
                     : bits_of(type) == 16 ? "F16"
                                           : "Tf32";
  const std::string function = text("tensor_mma<tg::TensorKind::{}, {}>", kind, blocks);
  kind.front() = static_cast<char>(std::tolower(kind.front()));
  const bool a_is_shared = product.a.start.buffer->scope == Scope::Shared;
  AsmOperands operands;
  const auto cells = [&](std::string_view address) { return text("[{}]", operands.add("r", address)); };
  std::vector<std::string> arguments{cells("sums"), a_is_shared ? operands.add("l", "a") : cells("a"),
                                     operands.add("l", "b"), operands.add("r", "instruction")};
  if (is_scaled) arguments.insert(arguments.end(), {cells("a_scales"), cells("b_scales")});
  definitions_.insert(operands.define(
      text("{}(u32 sums, {} a, u64 b, u32 instruction, bool accumulate{})", function, a_is_shared ? "u64" : "u32",
           is_scaled ? ", u32 a_scales, u32 b_scales" : ""),
      text("{{.reg .pred adds; setp.ne.u32 adds, {}, 0; tcgen05.mma.cta_group::{}.kind::{}{} {}, adds;}}",
           operands.add("r", "u32(accumulate)"), blocks, kind, is_scaled ? ".block_scale.scale_vec::1X" : "",
           join(arguments)),
      true));
  return "tg::" + function;
}

std::string CudaPrelude::text_for(std::string_view kernels, const Target& target) const {
  const std::string definitions = join({definitions_.begin(), definitions_.end()}, "\n");
  const std::string own =
      definitions.empty() ? "" : text("namespace tg {{\n\n{}\n}}  // namespace tg\n\n", definitions);
  const bool is_at_risk = target.quirks.traps_spoil_sums && kernels.find("wgmma<") != std::string_view::npos;
  const char* const watchdog = is_at_risk ? "#undef TG_WATCHDOG\n" : "";
  const std::string older = target.stands_in_for != 0 ? heading_as(target.stands_in_for) : "";
  const auto files = std::span(kFiles).first(std::size(kFiles) - (target.tensor_columns > 0 ? 0 : 1));
  return older + std::string(kHeading) + watchdog + needed_sections(files, kernels, definitions) + own;
}

}  // namespace tegula
