#include "launcher/hf/stored_weight.h"

#include <bit>
#include <numeric>

#include "absl/strings/str_join.h"

namespace moiety {
namespace {

void read_floats(const StoredWeight::Entry& entry, int64_t first, std::span<float> values) {
  const FloatFormat format = entry.file->format_of(entry.key, entry.tensor().shape);
  const int64_t size = bytes_of_one(format);
  decode_floats(format, entry.bytes({first * size, (first + std::ssize(values)) * size}), values);
}

// A scale of one byte is an fp32 number's exponent.
void read_scales(const StoredWeight::Entry& entry, int64_t first, std::span<float> scales) {
  if (const std::string& type = entry.tensor().dtype; type != "U8" && type != "F8_E8M0")
    return read_floats(entry, first, scales);
  std::ranges::transform(
      entry.bytes({first, first + std::ssize(scales)}), scales.begin(), [](uint8_t exponent) {
        return exponent == 0 ? 0x1p-127F : std::bit_cast<float>(uint32_t{exponent} << 23U);
      });
}

QuantizedRows rows_around(const StoredWeight& weight, Range elements) {
  QuantizedRows rows{*weight.blocks, weight.shape.back()};
  weight.append_quantized({elements.begin / rows.width, divide_up(elements.end, rows.width)}, rows);
  return rows;
}

}  // namespace

std::vector<float> whole_tensor(const SafetensorsFile& file, const std::string& key,
                                const Shape& shape) {
  const StoredWeight weight{{&file, key}, shape};
  weight.check(shape);
  return weight.read({0, element_count(shape)});
}

std::vector<Range> bands_of(int64_t rows, int64_t width) {
  const int64_t step = divide_up(kBandElements, width);
  std::vector<Range> bands;
  for (int64_t row = 0; row < rows; row += step) bands.push_back({row, smaller(row + step, rows)});
  return bands;
}

std::vector<int64_t> indices_in(Range range) {
  std::vector<int64_t> indices(range.size());
  std::iota(indices.begin(), indices.end(), range.begin);
  return indices;
}

void StoredWeight::Entry::stream(const std::function<void(std::string_view, int64_t)>& take) const {
  for (const Range band : bands_of(tensor().bytes.size())) take(bytes(band), band.begin);
}

void StoredWeight::check(const Shape& wanted) const {
  if (!blocks) {
    entry.file->format_of(entry.key, wanted);
  } else if (shape != wanted) {
    refuse(entry.file->path().string(), ": ", entry.key, " holds [", absl::StrJoin(shape, ", "),
           "] values, but the model needs [", absl::StrJoin(wanted, ", "), "]");
  }
}

void StoredWeight::append_quantized(Range rows, QuantizedRows& result) const {
  if (rows.size() <= 0) return;
  const int64_t height = shape[shape.size() - 2];
  const int64_t stride = entry.tensor().bytes.size() / (element_count(shape) / shape.back());
  const std::string_view codes = entry.bytes({rows.begin * stride, rows.end * stride});
  const int64_t count = result.scales_per_row();
  const auto first_scale = [&](int64_t row) {
    const int64_t block = result.format.rows;
    return (row / height * divide_up(height, block) + row % height / block) * count;
  };
  const int64_t skipped = first_scale(rows.begin);
  std::vector<float> stored(first_scale(rows.end - 1) + count - skipped);
  read_scales(scales, skipped, stored);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    result.codes += codes.substr((row - rows.begin) * stride, result.bytes_per_row());
    const auto own = stored.begin() + (first_scale(row) - skipped);
    result.scales.insert(result.scales.end(), own, own + count);
  }
}

std::vector<float> StoredWeight::read(Range elements) const {
  std::vector<float> values(elements.size());
  if (!in_memory.empty()) {
    std::ranges::copy(in_memory.subspan(elements.begin, values.size()), values.begin());
  } else if (blocks) {
    rows_around(*this, elements).decode(elements.begin % shape.back(), values);
  } else {
    read_floats(entry, elements.begin, values);
  }
  return values;
}

// Families reorder rows only among their neighbours, so one read from the least to the greatest
// takes little more than is needed.
std::vector<float> StoredWeight::read_rows(int64_t first, int64_t width,
                                           std::span<const int64_t> rows) const {
  const auto [least, greatest] = std::ranges::minmax(rows);
  const Range elements{first + least * width, first + (greatest + 1) * width};
  std::vector<float> values(rows.size() * width);
  if (blocks) {
    const QuantizedRows all = rows_around(*this, elements);
    for (int64_t index = 0; index < std::ssize(rows); ++index) {
      all.decode(elements.begin % all.width + (rows[index] - least) * width,
                 std::span(values).subspan(index * width, width));
    }
    return values;
  }
  const std::vector<float> all = read(elements);
  for (int64_t index = 0; index < std::ssize(rows); ++index)
    std::copy_n(&all[(rows[index] - least) * width], width, &values[index * width]);
  return values;
}

std::vector<float> StoredWeight::read_transposed(int64_t first, int64_t width,
                                                 std::span<const int64_t> rows,
                                                 std::span<const int64_t> columns) const {
  const auto [least, greatest] = std::ranges::minmax(columns);
  std::vector<float> values(rows.size() * columns.size());
  for (size_t index = 0; index < rows.size(); ++index) {
    const int64_t start = first + rows[index] * width;
    const std::vector<float> row = read({start + least, start + greatest + 1});
    for (size_t column = 0; column < columns.size(); ++column)
      values[column * rows.size() + index] = row[columns[column] - least];
  }
  return values;
}

}  // namespace moiety
