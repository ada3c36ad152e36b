// The GPU's memory and pinned memory. A device address is mapped to nothing, so that the host
// faults on it as it would with a real GPU; the bytes lie elsewhere.
#pragma once

#include <cstddef>
#include <mutex>

#include "tests/standin/core/shadow.h"

namespace moiety::standin {

enum class Place : uint8_t { kDevice, kPinned, kPageable };

// A tensor, or a whole allocation that no pool has divided.
struct Region {
  uintptr_t start;
  int64_t bytes;
  Shadow shadow;
  bool is_tensor;

  bool holds(uintptr_t address, int64_t count) const {
    return address >= start && address + count <= start + bytes;
  }
};

Place place_of(const void* address);
// Unchecked.
std::byte* bytes_at(const void* address);

// For the host's threads.

// Null if there is no room.
void* allocate(Place place, int64_t bytes);
// No op may be running.
void deallocate(Place place, void* start);
// For what CUDA itself keeps on the device. False if there is no room.
bool take_device_bytes(int64_t bytes);
int64_t device_bytes();
int64_t free_device_bytes();

// For ops, which hold this while they run.
std::mutex& memory_mutex();

// Checks an access, and returns the bytes.
std::byte* touch(const void* address, int64_t bytes, Access access);
// Both have been touched.
void inherit_undefined(const void* target, const void* source, int64_t bytes);
// Reports an access that is in none.
Region& region_with(const void* address, int64_t bytes, Access access);

// Once an allocation has had a tensor in it, the rest of it is out of bounds.
void begin_tensor(const void* start, int64_t bytes);
void end_tensor(const void* start);

}  // namespace moiety::standin
