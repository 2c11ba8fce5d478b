// What AMD's devices add to instructions.h, or do differently. TG_GFX is the architecture's number.
namespace tg {

constexpr int kWave = TG_GFX < 1000 ? 64 : 32;

TG_FUNCTION int wave_index() { return host->position(Position::Thread) / kWave; }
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
template <int K, class C, class A, class B>
TG_SERVICE void wave_product(Pointer<C> c, Pointer<A> a, Pointer<B> b) {
  host->wave_product({16, 16, K, wave_factor<K>(a), wave_factor<K>(b), accumulator(c), true}, TG_GFX);
}

}  // namespace tg
