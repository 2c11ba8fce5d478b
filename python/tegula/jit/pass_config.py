"""The keys of `pass_configs`, and what they mean to the compiler."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

from tegula import _core

__all__ = ["PassConfigKey"]


class PassConfigKey(str, enum.Enum):
    """TileLang's options, under its names. Those of the first group have an effect, and the others are accepted."""

    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"
    TL_DISABLE_FAST_MATH = "tl.disable_fast_math"
    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    TL_DISABLE_THREAD_STORAGE_SYNC = "tl.disable_thread_storage_sync"
    TL_DEVICE_COMPILE_FLAGS = "tl.device_compile_flags"
    TL_EMIT_LINE_DIRECTIVES = "tl.emit_line_directives"
    DISABLE_SPLIT_SUMS = "tegula.disable_split_sums"  # Tegula's own, as are the next four.
    DISABLE_TF32 = "tegula.disable_tf32"
    CHECK_INDICES = "tegula.check_indices"
    SCHEDULE = "tegula.schedule"
    LAYOUTS = "tegula.layouts"

    ARITH_Z3_RLIMIT = "arith.z3_rlimit"
    CUDA_KERNELS_OUTPUT_DIR = "cuda.kernels_output_dir"
    TIR_ADD_LOWER_PASS = "tirx.add_lower_pass"
    TIR_DISABLE_CSE = "tirx.disable_cse_tir"
    TIR_DISABLE_STORAGE_REWRITE = "tirx.disable_storage_rewrite"
    TIR_DISABLE_VECTORIZE = "tirx.disable_vectorize"
    TIR_ENABLE_DEBUG = "tirx.enable_debug"
    TIR_ENABLE_EQUIV_TERMS_IN_CSE = "tir.enable_equiv_terms_in_cse_tir"
    TIR_MERGE_STATIC_SMEM = "tirx.merge_static_smem"
    TIR_NOALIAS = "tirx.noalias"
    TIR_SIMPLIFY = "tirx.Simplify"
    TIR_USE_ASYNC_COPY = "tirx.use_async_copy"
    TL_AST_PRINT_ENABLE = "tl.ast_print_enable"
    TL_CONFIG_INDEX_BITWIDTH = "tl.config_index_bitwidth"
    TL_CPU_PARALLEL = "tl.cpu_parallel"
    TL_CPU_PARALLEL_MIN_TRIP = "tl.cpu_parallel_min_trip"
    TL_CUDA_COMPILER = "tl.cuda_compiler"
    TL_DEBUG_MERGE_SHARED_MEMORY_ALLOCATIONS = "tl.debug_merge_shared_memory_allocations"
    TL_DISABLE_BUFFER_INIT_CHECK = "tl.disable_buffer_init_check"
    TL_DISABLE_DATA_RACE_CHECK = "tl.disable_data_race_check"
    TL_DISABLE_DYNAMIC_TAIL_SPLIT = "tl.disable_dynamic_tail_split"
    TL_DISABLE_LOOP_UNSWITCHING = "tl.disable_loop_unswitching"
    TL_DISABLE_OUT_OF_BOUND_WARNING = "tl.disable_out_of_bound_warning"
    TL_DISABLE_PRELOWER_SEMANTIC_CHECK = "tl.disable_prelower_semantic_check"
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"
    TL_DISABLE_SHARED_MEMORY_REUSE = "tl.disable_shared_memory_reuse"
    TL_DISABLE_SHUFFLE_ELECT = "tl.disable_shuffle_elect"
    TL_DISABLE_VECTORIZE_256 = "tl.disable_vectorize_256"
    TL_DUMP_IR_DIR = "tl.dump_ir_path"
    TL_DYNAMIC_ALIGNMENT = "tl.dynamic_alignment"
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = "tl.enable_aggressive_shared_memory_merge"
    TL_ENABLE_ASYNC_COPY = "tl.enable_async_copy"
    TL_ENABLE_AUTO_SCHEDULE = "tl.enable_auto_schedule"
    TL_ENABLE_AUTO_WARP_SPECIALIZATION = "tl.enable_auto_warp_specialization"
    TL_ENABLE_DUMP_IR = "tl.enable_dump_ir"
    TL_ENABLE_FP32X2_REDUCTION = "tl.enable_fp32x2_reduction"
    TL_ENABLE_LOWER_LDGSTG = "tl.enable_lower_ldgstg"
    TL_ENABLE_LOWER_LDGSTG_PREDICATED = "tl.enable_lower_ldgstg_predicated"
    TL_ENABLE_PTXAS_VERBOSE_OUTPUT = "tl.enable_ptxas_verbose_output"
    TL_ENABLE_REDUCER_PLAN_VERBOSE = "tl.enable_reducer_plan_verbose"
    TL_ENABLE_VECTORIZE_PLANNER_VERBOSE = "tl.enable_vectorize_planner_verbose"
    TL_FORCE_LET_INLINE = "tl.force_let_inline"
    TL_IF_STMT_BINDING_INLINE_REPLAYABLE_BINDS = "tl.if_stmt_binding_inline_replayable_binds"
    TL_LAYOUT_COST_MODEL = "tl.layout_cost_model"
    TL_LAYOUT_VISUALIZATION_ENABLE = "tl.layout_visualization_enable"
    TL_LAYOUT_VISUALIZATION_FORMATS = "tl.layout_visualization_formats"
    TL_LOOP_UNSWITCHING_ALLOW_NON_TRIVIAL_ELSE = "tl.loop_unswitching_allow_non_trivial_else"
    TL_PASS_PROFILE = "tl.pass_profile"
    TL_PASS_PROFILE_THRESHOLD_MS = "tl.pass_profile_threshold_ms"
    TL_PTXAS_REGISTER_USAGE_LEVEL = "tl.ptxas_register_usage_level"
    TL_REDUCER_FORCE_BASELINE = "tl.reducer_force_baseline"
    TL_SIMPLIFY = "tl.Simplify"
    TL_SIMPLIFY_APPLY_CONSTRAINTS_TO_BOOLEAN_BRANCHES = "apply_constraints_to_boolean_branches"
    TL_SIMPLIFY_CONVERT_BOOLEAN_TO_AND_OF_ORS = "convert_boolean_to_and_of_ors"
    TL_SIMPLIFY_ENABLE_LET_INLINE = "enable_simplify_let_inline"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_PROVE_CONDITIONAL = "propagate_knowns_to_prove_conditional"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_SIMPLIFY_EXPRESSIONS = "propagate_knowns_to_simplify_expressions"
    TL_SIMPLIFY_TRANSITIVELY_PROVE_INEQUALITIES = "transitively_prove_inequalities"
    TL_STORAGE_REWRITE_DETECT_INPLACE = "tl.storage_rewrite_detect_inplace"


def _key(name: object) -> PassConfigKey:
    # TileLang has spelt the prefix of these keys both ways.
    known = {spelling: key for key in PassConfigKey for spelling in (key.value, key.value.replace("tirx.", "tir."))}
    if isinstance(name, str) and name in known:
        return known[name]
    import difflib  # Slow to import, and needed only for this mistake.

    close = difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f"did you mean {close[0]!r}?" if close else "the keys are the members of tegula.PassConfigKey"
    raise _core.Error(f"pass_configs has the unknown key {name!r}\n  hint: {hint}")


def _options(*layers: Mapping[Any, object] | None) -> _core.Options:
    """The compiler's options for these `pass_configs`, of which later ones win."""
    chosen: dict[PassConfigKey, object] = {}
    for layer in layers:
        if not isinstance(layer, Mapping | None):
            raise _core.Error(f"pass_configs must be a dict, but got {type(layer).__name__}")
        chosen |= {_key(name): value for name, value in (layer or {}).items()}

    def is_set(key: PassConfigKey) -> bool:
        value = chosen.get(key, False)
        if value not in (True, False):
            raise _core.Error(f"pass_configs[{key.value!r}] must be True or False, but got {value!r}")
        return bool(value)

    def candidate(key: PassConfigKey) -> int:
        value = chosen.get(key, 0)
        if not isinstance(value, int) or not 0 <= value < 1000:
            raise _core.Error(f"pass_configs[{key.value!r}] must be a candidate's number, or 0, but got {value!r}")
        return value

    options = _core.Options()
    options.schedule, options.layouts = candidate(PassConfigKey.SCHEDULE), candidate(PassConfigKey.LAYOUTS)
    options.fast_math = is_set(PassConfigKey.TL_ENABLE_FAST_MATH) and not is_set(PassConfigKey.TL_DISABLE_FAST_MATH)
    options.allow_teams = not is_set(PassConfigKey.TL_DISABLE_WARP_SPECIALIZED)
    options.allow_bulk_copies = not is_set(PassConfigKey.TL_DISABLE_TMA_LOWER)
    options.allow_asynchronous_units = not is_set(PassConfigKey.TL_DISABLE_WGMMA)
    options.allow_tf32 = not is_set(PassConfigKey.DISABLE_TF32)
    options.allow_split_sums = not is_set(PassConfigKey.DISABLE_SPLIT_SUMS)
    options.checks_indices = is_set(PassConfigKey.CHECK_INDICES)
    return options
