// Binds the builder's statements. An optional argument that is None stands for a null expression.
#include <nanobind/stl/variant.h>

#include "bindings/builder_types.h"
#include "builder/annotations.h"
#include "builder/by_hand.h"
#include "builder/control.h"
#include "builder/copies.h"
#include "builder/foreign.h"
#include "builder/instructions.h"
#include "builder/launches.h"
#include "builder/matrices.h"
#include "builder/ordering.h"
#include "builder/reducers.h"
#include "builder/returns.h"
#include "builder/scalars.h"
#include "builder/tensor_memory.h"
#include "builder/threads.h"
#include "builder/tiles.h"
#include "builder/vectors.h"
#include "builder/votes.h"

namespace nb = nanobind;

namespace tegula::builder {
namespace {

using MaybeExpr = std::optional<Expr>;

template <class Enum>
void bind_enum(nb::module_& module, const char* name, std::initializer_list<std::pair<const char*, Enum>> values) {
  nb::enum_<Enum> type(module, name);
  for (const auto& [label, value] : values) type.value(label, value);
}

/// The labels are the language's own words.
void bind_enums(nb::module_& module) {
  bind_enum<Scope>(module, "Scope",
                   {{"shared", Scope::Shared}, {"fragment", Scope::Fragment}, {"local", Scope::Local}});
  bind_enum<Combiner>(module, "Combiner",
                      {{"sum", Combiner::Add},
                       {"max", Combiner::Max},
                       {"min", Combiner::Min},
                       {"max_nan", Combiner::MaxNan},
                       {"min_nan", Combiner::MinNan},
                       {"bitand", Combiner::BitAnd},
                       {"bitor", Combiner::BitOr},
                       {"bitxor", Combiner::BitXor}});
  bind_enum<Atomic::Kind>(module, "Atomic",
                          {{"add", Atomic::Kind::Add},
                           {"max", Atomic::Kind::Max},
                           {"min", Atomic::Kind::Min},
                           {"bitor", Atomic::Kind::BitOr},
                           {"load", Atomic::Kind::Load},
                           {"store", Atomic::Kind::Store}});
  bind_enum<Ordering::Kind>(
      module, "Ordering",
      {{"extreme", Ordering::Kind::Extreme}, {"leading", Ordering::Kind::Leading}, {"whole", Ordering::Kind::Whole}});
  bind_enum<MemoryOrder>(module, "MemoryOrder",
                         {{"relaxed", MemoryOrder::Relaxed},
                          {"acquire", MemoryOrder::Acquire},
                          {"consume", MemoryOrder::Acquire},
                          {"release", MemoryOrder::Release},
                          {"acq_rel", MemoryOrder::AcquireRelease},
                          {"seq_cst", MemoryOrder::Sequential}});
  bind_enum<Eviction>(
      module, "Eviction",
      {{"evict_normal", Eviction::Normal}, {"evict_first", Eviction::First}, {"evict_last", Eviction::Last}});
  bind_enum<Shuffle::Kind>(module, "Shuffle",
                           {{"xor", Shuffle::Kind::Xor},
                            {"up", Shuffle::Kind::Up},
                            {"down", Shuffle::Kind::Down},
                            {"lane", Shuffle::Kind::Index}});
  bind_enum<Barrier::Span>(
      module, "Span", {{"warp", Barrier::Span::Warp}, {"team", Barrier::Span::Team}, {"grid", Barrier::Span::Grid}});
  bind_enum<Queue>(module, "Queue", {{"loads", Queue::Loads}, {"matrix", Queue::Matrix}, {"stores", Queue::Stores}});
}

void bind_buffers(nb::module_& module) {
  module.def("tensor",
             [](Builder& builder, const std::string& name, int type, const Exprs& shape, const Exprs& strides) {
               return Operand::whole(make_tensor(name, static_cast<DType>(type), shape, strides, builder.where));
             });
  module.def("add_parameter", [](Builder& builder, const Operand& tensor) { builder.add_parameter({tensor.buffer}); });
  module.def("add_workspace", [](Builder& builder, const Operand& tensor) { builder.add_workspace(tensor.buffer); });
  module.def("place_tensor", [](Builder& builder, const Operand& tensor, const Expr& address) {
    return Operand::whole(place_tensor(builder, tensor.buffer, address));
  });
  module.def("allocate", [](Builder& builder, const std::string& name, int type, Scope scope, const Exprs& shape) {
    return Operand::whole(allocate(builder, name, static_cast<DType>(type), scope, shape));
  });
  module.def("allocate_in_tensor_memory", [](Builder& builder, const std::string& name, int type, const Exprs& shape) {
    return Operand::whole(allocate_in_tensor_memory(builder, name, static_cast<DType>(type), shape));
  });
  module.def("view",
             [](Builder& builder, const std::string& name, const Operand& source, const Exprs& shape, int type) {
               return Operand::whole(make_view(builder, name, source, shape, static_cast<DType>(type)));
             });
  module.def("pinned", &pinned);
  module.def("is_negative", &is_negative);
  module.def("load", [](Builder& builder, const Operand& point) {
    return read(element_at(builder, point, "an expression"), builder.where);
  });
  module.def("store", &store);
  module.def("load_run", [](Builder& builder, const Operand& start, int bits, int type, const Expr& wanted) {
    return load_run(builder, start, bits, static_cast<DType>(type), wanted);
  });
  module.def("store_run", &store_run);
  module.def("apply_to_lanes", &apply_to_lanes);
  module.def("regroup_bits",
             [](const Exprs& lanes, int type) { return regroup_bits(lanes, static_cast<DType>(type), user_line()); });

  module.def("annotate_threads", &annotate_threads);
  module.def("annotate_memory", &annotate_memory);
  module.def("annotate_safe_value", &annotate_safe_value);
  module.def("annotate_overlap", &annotate_overlap);
  module.def("use_swizzle", &use_swizzle);
}

void bind_control(nb::module_& module) {
  nb::class_<Bounds>(module, "Bounds").def(nb::init<Expr, Expr, Expr>());
  nb::class_<Schedule>(module, "Schedule").def(nb::init<int, Shape, Shape, bool>());
  module.def("open_if", &open_if);
  module.def("open_else", [](Builder& builder) {
    close_remainders(builder);
    open_else(builder);
  });
  module.def("thread_return", &thread_return);
  module.def("open_groups", &open_groups);
  module.def("choose_lazily", &choose_lazily);
  module.def("open_serial", &open_serial);
  module.def("open_pipelined", &open_pipelined);
  module.def("open_parallel", &open_parallel);
  module.def("open_persistent", &open_persistent);
  module.def("open_while", &open_while);
  module.def("jump", &jump);
  module.def("assume", [](Builder& builder, const Expr& condition) {
    builder.emit({Assume{truth(condition)}, builder.where});
  });
  module.def("require", [](Builder& builder, const Expr& condition, const std::string& message) {
    builder.emit({Assert{truth(condition), message}, builder.where});
  });
}

void bind_tiles(nb::module_& module) {
  nb::class_<CopyOptions>(module, "CopyOptions").def(nb::init<std::optional<ThreadLayout>, int, bool, Eviction>());
  nb::class_<Convolution>(module, "Convolution").def(nb::init<Expr, Expr, Expr, Expr>());
  module.def("copy", &copy);
  module.def("start_bulk_copies", &start_bulk_copies);
  module.def("fill", &fill);
  module.def("transpose", &transpose);
  module.def("im2col", &im2col);
  module.def("gemm", [](Builder& builder, const Operand& a, const Operand& b, const Operand& c, bool transpose_a,
                        bool transpose_b, const Expr& clear, int policy, bool user_waits) {
    gemm(builder, a, b, c,
         {.transpose_a = transpose_a,
          .transpose_b = transpose_b,
          .clear = clear,
          .policy = static_cast<WarpPolicy>(policy),
          .user_waits = user_waits});
  });
  module.def("start_product",
             [](Builder& builder, const Operand& a, const Operand& b, const Operand& c, bool transpose_a,
                bool transpose_b, const Expr& clear, int policy, bool paired, const std::vector<Operand>& codes,
                const std::vector<int64_t>& runs, const Expr& start) {
               std::vector<GivenScales> scales;
               for (size_t index = 0; index < codes.size(); ++index) scales.push_back({codes[index], runs.at(index)});
               start_product(builder, a, b, c,
                             {.transpose_a = transpose_a,
                              .transpose_b = transpose_b,
                              .clear = clear,
                              .policy = static_cast<WarpPolicy>(policy),
                              .paired = paired},
                             scales, start);
             });
  module.def("interleave_scales", &interleave_scales);
  module.def("spread_scales", &spread_scales);
  module.def("sparse_gemm", [](Builder& builder, const Operand& a, const Operand& pattern, const Operand& b,
                               const Operand& c, bool transpose_a, bool transpose_pattern, bool transpose_b,
                               const Expr& clear, int policy, bool user_waits) {
    gemm(builder, a, b, c,
         {.transpose_a = transpose_a,
          .transpose_b = transpose_b,
          .clear = clear,
          .policy = static_cast<WarpPolicy>(policy),
          .user_waits = user_waits,
          .transpose_pattern = transpose_pattern},
         pattern);
  });
  module.def("reduce", [](Builder& builder, const Operand& from, const Operand& to, int axis, Combiner combiner,
                          bool absolute, bool clear) {
    reduce(builder, from, to, {.axis = axis, .combiner = combiner, .absolute = absolute, .clear = clear});
  });
  module.def("scan", &scan);
  module.def("order", [](Builder& builder, const Operand& from, const std::optional<Operand>& values,
                         const std::optional<Operand>& places, const std::string& operation, Ordering::Kind kind,
                         int axis, bool descending) {
    order(builder, from, values, places, {operation, kind, axis, descending});
  });
  module.def("test_elements", &test_elements);

  module.def("atomic", [](Builder& builder, Atomic::Kind kind, const Operand& point, const MaybeExpr& value,
                          MemoryOrder order, bool wants_previous) {
    const Expr previous = atomic(builder, kind, point, value.value_or(Expr()), order, wants_previous);
    return previous ? MaybeExpr(previous) : std::nullopt;
  });
  module.def("atomic_tile",
             [](Builder& builder, Atomic::Kind kind, const Operand& to, const std::optional<Operand>& from,
                const MaybeExpr& value, MemoryOrder order, const CopyOptions& options) {
               atomic_tile(builder, kind, to, from, value.value_or(Expr()), order, options);
             });
  module.def("atomic_run", &atomic_run);

  module.def("allocate_reducer",
             [](Builder& builder, const std::string& name, int type, const Exprs& shape, Combiner op) {
               return Operand::whole(allocate_reducer(builder, name, static_cast<DType>(type), shape, op));
             });
  module.def("start_reducer", [](Builder& builder, const Operand& reducer, const MaybeExpr& value) {
    start_reducer(builder, reducer, value.value_or(Expr()));
  });
  module.def("update_reducer", &update_reducer);
  module.def("finalize_reducer", &finalize_reducer);
}

void bind_matrices(nb::module_& module) {
  using Role = MatrixTiles::Role;
  bind_enum<Role>(module, "TileRole",
                  {{"left", Role::Left}, {"right", Role::Right}, {"accumulator", Role::Accumulator}});
  nb::class_<TileUse>(module, "TileUse")
      .def(nb::init<Operand, Expr, std::optional<Role>, int, int, int, int, int, std::optional<bool>>());
  module.def("allocate_tiles",
             [](Builder& builder, const std::string& name, int type, const Exprs& shape, std::optional<Role> role) {
               return Operand::whole(allocate_tiles(builder, name, static_cast<DType>(type), shape, role));
             });
  module.def("fill_tile", &fill_tile);
  module.def("move_tile", &move_tile);
  module.def("multiply_tiles", &multiply_tiles);
  module.def("multiply_registers", [](Builder& builder, int m, int k, const Operand& a, int a_type, const Operand& b,
                                      int b_type, const Operand& c, int c_type) {
    multiply_registers(builder, m, k, a, static_cast<DType>(a_type), b, static_cast<DType>(b_type), c,
                       static_cast<DType>(c_type));
  });
  module.def("move_matrix_rows", &move_matrix_rows);
}

void bind_threads(nb::module_& module) {
  module.def("shuffle", &shuffle);
  module.def("warp_reduce", &warp_reduce);
  module.def("ballot", &ballot);
  module.def("active_lanes", &active_lanes);
  module.def("matching_lanes", &matching_lanes);
  module.def("lanes_if_equal", &lanes_if_equal);
  module.def("synchronize_lanes", &synchronize_lanes);
  module.def("count_threads", &count_threads);
  module.def("synchronize", &synchronize);
  module.def("allocate_barriers", [](Builder& builder, const std::string& name, const std::vector<int>& arrivals) {
    return Operand::whole(allocate_barriers(builder, name, arrivals));
  });
  module.def("arrive", &arrive);
  module.def("await_phase", &await_phase);
  module.def("wait_for_queue", &wait_for_queue);
  module.def("open_asynchronous", &open_asynchronous);
  module.def("start_copy", &start_copy);
  module.def("start_run", &start_run);
  module.def("commit_queue", &commit_queue);
  module.def("start_expected_load", &start_expected_load);
  module.def("expect_bytes", &expect_bytes);
  module.def("arrive_after_loads", &arrive_after_loads);
  module.def("arrive_after_products", &arrive_after_products);
  module.def("meet_by_name", &meet_by_name);
  module.def("ask_for_registers", &ask_for_registers);
  module.def("dot_four", &dot_four);
  module.def("print_value", [](Builder& builder, const std::string& message, const MaybeExpr& value) {
    print_value(builder, message, value.value_or(Expr()));
  });
  module.def("print_elements", &print_elements);
  module.def("seed_generator", [](Builder& builder, const Expr& seed, const MaybeExpr& sequence, const Expr& offset) {
    seed_generator(builder, seed, sequence.value_or(Expr()), offset);
  });
  module.def("random_bits", &random_bits);
  module.def("random_real", [](Builder& builder, int type, bool normal) {
    return random_real(builder, static_cast<DType>(type), normal);
  });
}

void bind_launches(nb::module_& module) {
  using Step = ClusterStep::Kind;
  bind_enum<Step>(module, "ClusterStep",
                  {{"arrive", Step::Arrive}, {"arrive_relaxed", Step::ArriveRelaxed}, {"wait", Step::Wait}});
  module.def("describe_launch", &describe_launch);
  module.def("depend_on_grid", &depend_on_grid);
  module.def("cluster_shape", &cluster_shape);
  module.def("cluster_rank", &cluster_rank);
  module.def("step_cluster", &step_cluster);
  module.def("arrive_at", &arrive_at);
  module.def("send", &send);
  module.def("copy_to_receivers", &copy_to_receivers);
  module.def("start_multicast", &start_multicast);
}

void bind_foreign(nb::module_& module) {
  nb::class_<Pointer>(module, "Pointer").def(nb::init<Operand, bool>());
  module.def("moved_start", &moved_start);
  module.def("import_source", &import_source);
  module.def("call_foreign",
             [](Builder& builder, const std::string& symbol, const std::vector<std::variant<Expr, Pointer>>& arguments,
                std::optional<int> type) -> MaybeExpr {
               if (type) return call_foreign(builder, symbol, arguments, static_cast<DType>(*type));
               call_foreign(builder, symbol, arguments, std::nullopt);
               return std::nullopt;
             });
  module.def("call_source_kernel", &call_source_kernel);
}

}  // namespace

}  // namespace tegula::builder

void tegula::bind_statements(nb::module_& module) {
  auto inner = nb::borrow<nb::module_>(module.attr("builder"));
  builder::bind_enums(inner);
  builder::bind_buffers(inner);
  builder::bind_control(inner);
  builder::bind_tiles(inner);
  builder::bind_matrices(inner);
  builder::bind_threads(inner);
  builder::bind_launches(inner);
  builder::bind_foreign(inner);
}
