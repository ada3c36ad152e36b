// The program's test of its kernels takes the stand-in as long as a few small steps, on every rank.
// The linker's --wrap sends its call here.
#include "launcher/doctor/known_answers.h"
#include "tests/standin/core/settings.h"

namespace moiety::standin {

void real_self_test(const World& world, Device& device,
                    DType precision) asm("__real_" MOIETY_SELF_TEST_SYMBOL);
void wrapped_self_test(const World& world, Device& device,
                       DType precision) asm("__wrap_" MOIETY_SELF_TEST_SYMBOL);

void wrapped_self_test(const World& world, Device& device, DType precision) {
  if (settings().self_test) real_self_test(world, device, precision);
}

}  // namespace moiety::standin
