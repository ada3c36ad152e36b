#include "tests/standin/core/shadow.h"

#include <cstring>

#include "runtime/base/portable.h"
#include "tests/standin/core/findings.h"

namespace moiety::standin {
namespace {

[[noreturn]] void report_race(const char* does, Stamp earlier, const char* did) {
  const Stamp now = execution.now();
  if (execution.in_this_op(earlier)) {
    report("a race between threads: in ", Execution::describe(now), ", one ", does,
           " an address that another ", did, ", with no barrier between them");
  }
  report("a missing wait: ", Execution::describe(now), " ", does, " memory that ",
         Execution::describe(earlier), " ", did, ", and no event orders them");
}

}  // namespace

Shadow::Shadow(int64_t bytes, Stamp birth)
    : untouched_{birth, {}, {}},
      pages_(bytes > kMostBytes ? 0 : divide_up(bytes, kCellBytes * kPageCells)) {
  if (pages_.empty()) untouched_.write.undefined = 0;
}

Shadow::Cell& Shadow::cell(int64_t index) {
  std::unique_ptr<Page>& page = pages_[index / kPageCells];
  if (!page) {
    page = std::make_unique<Page>();
    page->fill(untouched_);
  }
  return (*page)[index % kPageCells];
}

Shadow::Cell Shadow::after(Cell cell, Access access) {
  const bool writes = access == Access::kWrite || access == Access::kAtomic;
  const char* does = writes ? "writes" : "reads";
  Stamp now = execution.now();
  now.atomic = access == Access::kAtomic ? 1 : 0;
  const bool commutes =
      now.atomic != 0 && cell.write.atomic != 0 && execution.in_this_op(cell.write);
  if (!commutes && !execution.follows(cell.write)) report_race(does, cell.write, "wrote");
  const bool uses = access == Access::kRead || access == Access::kAtomic;
  if (uses && cell.write.undefined != 0 && !execution.trusts_threads()) {
    report("an undefined read: ", Execution::describe(now),
           " uses memory that holds no value since ", Execution::describe(cell.write));
  }
  if (writes) {
    for (const Stamp read : {cell.read, cell.other_read}) {
      if (!execution.follows(read)) report_race(does, read, "read");
    }
    return {now, {}, {}};
  }
  // A write need meet just one read that it does not follow, and the oldest is the likeliest.
  if (execution.follows(cell.other_read) && !execution.follows(cell.read))
    cell.other_read = cell.read;
  cell.read = now;
  return cell;
}

void Shadow::touch(int64_t offset, int64_t bytes, Access access) {
  if (pages_.empty()) after(untouched_, access);
  const int64_t end = pages_.empty() ? 0 : divide_up(offset + bytes, kCellBytes);
  for (int64_t index = offset / kCellBytes; index < end;) {
    // Neighbours mostly share their history, so a run of equal cells is checked once.
    Cell* next = &cell(index);
    const int64_t page_end = smaller(end, round_up(index + 1, kPageCells));
    const Cell before = *next;
    const Cell changed = after(before, access);
    do {
      *next++ = changed;
    } while (++index < page_end && memcmp(next, &before, sizeof before) == 0);
  }
}

void Shadow::inherit_undefined(int64_t offset, Shadow& source, int64_t source_offset,
                               int64_t bytes) {
  if (pages_.empty() || source.pages_.empty()) return;
  for (int64_t index = 0; index < bytes / kCellBytes; ++index) {
    cell(offset / kCellBytes + index).write.undefined =
        source.cell(source_offset / kCellBytes + index).write.undefined;
  }
}

void Shadow::check_release() {
  for (int64_t index = 0; index < std::ssize(pages_); ++index) {
    if (!pages_[index]) continue;
    touch(index * kPageCells * kCellBytes, kPageCells * kCellBytes, Access::kWrite);
  }
}

}  // namespace moiety::standin
