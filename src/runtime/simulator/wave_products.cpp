// AMD's MFMA and WMMA at 16 x 16, with the formulas of AMD's matrix instruction calculator. On purpose they share
// nothing with the compiler's own tables. An instruction sums in double and rounds once.
#include <algorithm>
#include <array>
#include <cstring>

#include "runtime/simulator/marks.h"

namespace tegula::simulator {
namespace {

constexpr int kLines = 16;
constexpr int kDeepest = 128;

/// Lane l holds elements of row l % 16 of A, and of column l % 16 of B and of C. Its `set` is l / 16.
struct WaveLayout {
  int gfx;
  int k;
  int factor_bytes;

  int lanes() const { return gfx < 1000 ? kWideWaveSize : kWarpSize; }
  bool repeats_factors() const { return gfx / 100 == 11; }
  int factors_held() const { return repeats_factors() ? k : kLines * k / lanes(); }
  int sums_held() const { return kLines * kLines / lanes(); }

  int depth_of(int set, int element) const {
    if (repeats_factors()) return element;
    if (k == kDeepest) return k / 2 * (element / 16) + 16 * set + element % 16;
    if (gfx / 100 == 12 && factor_bytes == 2) return 8 * (element / 4) + 4 * set + element % 4;
    return factors_held() * set + element;
  }
  int row_of(int set, int element) const {
    const bool interleaves = repeats_factors() || factor_bytes == 8;
    return interleaves ? lanes() / kLines * element + set : sums_held() * set + element;
  }
};

/// The rows of A or the columns of B, and the highest mark in each.
struct WaveFactor {
  std::vector<double> values;
  std::array<Mark, kLines> marks{};
};

const Product& product_of(const Thread& lane) { return *static_cast<const Product*>(lane.request); }
bool follows_marks() { return !machine_of(running()).unwritten_reads.empty(); }

char* held_element(const Operand& operand, int element) {
  return operand.start.span.base + operand.start.offset + int64_t{element} * operand.stride_bytes;
}
std::span<Mark> marks_of_element(const Operand& operand, int element) {
  return {marks_at(*running().block, operand.start) + int64_t{element} * operand.stride_bytes,
          static_cast<size_t>(operand.format.bytes)};
}

WaveFactor collect(std::span<const Thread> wave, Operand Product::*which, const WaveLayout& layout) {
  WaveFactor factor{std::vector<double>(static_cast<size_t>(kLines) * layout.k)};
  const bool has_marks = follows_marks();
  for (int lane = 0; lane < layout.lanes(); lane++) {
    const int line = lane % kLines;
    const Operand& own = product_of(wave[lane]).*which;
    const Operand& first = product_of(wave[line]).*which;
    for (int element = 0, held = layout.factors_held(); element < held; element++) {
      const char* const place = held_element(own, element);
      if (layout.repeats_factors() && std::memcmp(place, held_element(first, element), layout.factor_bytes) != 0) {
        throw Error(source_of(own.start.line), "{} and {} must give a WMMA the same factors", describe(wave[line]),
                    describe(wave[lane]));
      }
      own.format.read(place, 1, &factor.values[line * layout.k + layout.depth_of(lane / kLines, element)]);
      if (has_marks)
        factor.marks[line] = std::max(factor.marks[line], std::ranges::max(marks_of_element(own, element)));
    }
  }
  return factor;
}

void check_held(const Operand& operand, int elements) {
  const int bytes = (elements - 1) * operand.stride_bytes + operand.format.bytes;
  locate(operand.start, bytes, operand.format.bytes);
  if (!machine_of(running()).grid.checked) return;
  use_marks(running());
  mark_as_read(running(), operand.start, bytes);
}

}  // namespace

void wave_product(const Product& product, int gfx) {
  const WaveLayout layout{gfx, product.k, product.a.format.bytes};
  Machine& machine = machine_of(running());
  Meeting& wave = wave_of(running(), layout.lanes());
  const int line = product.c.start.line;
  if (wave.members.size() != layout.lanes()) throw Error(source_of(line), "a matrix instruction needs a whole wave");
  check_held(product.a, layout.factors_held());
  check_held(product.b, layout.factors_held());
  check_held(product.c, layout.sums_held());
  Product request = product;
  if (!machine.meet(wave, kMma, &request, "the rest of the wave to multiply", line)) return;

  const WaveFactor a = collect(wave.members, &Product::a, layout);
  const WaveFactor b = collect(wave.members, &Product::b, layout);
  for (int lane = 0; lane < layout.lanes(); lane++) {
    const Operand& sums = product_of(wave.members[lane]).c;
    const int column = lane % kLines;
    for (int element = 0; element < layout.sums_held(); element++) {
      const int row = layout.row_of(lane / kLines, element);
      char* const place = held_element(sums, element);
      double sum = 0;
      sums.format.read(place, 1, &sum);
      const double* left = &a.values[row * layout.k];
      const double* right = &b.values[column * layout.k];
      for (const double* end = left + layout.k; left != end; left++, right++) sum += *left * *right;
      sums.format.write(place, sum);
      if (!follows_marks()) continue;
      // A row or column that nothing wrote spoils only its own sums.
      for (Mark& mark : marks_of_element(sums, element)) mark = std::max({mark, a.marks[row], b.marks[column]});
    }
  }
  machine.wake(wave.waiting);
}

}  // namespace tegula::simulator
