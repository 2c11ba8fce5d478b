// What AMD's devices add to instructions.h, or do differently. TG_GFX is the architecture's number.
namespace tg {

constexpr int kWave = TG_GFX < 1000 ? 64 : 32;

template <int Warps = 0, bool Uniform = true>
TG_FUNCTION int wave_index() {
  return host->position(Position::Thread) / kWave;
}
#define warp_index wave_index
TG_FUNCTION void sync_wave(TG_LINE) { host->sync_wave(line); }

template <bool OrdersTensors>
TG_FUNCTION void sync_waves(TG_LINE) {
  if (TG_CHECKED) host->reach_barrier(kWave, OrdersTensors, line);
  sync_block(line);
}
#define sync_block sync_waves<true>
#define sync_shared sync_waves<false>

// Of the instructions on float, only the one that is 8 deep cuts its factors short.
template <int K, class T>
TG_FUNCTION Operand wave_factor(Pointer<T> start) {
  return K == 8 ? factor(start) : accumulator(start);
}
template <int K, int Step, class C, class A, class B>
TG_SERVICE void wave_product(Pointer<C> c, Pointer<A> a, Pointer<B> b) {
  Product product{16, 16, K, wave_factor<K>(a), wave_factor<K>(b), accumulator(c), true};
  product.a.stride_bytes = Step * sizeof(A);
  product.b.stride_bytes = sizeof(B);
  product.c.stride_bytes = Step * sizeof(C);
  host->wave_product(product, TG_GFX);
}
template <class T>
TG_SERVICE void join_halves(Pointer<T> whole, Pointer<T> own) {
  const int line = host->position(Position::Thread) % 16;
  for (int slot = 0; slot < 16; slot++) {
    store(slot_of(whole, slot), shuffle(element(own, slot / 2), line + slot % 2 * 16, 32, own.line));
  }
}

}  // namespace tg
