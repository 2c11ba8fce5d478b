// A load, store or product takes effect when it is issued, except that a load's registers fill only at its wait. The
// checks make sure that no thread could have told.
#include "runtime/simulator/tensor_memory.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <string>

#include "runtime/simulator/marks.h"
#include "runtime/simulator/services.h"
#include "support/text.h"

namespace tegula::simulator {
namespace {

constexpr int kCellBytes = 4;

std::string describe_tensor_access(const TensorAccess& access) {
  using enum TensorAccess::Kind;
  if (access.kind == Product) return text("a product of thread {} of block {}", access.thread, access.block);
  return text("a {} by warp {} of block {}",
              access.kind == Load    ? "load"
              : access.kind == Store ? "store"
                                     : "deallocation",
              access.thread / kWarpSize, access.block);
}

struct TensorRequest {
  uint32_t address;
  Place registers;
};

/// Gathers the warp for an instruction that all its lanes give the same address. True for the last lane to come.
bool meet_at_address(TensorRequest& request, int line) {
  Meeting& warp = warp_of(running());
  if (warp.members.size() != kWarpSize) throw Error(source_of(line), "tensor memory needs a whole warp");
  if (!machine_of(running()).meet(warp, kTensorMemory, &request, "the rest of the warp to use tensor memory", line))
    return false;
  for (const Thread& lane : warp.members) {
    if (static_cast<const TensorRequest*>(lane.request)->address == request.address) continue;
    throw Error(source_of(line), "{} and {} disagree on an address in tensor memory", describe(lane),
                describe(running()));
  }
  return true;
}

/// PTX ISA, "Matrix fragments for shape 32x32b", "16x128b" and "16x256b": the cell of a lane's register, from the
/// address on.
TensorAddress cell_of_register(int bits, int lane, int index) {
  if (bits == 32) return TensorAddress(lane << 16 | index);
  const int run = bits / 128;
  const int down = lane / 4 + index / run % 2 * 8;
  return TensorAddress(down << 16 | (index / (2 * run) * 4 * run + lane % 4 * run + index % run));
}

void mark_register(Block& block, const Place& registers, int index, Mark mark) {
  if (block.history) std::fill_n(marks_at(block, registers) + index * kCellBytes, kCellBytes, mark);
}

void start_store(TensorMemory::Cell& cell, Block& block, const Place& registers, int index) {
  std::memcpy(&cell.bits, registers.span.base + registers.offset + index * kCellBytes, kCellBytes);
  const Mark* marks = block.history ? marks_at(block, registers) + index * kCellBytes : nullptr;
  cell.mark = marks ? *std::max_element(marks, marks + kCellBytes) : kWritten;
}

/// Until the wait, the registers hold nothing that the kernel may use.
void start_load(const Place& registers, int count) {
  const Thread& thread = running();
  std::memset(registers.span.base + registers.offset, 0xff, static_cast<size_t>(count) * kCellBytes);
  if (!thread.block->history) return;
  const Mark mark = mark_of_read(registers, [&] {
    return Error(source_of(registers.line), "{} uses `{}` with no tcgen05.wait::ld after its load from tensor memory",
                 describe(thread), machine_of(thread).grid.listing.name(registers.span));
  });
  for (int index = 0; index < count; index++) mark_register(*thread.block, registers, index, mark);
}

void finish_loads(TensorMemory::PerThread& own, Block& block) {
  for (const auto& [registers, cells] : own.deliveries) {
    for (int index = 0; index < std::ssize(cells); index++) {
      std::memcpy(registers.span.base + registers.offset + index * kCellBytes, &cells[index].bits, kCellBytes);
      mark_register(block, registers, index, mark_of_cell(cells[index].mark, registers.line));
    }
  }
  own.deliveries.clear();
}

}  // namespace

TensorMemory& TensorMemory::in(Block& block) {
  if (!block.tensor_memory) {
    block.tensor_memory = std::make_shared<TensorMemory>();
    block.tensor_memory->threads_.resize(block.threads.size());
  }
  return *block.tensor_memory;
}

int TensorMemory::allocate(int columns, int blocks, int line) {
  if (columns < 32 || columns > kColumns || !std::has_single_bit(static_cast<unsigned>(columns))) {
    throw Error(source_of(line), "tensor memory comes in powers of two from 32 to 512 columns, not {}", columns);
  }
  if (allocated_at_ != 0) throw Error(source_of(line), "the block has given up its right to allocate tensor memory");
  allocated_at_ = line;
  held_columns_ = columns;
  blocks_ = blocks;
  return kColumns - columns;
}

void TensorMemory::free(int column, int columns, std::span<const Thread> warp, int line) {
  if (columns != held_columns_ || column != kColumns - columns) {
    throw Error(source_of(line), "{} frees {} columns of tensor memory from {} on, which is not what it allocated",
                describe(running()), columns, column);
  }
  const auto access = std::make_shared<TensorAccess>(
      TensorAccess{TensorAccess::Kind::Free, running().block->index, warp.front().index, line});
  for (int lane = 0; lane < kLanes; lane += kBandLanes) touch(access, true, lane, column, columns, warp);
  held_columns_ = 0;
}

void TensorMemory::check_freed(const Block& block) const {
  if (held_columns_ == 0) return;
  throw Error(block.machine->grid.listing.where(allocated_at_), "block {} ends without freeing its tensor memory",
              block.index);
}

void TensorMemory::require_order(const TensorAccess& earlier, const TensorAccess& later, int lane, int column,
                                 std::span<const Thread> threads) {
  const bool is_product = earlier.kind == TensorAccess::Kind::Product;
  const bool is_in_order = is_product
                               ? earlier.thread == later.thread && earlier.chain != 0 && earlier.chain == later.chain
                               : earlier.is_awaited && earlier.thread / kWarpSize == later.thread / kWarpSize;
  if (is_in_order && earlier.block == later.block) return;
  const char* missing = nullptr;
  if (!is_product && !earlier.is_awaited) {
    missing = earlier.kind == TensorAccess::Kind::Load ? "tcgen05.wait::ld" : "tcgen05.wait::st";
  } else if (!earlier.done) {
    missing = "tcgen05.fence::before_thread_sync";
  }
  for (const Thread& thread : missing ? std::span<const Thread>() : threads) {
    if (current().of(thread).fenced.knows(earlier.block, *earlier.done)) continue;
    missing = thread.observer.knows(earlier.block, *earlier.done) ? "tcgen05.fence::after_thread_sync"
              : is_product                                        ? "commit and wait for that to finish"
                                                                  : "barrier";
  }
  if (!missing) return;
  machine_of(running()).drop_suspicion();
  const SourceLocation before = source_of(earlier.line);
  throw Error(source_of(later.line),
              "tensor-memory race: {} uses column {} of lane {} after {}{}, with no {} in between",
              describe_tensor_access(later), column, lane, describe_tensor_access(earlier),
              before ? " at " + before.brief() : "", missing);
}

void TensorMemory::touch(const std::shared_ptr<TensorAccess>& access, bool writes, int first_lane, int column,
                         int columns, std::span<const Thread> threads) {
  if (column < kColumns - held_columns_ || column + columns > kColumns) {
    throw Error(source_of(access->line), "access out of range: {} uses columns {} to {} of tensor memory, but {}",
                describe_tensor_access(*access), column, column + columns - 1,
                held_columns_ == 0 ? "the block has none"
                                   : text("the block has {} to {}", kColumns - held_columns_, kColumns - 1));
  }
  if (!running().block->history) return;
  const auto is_superseded = [&](const std::shared_ptr<TensorAccess>& read) {
    return read->block == access->block && read->thread == access->thread && read->kind == access->kind;
  };
  const TensorAccess* cleared_write = nullptr;  // Neighbouring columns mostly have the same past.
  const TensorAccess* cleared_read = nullptr;
  Uses* uses = &uses_[first_lane / kBandLanes * kColumns + column];
  for (int at = column; at < column + columns; at++, uses++) {
    const auto follow = [&](const TensorAccess* earlier, const TensorAccess*& cleared) {
      if (earlier && earlier != cleared) require_order(*earlier, *access, first_lane, at, threads);
      cleared = earlier;
    };
    follow(uses->write.get(), cleared_write);
    if (writes) {
      for (const auto& read : uses->reads) follow(read.get(), cleared_read);
      uses->reads.clear();
      uses->write = access;
    } else {
      std::erase_if(uses->reads, is_superseded);
      uses->reads.push_back(access);
    }
  }
}

Mark mark_of_cell(Mark mark, int line) {
  if (mark != kUnwritten || !running().block->history) return mark;
  return mark_of_read({{.origin = line}, 0, line}, [&] {
    return Error(source_of(line), "read of uninitialised tensor memory: {} reads a cell that nothing wrote",
                 describe(running()));
  });
}

void allocate_tensor(const Place& slot, int columns, int blocks) {
  TensorRequest request{0, slot};
  if (!meet_at_address(request, slot.line)) return;
  const auto address = static_cast<uint32_t>(TensorMemory::current().allocate(columns, blocks, slot.line));
  char* const place = locate(slot, kCellBytes, kCellBytes);
  access(slot, kCellBytes, Use::Write, &address, kWholeByte);
  std::memcpy(place, &address, kCellBytes);
  machine_of(running()).wake(warp_of(running()).waiting);
}

void free_tensor(unsigned address, int columns, int line) {
  TensorRequest request{address};
  if (!meet_at_address(request, line)) return;
  Meeting& warp = warp_of(running());
  TensorMemory::current().free(static_cast<int>(address), columns, warp.members, line);
  machine_of(running()).wake(warp.waiting);
}

void move_tensor(const Place& registers, unsigned address, int bits, int repeats, bool stores) {
  Thread& thread = running();
  Block& block = *thread.block;
  const int line = registers.line;
  const int lanes = bits == 32 ? kWarpSize : TensorMemory::kBandLanes;
  const int count = lanes * bits / (kWarpSize * 32) * repeats;
  if ((bits != 32 && bits != 128 && bits != 256) || !std::has_single_bit(static_cast<unsigned>(repeats)) || count > 128)
    throw Error(source_of(line), "no instruction moves {}x{}b of tensor memory {} times", lanes, bits, repeats);
  locate(registers, count * kCellBytes, kCellBytes);
  if (block.history) use_marks(thread);
  if (block.history && stores) mark_as_read(thread, registers, count * kCellBytes);
  if (!stores) start_load(registers, count);
  TensorRequest request{address, registers};
  if (!meet_at_address(request, line)) return;

  Meeting& warp = warp_of(thread);
  const TensorAddress start(address);
  const int own_lanes = thread.index / kWarpSize % 4 * kWarpSize;
  if (start.lane != own_lanes && start.lane + lanes != own_lanes + kWarpSize) {
    throw Error(source_of(line), "warp {} reaches only lanes {} to {} of tensor memory, not the {} from {} on",
                thread.index / kWarpSize, own_lanes, own_lanes + kWarpSize - 1, lanes, start.lane);
  }
  TensorMemory& memory = TensorMemory::current();
  const auto access = std::make_shared<TensorAccess>(TensorAccess{
      stores ? TensorAccess::Kind::Store : TensorAccess::Kind::Load, block.index, warp.members.front().index, line});
  for (int lane = start.lane; lane < start.lane + lanes; lane += TensorMemory::kBandLanes)
    memory.touch(access, stores, lane, start.column, bits / 32 * repeats, warp.members);
  memory.of(warp.members.front()).unfenced.push_back(access);
  for (const Thread& lane : warp.members) {
    TensorMemory::Delivery delivery{static_cast<const TensorRequest*>(lane.request)->registers};
    for (int index = 0; index < count; index++) {
      const TensorAddress step = cell_of_register(bits, lane.lane(), index);
      TensorMemory::Cell& cell = memory.lane(start.lane + step.lane)[start.column + step.column];
      stores ? start_store(cell, block, delivery.registers, index) : delivery.cells.push_back(cell);
    }
    if (!stores) memory.of(lane).deliveries.push_back(std::move(delivery));
  }
  machine_of(thread).wake(warp.waiting);
}

void order_tensor(TensorOrder step) {
  Thread& thread = running();
  TensorMemory::PerThread& own = TensorMemory::current().of(thread);
  if (step == TensorOrder::AfterSync) {
    own.fenced = thread.observer;
  } else if (step == TensorOrder::BeforeSync) {
    for (const auto& access : own.unfenced) {
      if (access->is_awaited) access->done = thread.observer.now();
    }
    std::erase_if(own.unfenced, [](const auto& access) { return access->is_awaited; });
  } else {
    const auto kind = step == TensorOrder::Loads ? TensorAccess::Kind::Load : TensorAccess::Kind::Store;
    for (const auto& access : own.unfenced) access->is_awaited = access->is_awaited || access->kind == kind;
    if (step == TensorOrder::Loads) finish_loads(own, *thread.block);
  }
}

}  // namespace tegula::simulator
