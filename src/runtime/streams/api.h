// What the drivers of CUDA and HIP have in common. These functions have one binary interface in both, under different
// names, and the error codes agree too.
#pragma once

#include <cstddef>

namespace tegula::streams {

using Result = int;
/// A context, module, function, stream, event or memory pool.
using Handle = void*;
using Address = unsigned long long;

constexpr Result kOutOfMemory = 2;
constexpr Result kNotInitialised = 3;
constexpr Result kNoDevice = 100;
constexpr Result kCooperativeLaunchTooLarge = 720;

struct Api {
  Result (*initialise)(unsigned flags);
  Result (*error_name)(Result error, const char** name);
  Result (*error_text)(Result error, const char** text);
  Result (*take_last_error)();  ///< Null if the driver keeps none.
  Result (*device_count)(int* count);
  Result (*device)(int* device, int index);
  Result (*device_name)(char* name, int length, int device);
  Result (*load_module)(Handle* module, const void* image);
  Result (*function)(Handle* function, Handle module, const char* name);
  Result (*blocks_per_processor)(int* blocks, Handle function, int threads, size_t shared_bytes);
  Result (*synchronise)(Handle stream);
  Result (*synchronise_device)();
  Result (*allocate)(Address* address, size_t bytes);
  Result (*free)(Address address);
  Result (*upload)(Address to, const void* from, size_t bytes, Handle stream);
  Result (*download)(void* to, Address from, size_t bytes, Handle stream);
  Result (*fill_bytes)(Address to, unsigned char value, size_t bytes, Handle stream);
  Result (*create_event)(Handle* event, unsigned flags);
  Result (*destroy_event)(Handle event);
  Result (*record_event)(Handle event, Handle stream);
  Result (*time_between)(float* milliseconds, Handle start, Handle end);
};

}  // namespace tegula::streams
