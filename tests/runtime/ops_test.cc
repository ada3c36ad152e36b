#include "tests/runtime/op_cases.h"
#include "tests/support/devices.h"

namespace moiety::test {
namespace {

class OpTest : public testing::Test {
 public:
  OpTest(OpCase op, std::string device, DType precision)
      : op_(std::move(op)), device_(std::move(device)), precision_(precision) {}

  void TestBody() override {
    const std::unique_ptr<Device> device = make_device(device_);
    if (!device) GTEST_SKIP() << "this machine has no " << device_;
    check_op(op_, *device, precision_);
  }

 private:
  OpCase op_;
  std::string device_;
  DType precision_;
};

bool register_cases(const std::vector<OpCase>& cases) {
  for (const OpCase& op : cases) {
    for (const std::string& device : device_names()) {
      for (const DType precision : {DType::kF32, DType::kBF16}) {
        const std::string name =
            concat(op.name, precision == DType::kF32 ? "_fp32" : "_bf16", "_on_", device);
        testing::RegisterTest(
            "Ops", name.c_str(), nullptr, nullptr, __FILE__, __LINE__,
            [=]() -> testing::Test* { return new OpTest(op, device, precision); });
      }
    }
  }
  return true;
}

const bool kRegistered = register_cases(dense_op_cases()) && register_cases(expert_op_cases());

}  // namespace
}  // namespace moiety::test
