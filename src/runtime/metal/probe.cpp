#include "runtime/metal/probe.h"

#include <array>
#include <map>
#include <mutex>
#include <random>

#include "runtime/metal/gpu.h"
#include "runtime/metal/prelude.h"
#include "runtime/simulator/metal_text.h"
#include "runtime/simulator/simulator.h"
#include "support/error.h"
#include "target/apple.h"

namespace tegula {
namespace {

constexpr std::string_view kProbe =
#include "prelude/metal_probe.h.inc"
    ;

// As in that text.
constexpr int kLanes = 32;
constexpr int kSlots = 40;
constexpr int kRecords = 5;
constexpr int kTypes = 2;
constexpr int kPitch = 32;
using Record = std::array<std::array<float, kSlots>, kLanes>;

/// Calls `visit(operand, row, column, value)` for each slot of each lane, as the compiler takes `unit` to lay them out.
template <class Visit>
void for_slots(const MatrixUnit& unit, Record& record, const Visit& visit) {
  const std::array lanes{unit.a.registers.value(), unit.b.registers.value(), unit.c};
  const std::array<Shape, 3> shapes{{{unit.m, unit.k}, {unit.k, unit.n}, {unit.m, unit.n}}};
  int64_t first = 0;
  for (int operand = 0; operand < 3; ++operand) {
    const Layout layout(shapes.at(operand), lanes.at(operand).thread, lanes.at(operand).slot);
    const int64_t columns = layout.shape()[1];
    for (int64_t at = 0; at < kLanes * layout.slots(); ++at) {
      const int64_t element = layout.table()[at];
      visit(operand, element / columns, element % columns,
            record.at(at / layout.slots()).at(first + at % layout.slots()));
    }
    first += layout.slots();
  }
}

bool is_right_product(const MatrixUnit& unit, Record& record) {
  std::array<std::array<std::array<float, kPitch>, kPitch>, 2> factors{};
  bool right = true;
  for_slots(unit, record, [&](int operand, int64_t row, int64_t column, float value) {
    if (operand < 2) {
      factors.at(operand).at(row).at(column) = value == 0 ? -1 : 2;
      return;
    }
    float sum = 1;
    for (int k = 0; k < unit.k; ++k) sum += factors[0].at(row).at(k) * factors[1].at(k).at(column);
    right = right && value == sum;
  });
  return right;
}

std::string probe(bool simulate) {
  const auto constant = [](int64_t value) { return Formula{{{Formula::Op::Constant, value}}}; };
  std::vector<Record> records(size_t{kTypes} * kRecords);
  const Artifact artifact{
      .name = "probe",
      .target = "metal4",
      .source = metal_probe_source(),
      .parameters = {{.name = "records",
                      .written = true,
                      .shape = {constant(std::ssize(records) * kLanes * kSlots)},
                      .strides = {constant(1)}}},
      .launches = {{.entry = "probe", .blocks = constant(1), .threads = kLanes}},
  };
  std::minstd_rand random;  // NOLINT(cert-msc32-c, cert-msc51-cpp): every probe asks the same
  for (Record& record : records) {
    for (auto& lane : record) {
      for (float& value : lane) value = static_cast<float>(random() >> 8 & 1);
    }
  }
  try {
    const auto address = reinterpret_cast<uint64_t>(records.data());
    (simulate ? load_simulated(artifact, true) : metal::load(artifact))->run({.words = {&address, 1}});
  } catch (const Error& error) {
    if (simulate) throw;
    return text("its probe failed: {}", error.what());
  }

  for (const MatrixUnit* unit : apple_target(true).units) {
    if (unit->family != MatrixUnit::Family::Matmul2d) continue;
    const int form = (is_transposed(unit->a) ? 2 : 0) + (is_transposed(unit->b) ? 1 : 0);
    for (size_t type = 0; type < kTypes; ++type) {
      bool placed = true;
      for_slots(*unit, records[type * kRecords], [&](int, int64_t row, int64_t column, float place) {
        placed = placed && (form != 0 || place == static_cast<float>(row * kPitch + column));
      });
      if (!placed) return "the probe found another lane layout than the M5's";
      if (!is_right_product(*unit, records[type * kRecords + 1 + form])) return "the probe's product was wrong";
    }
  }
  return "";
}

}  // namespace

std::string metal_probe_source() { return metal::with_prelude(kProbe); }

std::string metal4_obstacle(bool simulate) {
  static std::mutex mutex;
  static std::map<std::string, std::string> answers;
  const std::string chip = simulate ? simulator::simulated_chip() : "";
  {
    const std::scoped_lock lock(mutex);
    if (const auto known = answers.find(chip); known != answers.end()) return known->second;
  }
  // No lock is held while a compiler runs, so the child of a fork never waits for a thread that is gone.
  std::string answer = simulate ? "" : metal::tensors_obstacle();
  if (answer.empty()) answer = probe(simulate);
  const std::scoped_lock lock(mutex);
  return answers[chip] = answer;
}

}  // namespace tegula
