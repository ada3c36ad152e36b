#include "model/media/feature_cache.h"

#include <xxhash.h>

namespace moiety {
namespace {

constexpr int64_t kKeptEntryBytes = 128;

std::array<uint64_t, 2> hash_of(const MediaItem& item) {
  const XXH128_hash_t hash = XXH3_128bits(item.values->data(), item.values->size() * sizeof(float));
  return {hash.low64, hash.high64};
}

}  // namespace

void FeatureCache::forget(Kept& kept) {
  for (const auto& [key, bytes] : std::exchange(kept, {}))
    room_ += std::ssize(bytes) + kKeptEntryBytes;
}

// A GEMM's rounding depends on its number of rows. So groups always have one size, and are filled
// up with repeats.
int64_t FeatureCache::group_size(const Pass& pass, const MediaShape& shape) const {
  if (pass.cache != nullptr || !(shape.is_image() || shape.model().audio().pad())) return 1;
  const int64_t enough_rows = pass.device().tiling().small_tasks ? 384 : 8192;
  return std::clamp<int64_t>(divide_up(enough_rows, shape.patches(0)), 1, most_at_once_);
}

Features FeatureCache::encode(Tape& tape, const Pass& pass, const Encoder& encoder,
                              const MediaItems& items) {
  const MediaShape& shape = encoder.shape();
  Kept& kept = kept_[&encoder];
  if (encoder.learns()) forget(kept);
  if (encoder.learns() || items.empty() || (pass.dropout_seed && shape.encoder().dropout() > 0) ||
      std::ranges::any_of(items, &MediaItem::augmented)) {
    return encoder.forward(tape, pass, items);
  }
  std::vector<int64_t> sizes;
  for (const MediaItem* item : items)
    sizes.push_back(shape.class_tokens() + shape.patches(item->sounding_frames));
  const std::vector<Range> rows = laid_out(sizes);
  const Tensor all(pass.device(), pass.store->precision(), {rows.back().end, shape.width()});
  Stream& stream = pass.device().compute();

  std::vector<Key> keys;
  std::map<Key, size_t> first_with;
  std::vector<size_t> missing;
  for (size_t index = 0; index < items.size(); ++index) {
    const Key& key = keys.emplace_back(hash_of(*items[index]));
    if (first_with.emplace(key, index).second && !kept.contains(key)) missing.push_back(index);
  }
  const Pass quiet{.store = pass.store, .experts = pass.experts};
  for (size_t first = 0, size = group_size(pass, shape); first < missing.size(); first += size) {
    MediaItems group;
    for (size_t place = first; place < first + size; ++place)
      group.push_back(items[missing[std::min(place, missing.size() - 1)]]);
    Tape no_grad(false);
    const Features fresh = encoder.forward(no_grad, quiet, group);
    for (size_t place = first; place < std::min(first + size, missing.size()); ++place) {
      const Tensor own = all.slice(rows[missing[place]]);
      stream.copy(own.raw(), fresh.values.value.slice(fresh.items[place - first]).raw(),
                  own.bytes());
    }
  }
  for (size_t index = 0; index < items.size(); ++index) {
    const Tensor own = all.slice(rows[index]);
    if (const auto found = kept.find(keys[index]); found != kept.end()) {
      stream.upload(own.raw(), found->second.data(), own.bytes());
    } else if (const size_t first = first_with.at(keys[index]); first != index) {
      stream.copy(own.raw(), all.slice(rows[first]).raw(), own.bytes());
    } else if (own.bytes() + kKeptEntryBytes <= room_) {
      room_ -= own.bytes() + kKeptEntryBytes;
      stream.download((kept[keys[index]] = std::vector<std::byte>(own.bytes())).data(), own.raw(),
                      own.bytes());
    }
  }
  pass.hooks->on_encoded(encoder.site(), all, shape.modality());
  return {Var(all, false), rows};
}

}  // namespace moiety
