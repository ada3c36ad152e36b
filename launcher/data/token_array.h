#pragma once

#include "launcher/data/data_file.h"
#include "launcher/data/token_source.h"

namespace moiety {

struct IdType {
  int width;  // in bytes: 1, 2, 4 or 8
  bool is_signed;
  bool big_endian = false;

  std::string name() const;
  bool operator==(const IdType&) const = default;
};

// Ids of one type, from the end of a header to the end of the file.
class TokenArray : public TokenSource {
 public:
  // Refuses a file that does not hold exactly `count`.
  TokenArray(DataFile file, int64_t header_bytes, IdType type, int64_t count);

  int64_t size() const override { return size_; }
  IdType type() const { return type_; }
  void fetch(int64_t first, std::span<int64_t> ids) const override;

 private:
  DataFile file_;
  std::string_view ids_;
  IdType type_;
  int64_t size_;
};

// Nothing but ids. Refuses a file whose start shows that it has some other type.
std::unique_ptr<TokenArray> open_headerless(const DataFile& file, IdType type);

// A shard of llm.c: 256 int32 of header (magic, version, token count), then the ids.
bool is_llmc_shard(const DataFile& file);
std::unique_ptr<TokenArray> open_llmc_shard(const DataFile& file);

// A one-dimensional NumPy array of any integer type.
inline constexpr std::string_view kNpyMagic = "\x93NUMPY";
std::unique_ptr<TokenArray> open_npy(const DataFile& file);

// Megatron's .bin file of ids, and the .idx file that gives their type and documents. Opening it
// reads a bounded part of the index.
std::unique_ptr<TokenArray> open_megatron(const DataFile& ids, const DataFile& index);

}  // namespace moiety
