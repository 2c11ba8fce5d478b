"""What to write in place of each of TileLang's names that Tegula lacks."""

# By patterns of the name. The first that matches is given.
INSTEAD = {
    # Other hardware.
    "T.gemm_blockscaled, with a fragment as its accumulator": "*_blockscaled make_blockscaled_* *_block_scale",
    "T.tcgen05_gemm, which makes the descriptors": (
        "tcgen05_mma TCGEN05* ptx_tcgen05_* alloc_tcgen05_* initialize_tcgen05_* compute_umma_descriptor"
    ),
    "T.copy, with one call for each row that is gathered or scattered": "tma_gather4 tma_gather4_bytes tma_scatter4",
    "T.Persistent or T.PersistentTileScheduler": "clc_*",
    "T.gemm, which picks the target's matrix unit": "tvm_mfma* tvm_rdna_* tvm_bmma_sync ptx_mma_sm70",
    "float8_e4m3fn, float8_e5m2 or float4_e2m1fn": "float4_e2m1_unpacked* float6_e[23]m[23]fn* float8_e3m4* *b11fnuz*",
    "the vector of float32 that has as many lanes": "tfloat32x*",
    # Matrix instructions by hand.
    "T.gemm_sp": "tcgen05_gemm_sp ptx_mma_sp ptx_wgmma_sp_* *SparseTensorCoreIntrinEmitter",
    "T.wgmma_gemm and T.wait_wgmma, which make the descriptors": (
        "ptx_wgmma_* wgmma_mma WGMMA* alloc_wgmma_desc alloc_descriptor initialize_wgmma_descriptor "
        "increase_descriptor_offset compute_gmma_descriptor"
    ),
    "T.gemm, or T.tvm_mma_sync and its kin for one warp": (
        "TensorCoreIntrinEmitter* mma_fill mma_store mma_store_index_map get_ldmatrix_offset get_mma_micro_size"
    ),
    "tegula.layout.make_swizzled_layout": "get_swizzle_layout",
    # Schedules by hand.
    "T.ws, T.alloc_barrier and T.Pipelined": "WarpSpecializeFrame",
    "T.alloc_barrier and T.barrier_wait": "create_barriers ptx_init_barrier_thread_count ptx_wait_barrier",
    "T.tma_copy": "ptx_cp_async_bulk tma_load_2sm",
    "host arrays as ordinary arguments, which a call copies to the GPU and back": "annotate_host_mapped_buffers",
    # TVM's own programs.
    "@T.prim_func, with parameters that are annotated with T.Tensor": (
        "arg func_name func_ret match_buffer buffer_decl buffer_var lookup_param"
    ),
    "the `target` of tegula.compile": "target",
    "T.Kernel and T.get_thread_binding": "env_thread",
    "loops such as T.serial and T.Parallel, since there is no scheduling of TVM's blocks": (
        "axis init iter_var IterVar Range sblock_attr block_name_suffix_context"
    ),
    "T.alloc_shared, T.alloc_fragment or T.alloc_local": "allocate sblock_alloc_buffer",
    "T.alloc_global": "TVMBackendAllocWorkspace TVMBackendFreeWorkspace",
    "T.dynamic for a size, or T.alloc_var for a variable": "var",
    "`name = value`": "let get_let_value has_let_value",
    "`buffer[indices]`": "BufferLoad ProducerLoad",
    "T.Layout or T.Fragment": "index_map",
    "T.reduce_sum and its kin, or T.comm_reducer": "Reduce CommReducer",
    "T.thread_return, or an output tensor for a result": "ret",
    "0, or any other value": "undef",
    '"handle" as the dtype of a T.call_extern with no result': "void",
    "a T.vectorized loop, or T.extract_lane": "vectorcombine vectorhigh vectorlow vscale get_active_lane_mask",
    "a product in int64, and `>>`": "q_multiply_shift q_multiply_shift_per_axis",
    "T.access_ptr of the element that you mean": "handle_add_byte_offset",
    "T.call_extern with source of your own": "Call CallEffectKind call_llvm_*intrin llvm_lookup_intrinsic_id",
    "T.CUDASourceCodeKernel": "call_kernel",
    "Python for work on the host, and T.call_extern in a kernel": (
        "call_*packed* tvm_call_*packed* tvm_stack_* tvm_struct_* tvm_tuple anylist_*"
    ),
    "T.device_assert": "tvm_throw_last_error",
    "kernel.get_profiler()": "start_profile_intrinsic end_profile_intrinsic",
    "tegula.jit": "JITFunc",
    "T.gemm, which checks the types of its operands": "validate_gemm_ab_dtypes",
}
