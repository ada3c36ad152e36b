#include "tests/standin/ptx/modules.h"

#include <filesystem>
#include <fstream>
#include <map>

#include "tests/standin/core/findings.h"
#include "tests/standin/ptx/parser.h"

namespace moiety::standin::ptx {
namespace {

struct Modules {
  std::string text;
  std::vector<std::string_view> shared_arrays;  // declared outside kernels, since several use them
  std::map<std::string, Kernel> kernels;        // each parsed at its first launch

  Modules() {
    for (const auto& entry : std::filesystem::directory_iterator(MOIETY_PTX_FOLDER)) {
      if (entry.path().extension() == ".ptx") text += concat(std::ifstream(entry.path()).rdbuf());
    }
    for (size_t at = 0; (at = text.find("\n.shared ", at + 1)) != std::string::npos;)
      shared_arrays.push_back(std::string_view(text).substr(at, text.find(';', at) + 1 - at));
  }
};

}  // namespace

const Kernel& kernel_named(const std::string& symbol) {
  Modules& modules = never_destroyed<Modules>();
  if (!modules.kernels.contains(symbol)) {
    const std::string opening = concat(".entry ", symbol, "(");
    const size_t start = modules.text.find(opening);
    if (start == std::string::npos) report(MOIETY_PTX_FOLDER " has no PTX for ", symbol);
    modules.kernels[symbol] = parse_kernel(
        std::string_view(modules.text).substr(start + opening.size() - 1), modules.shared_arrays);
  }
  return modules.kernels.at(symbol);
}

}  // namespace moiety::standin::ptx
