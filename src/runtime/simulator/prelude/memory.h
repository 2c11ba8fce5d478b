// Buffers for simulated kernels: stand-ins for pointers and arrays that know their bounds and the line that uses them.
// TG_CHECKED, defined before this text, says whether faults are looked for.
#define TG_SERVICE static __attribute__((noinline, unused))

namespace tg {

using namespace tegula::simulator;

static const Host* host;

struct Index {
  i64 value;
  int line;
  TG_FUNCTION Index(i64 value, int line = __builtin_LINE()) : value(value), line(line) {}
};

// Returns the address of `bytes` that are in range and aligned.
TG_FUNCTION char* locate(const Place& place, int bytes, int alignment) {
  char* address = place.span.base + place.offset;
  if (TG_CHECKED && (place.offset < 0 || place.offset > place.span.bytes - bytes || u64(address) & (alignment - 1))) {
    host->reject(place, bytes, alignment);
  }
  return address;
}

// A checked kernel compiles several times faster when its accesses are calls.
#if TG_CHECKED
#define TG_ACCESS TG_SERVICE
#else
#define TG_ACCESS TG_FUNCTION
#endif

TG_ACCESS char* reach(const Span& span, i64 offset, int line, int bytes, Use use, const void* value = nullptr) {
  const Place place = {span, offset, line};
  char* address = locate(place, bytes, bytes);
  if (!TG_CHECKED || span.space == Space::Unwatched) return address;
  // Most accesses read registers that were written, and need nothing more.
  int plain = 0;
  if (span.space == Space::Local && use == Use::Read) {
    while (plain < bytes && address[span.bytes + plain] == kWritten) plain++;
  }
  if (plain < bytes) host->access(place, bytes, use, value, kWholeByte);
  return address;
}

// The arrays of a thread start as all ones, which is a NaN in every float type, unless a byte might be a bool.
template <class T, int Count>
TG_FUNCTION void leave_unwritten(T (&elements)[Count], Mark* marks) {
  __builtin_memset((void*)elements, sizeof(T) > 1 ? 0xff : 0, sizeof(elements));
  __builtin_memset(marks, kUnwritten, sizeof(elements));
}

template <class T>
struct Pointer {
  const Span& span;
  i64 offset;
  int line;
  TG_FUNCTION Place place() const { return {span, offset, line}; }
  TG_FUNCTION char* reach(int bytes, Use use, const void* value = nullptr) const {
    return tg::reach(span, offset, line, bytes, use, value);
  }
  // So that `*pointer = value` is a write.
  TG_FUNCTION Pointer operator*() const { return *this; }
  TG_FUNCTION void operator=(typename Plain<T>::Type value) const { *(T*)reach(sizeof(T), Use::Write, &value) = value; }
};

// Indexing counts as a read, so a checked kernel writes through a Pointer.
template <class T>
struct Array {
  Span span;
  TG_FUNCTION Pointer<T> operator+(Index index) const { return {span, index.value * i64(sizeof(T)), index.line}; }
  TG_FUNCTION T& operator[](Index index) const {
    return *(T*)reach(span, index.value * i64(sizeof(T)), index.line, sizeof(T), Use::Read);
  }
};

template <class T>
using Input = Array<const T>;
template <class T>
using Output = Array<T>;
template <class T>
using Aliased = Array<T>;

// A start that the device gives only for its compiler's sake is none that a program may read.
#define TG_DEFINED

template <class T, int Count>
struct Local : Array<T> {
  alignas(16) T elements[Count];
  Mark marks[TG_CHECKED ? sizeof(elements) : 1];
  TG_FUNCTION Local(int line = __builtin_LINE()) : Array<T>{{(char*)elements, sizeof(elements), Space::Local, line}} {
    if (TG_CHECKED) leave_unwritten(elements, marks);
  }
#if !TG_CHECKED
  TG_FUNCTION T& operator[](i64 index) { return elements[index]; }
#endif
};

template <class T>
TG_FUNCTION Array<T> shared(i64 offset, i64 bytes, int line = __builtin_LINE()) {
  return {{host->shared_memory(offset, bytes, line), bytes, Space::Shared, line}};
}
// The kernel alone knows how large such a tensor is.
template <class T>
TG_FUNCTION Array<T> tensor_at(u64 address, int line = __builtin_LINE()) {
  return {{(char*)address, address ? 1ll << 62 : 0, Space::Global, line}};
}
template <class To, class From>
TG_FUNCTION Array<To> view(const Array<From>& array) {
  return {array.span};
}
// Of a variable.
template <class To, class From>
TG_FUNCTION Array<To> view(From* variable, int line = __builtin_LINE()) {
  return {{(char*)variable, sizeof(From), Space::Unwatched, line}};
}

// For foreign source, whose own accesses are not checked.
template <class T>
TG_FUNCTION T* address(Pointer<T> at) {
  if (TG_CHECKED) host->lend(at.span);
  return (T*)locate(at.place(), sizeof(T), sizeof(T));
}

template <class T>
TG_FUNCTION void store(Pointer<T> to, typename Plain<T>::Type value) {
  *(T*)to.reach(sizeof(T), Use::Write, &value) = value;
}

template <int Bytes, class To, class From>
TG_FUNCTION void move(Pointer<To> to, Pointer<From> from) {
  const char* source = from.reach(Bytes, Use::Read);
  __builtin_memmove(to.reach(Bytes, Use::Write, source), source, Bytes);
}
template <int Bytes, class To, class From>
TG_FUNCTION void move(Pointer<To> to, Pointer<From> from, bool valid) {
  if (valid) return move<Bytes>(to, from);
  __builtin_memset(to.reach(Bytes, Use::Write), 0, Bytes);
}

// ---- Atomics. Blocks may run in parallel, so these are the host's own.

template <Combiner How, Order Ordering, bool Returns, class T>
TG_SERVICE T update(Pointer<T> at, T value) {
  // A 4-bit element is stored by clearing its bits and then setting some, whatever the word held.
  T* address = (T*)at.reach(sizeof(T), How == And && !Returns ? Use::AtomicStore : Use::AtomicUpdate);
  T before, after;
  __atomic_load(address, &before, __ATOMIC_RELAXED);
  do {
    after = combine<How>(before, value);
  } while (!__atomic_compare_exchange(address, &before, &after, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
  const bool polls = Returns && __builtin_memcmp(&before, &after, sizeof(T)) == 0;
  host->after_atomic(at.place(), acquires(Ordering), releases(Ordering), polls);
  return before;
}
template <Combiner How, Order Ordering = Relaxed, class T>
TG_FUNCTION T atomic_fetch(Pointer<T> at, typename Plain<T>::Type value) {
  return update<How, Ordering, true>(at, value);
}
template <Combiner How, Order Ordering = Relaxed, class T>
TG_FUNCTION void atomic(Pointer<T> at, typename Plain<T>::Type value) {
  update<How, Ordering, false>(at, value);
}
template <Order Ordering = Relaxed, class T>
TG_FUNCTION auto atomic_load(Pointer<T> at) {
  typename Plain<T>::Type found;
  __atomic_load((decltype(found)*)at.reach(sizeof(T), Use::AtomicLoad), &found, __ATOMIC_SEQ_CST);
  host->after_atomic(at.place(), acquires(Ordering), false, true);
  return found;
}
template <Order Ordering = Relaxed, class T>
TG_FUNCTION void atomic_store(Pointer<T> at, typename Plain<T>::Type value) {
  __atomic_store((T*)at.reach(sizeof(T), Use::AtomicStore), &value, __ATOMIC_SEQ_CST);
  host->after_atomic(at.place(), false, releases(Ordering), false);
}
template <int Count, class T, class From>
TG_FUNCTION void add_vector(Pointer<T> to, Pointer<From> from) {
  const T* values = (const T*)from.reach(Count * sizeof(T), Use::Read);
  locate(to.place(), Count * sizeof(T), Count * sizeof(T));
  for (int i = 0; i < Count; i++, to.offset += sizeof(T)) atomic<Add>(to, values[i]);
}

}  // namespace tg
