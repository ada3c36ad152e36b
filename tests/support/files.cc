#include "tests/support/files.h"

#include <cstdlib>
#include <fstream>

namespace moiety::test {

TempFolder::TempFolder() {
  std::string name = std::filesystem::temp_directory_path() / "moiety-test-XXXXXX";
  require(mkdtemp(name.data()) != nullptr, "cannot make a temporary folder");
  path_ = name;
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string TempFolder::write(const std::string& name, const std::string& contents) const {
  std::ofstream(path_ / name, std::ios::binary) << contents;
  return path_ / name;
}

std::string TempFolder::read(const std::string& name) const {
  const std::ifstream file(path_ / name, std::ios::binary);
  require(file.good(), "cannot read ", name);
  return concat(file.rdbuf());
}

std::vector<nlohmann::json> TempFolder::read_json_lines(const std::string& name) const {
  std::istringstream text(read(name));
  std::vector<nlohmann::json> lines;
  for (std::string line; std::getline(text, line);) lines.push_back(nlohmann::json::parse(line));
  return lines;
}

std::string npy_file(const std::string& type, const std::string& shape, const std::string& data) {
  const std::string header =
      concat("{'descr': '", type, "', 'fortran_order': False, 'shape': (", shape, "), }\n");
  return concat("\x93NUMPY\x01", '\0', static_cast<char>(header.size()), '\0', header, data);
}

}  // namespace moiety::test
