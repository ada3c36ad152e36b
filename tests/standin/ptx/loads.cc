// Loads, stores and atomics. A vector's length is that of its list of operands.
#include <algorithm>
#include <cstring>
#include <span>
#include <unordered_map>

#include "tests/standin/core/findings.h"
#include "tests/standin/core/memory.h"
#include "tests/standin/ptx/lanes.h"
#include "tests/standin/ptx/steps.h"

namespace moiety::standin::ptx {
namespace {

enum class Space : uint8_t { kGlobal, kShared, kLocal, kParameter };

[[noreturn]] void report_misaligned(int64_t bytes) {
  report("a misaligned access of ", bytes, " bytes in ", Execution::describe(execution.now()));
}

std::byte* within(std::span<std::byte> variables, int64_t offset, int64_t bytes) {
  if (offset + bytes > std::ssize(variables)) {
    report("an access past a variable in ", Execution::describe(execution.now()));
  }
  return &variables[offset];
}

// Checks each lane's access, and calls visit(lane, its bytes).
template <Space kSpace, Access kAccess>
void each_access(const Instruction& instruction, const WarpState& warp, Mask lanes,
                 int address_register, int64_t bytes, const auto& visit) {
  Spaces& spaces = *warp.spaces;
  Region* region = nullptr;  // of the lane before, which is mostly this lane's too
  std::byte* region_bytes = nullptr;
  for (; lanes != 0; lanes &= lanes - 1) {
    const int lane = std::countr_zero(lanes);
    const int thread = warp.first_thread + lane;
    const uint64_t address = warp.registers[address_register][lane] + instruction.offset;
    const int64_t offset = static_cast<uint32_t>(address);
    if ((address & (bytes - 1)) != 0) report_misaligned(bytes);
    if constexpr (kSpace == Space::kGlobal) {
      if (region == nullptr || !region->holds(address, bytes)) {
        region = &region_with(std::bit_cast<void*>(address), bytes, kAccess);
        region_bytes = bytes_at(std::bit_cast<void*>(region->start));
      }
      execution.set_thread(thread);
      region->shadow.touch(static_cast<int64_t>(address - region->start), bytes, kAccess);
      visit(lane, region_bytes + (address - region->start));
    } else if constexpr (kSpace == Space::kShared) {
      std::byte* found = within(spaces.shared, offset, bytes);
      execution.set_thread(thread);
      spaces.shared_shadow.touch(offset, bytes, kAccess);
      visit(lane, found);
    } else if constexpr (kSpace == Space::kLocal) {
      const auto own = std::span(spaces.local).subspan(thread * spaces.local_bytes);
      visit(lane, within(own.first(spaces.local_bytes), offset, bytes));
    } else {
      visit(lane, within(spaces.parameters, offset, bytes));
    }
  }
}

// Operands: the values, and then the address.
template <Space kSpace, class T>
void load(const Instruction& instruction, const WarpState& warp, Mask lanes) {
  const int* operands = instruction.operands.data();
  const int64_t count = std::ssize(instruction.operands) - 1;
  // A whole warp that reads one parameter need read it only once.
  const Register& addresses = warp.registers[operands[count]];
  const bool is_uniform = kSpace == Space::kParameter && lanes == ~Mask{0} &&
                          std::equal(addresses.begin() + 1, addresses.end(), addresses.begin());
  each_access<kSpace, Access::kRead>(instruction, warp, is_uniform ? 1 : lanes, operands[count],
                                     count * int64_t{sizeof(T)},
                                     [&](int lane, const std::byte* from) {
                                       for (int64_t index = 0; index < count; ++index) {
                                         T value;
                                         memcpy(&value, from + index * sizeof(T), sizeof(T));
                                         Register& result = warp.registers[operands[index]];
                                         result[lane] = bits_of(value);
                                         if (is_uniform) result.fill(bits_of(value));
                                       }
                                     });
}

// Operands: the address, and then the values.
template <Space kSpace, class T>
void store(const Instruction& instruction, const WarpState& warp, Mask lanes) {
  const int* operands = instruction.operands.data();
  const int64_t count = std::ssize(instruction.operands) - 1;
  each_access<kSpace, Access::kWrite>(
      instruction, warp, lanes, operands[0], count * int64_t{sizeof(T)},
      [&](int lane, std::byte* to) {
        for (int64_t index = 0; index < count; ++index) {
          const T value = value_in<T>(warp.registers[operands[1 + index]][lane]);
          memcpy(to + index * sizeof(T), &value, sizeof(T));
        }
      });
}

// Operands: the old value, the address and the addend. There is none for floats, whose sum would
// depend on the order.
template <Space kSpace>
void add_atomically(const Instruction& instruction, const WarpState& warp, Mask lanes) {
  const auto& operands = instruction.operands;
  each_access<kSpace, Access::kAtomic>(
      instruction, warp, lanes, operands[1], sizeof(uint32_t), [&](int lane, std::byte* bytes) {
        auto* counter = reinterpret_cast<uint32_t*>(bytes);
        const uint32_t old = *counter;
        *counter += value_in<uint32_t>(warp.registers[operands[2]][lane]);
        warp.registers[operands[0]][lane] = old;
      });
}

struct MemoryTable : std::unordered_map<std::string, Instruction::Step> {
  MemoryTable() {
    define_space<Space::kGlobal>(".global.");
    define_space<Space::kGlobal>(".");  // a generic address can only have come from the host
    define_space<Space::kShared>(".shared.");
    define_space<Space::kLocal>(".local.");
    define_space<Space::kParameter>(".param.");
  }

  template <Space kSpace>
  void define_space(const std::string& space) {
    define_types<kSpace, uint8_t>(space, {"b8", "u8"});
    define_types<kSpace, int8_t>(space, {"s8"});
    define_types<kSpace, uint16_t>(space, {"b16", "u16"});
    define_types<kSpace, int16_t>(space, {"s16"});
    define_types<kSpace, uint32_t>(space, {"b32", "u32", "f32"});
    define_types<kSpace, int32_t>(space, {"s32"});
    define_types<kSpace, uint64_t>(space, {"b64", "u64", "s64", "f64"});
    emplace("atom" + space + "add.u32", add_atomically<kSpace>);
  }

  template <Space kSpace, class T>
  void define_types(const std::string& space, std::initializer_list<const char*> types) {
    for (const char* type : types) {
      emplace("ld" + space + type, load<kSpace, T>);
      emplace("st" + space + type, store<kSpace, T>);
    }
  }
};

}  // namespace

Instruction::Step memory_step(const std::string& name) {
  const MemoryTable& table = never_destroyed<MemoryTable>();
  const auto found = table.find(name);
  return found == table.end() ? nullptr : found->second;
}

}  // namespace moiety::standin::ptx
