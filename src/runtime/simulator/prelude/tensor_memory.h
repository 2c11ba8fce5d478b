// Blackwell's tensor memory, as calls to the simulator.
namespace tg {

template <int Columns, int Blocks>
TG_SERVICE void allocate_tensor(Pointer<u32> slot) {
  host->allocate_tensor(slot.place(), Columns, Blocks);
}
TG_SERVICE u32 tensor_address(Pointer<u32> slot) { return *(u32*)slot.reach(sizeof(u32), Use::Read); }
template <int Columns, int Blocks>
TG_FUNCTION void free_tensor(u32 address, TG_LINE) {
  host->free_tensor(address, Columns, line);
}

template <int Bits, int Repeats, class T>
TG_SERVICE void load_tensor(Pointer<T> registers, u32 address) {
  host->move_tensor(registers.place(), address, Bits, Repeats, false);
}
template <int Bits, int Repeats, class T>
TG_SERVICE void store_tensor(Pointer<T> registers, u32 address) {
  host->move_tensor(registers.place(), address, Bits, Repeats, true);
}

TG_FUNCTION void wait_tensor_loads() { host->order_tensor(TensorOrder::Loads); }
TG_FUNCTION void wait_tensor_stores() { host->order_tensor(TensorOrder::Stores); }
TG_FUNCTION void fence_before_sync() { host->order_tensor(TensorOrder::BeforeSync); }
TG_FUNCTION void fence_after_sync() { host->order_tensor(TensorOrder::AfterSync); }
template <int Blocks>
TG_SERVICE void arrive_after_products(Pointer<u64> barrier) {
  host->arrive_after_products(barrier.place(), false);
}
TG_SERVICE void arrive_in_pair(Pointer<u64> barrier) { host->arrive_after_products(barrier.place(), true); }
template <Eviction, class T, class... Corner>
TG_SERVICE void load_for_pair(Pointer<T> to, Pointer<u64> barrier, const TensorMap& map, Corner... corner) {
  host->load_for_pair(to.place(), {map.encoded, sizeof...(corner), {int(corner)...}}, barrier.place());
}

template <u64 Fields, class T>
TG_SERVICE Descriptor descriptor(const Array<T>& buffer, Index chunk) {
  const i64 address = buffer.span.base - host->shared_memory(0, 0, chunk.line);
  return {Fields + u64(address / 16 + chunk.value), {buffer.span, 0, chunk.line}};
}

template <class T>
TG_FUNCTION Format factor_format() {
  return {sizeof(T), read_elements<T, true>, nullptr};
}
template <TensorKind Kind>
TG_FUNCTION void issue(TensorProduct product) {
  Format* codes = product.formats;
  if constexpr (Kind == TensorKind::F16) codes[0] = factor_format<half>(), codes[1] = factor_format<bfloat16>();
  if constexpr (Kind == TensorKind::Tf32) codes[2] = factor_format<float>();
  if constexpr (Kind == TensorKind::F8f6f4 || Kind == TensorKind::Mxf8f6f4)
    codes[0] = factor_format<e4m3>(), codes[1] = factor_format<e5m2>();
  if constexpr (Kind == TensorKind::I8) codes[0] = factor_format<u8>(), codes[1] = factor_format<i8>();
  host->tensor_product(product);
}
template <TensorKind Kind, int Blocks>
TG_SERVICE void tensor_mma(u32 sums, const Descriptor& a, const Descriptor& b, u32 instruction, bool accumulate,
                           u32 a_scales = 0, u32 b_scales = 0) {
  issue<Kind>({Kind, Blocks, instruction, sums, true, a, b, accumulate, a_scales, b_scales});
}
template <TensorKind Kind, int Blocks>
TG_SERVICE void tensor_mma(u32 sums, u32 a, const Descriptor& b, u32 instruction, bool accumulate) {
  issue<Kind>({Kind, Blocks, instruction, sums, false, {a}, b, accumulate});
}
template <int Blocks>
TG_SERVICE void spread_scales(u32 address, const Descriptor& rows) {
  host->spread_scales(address, rows, factor_format<u8>(), Blocks);
}

}  // namespace tg
