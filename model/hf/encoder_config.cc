#include "model/hf/encoder.h"
#include "model/hf/settings.h"
#include "runtime/io/file.h"

namespace moiety {
namespace {

using nlohmann::json;

// What transformers takes for a key that a family's files leave out.
constexpr const char* kVitDefaults = R"({"hidden_act": "gelu", "layer_norm_eps": 1e-12,
  "patch_size": 16})";
constexpr const char* kClipDefaults = R"({"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5,
  "patch_size": 32})";
constexpr const char* kSiglipDefaults =
    R"({"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6,
  "patch_size": 16})";
constexpr const char* kDinoDefaults = R"({"hidden_act": "gelu", "layer_norm_eps": 1e-6,
  "patch_size": 14, "mlp_ratio": 4})";
constexpr const char* kLlavaTower = R"({"model_type": "clip_vision_model", "hidden_size": 1024,
  "intermediate_size": 4096, "patch_size": 14, "image_size": 336, "num_hidden_layers": 24,
  "num_attention_heads": 16})";
constexpr const char* kVitProcessorDefaults = R"({"image_mean": [0.5, 0.5, 0.5],
  "image_std": [0.5, 0.5, 0.5], "do_center_crop": false, "resample": 2,
  "default_to_square": true})";
constexpr const char* kClipProcessorDefaults = R"({"resample": 3, "do_center_crop": true,
  "image_mean": [0.48145466, 0.4578275, 0.40821073],
  "image_std": [0.26862954, 0.26130258, 0.27577711], "default_to_square": false})";
constexpr const char* kDeitProcessorChanges = R"({"do_center_crop": true, "resample": 3})";
constexpr const char* kVisionDefaults = R"({"hidden_size": 768, "num_hidden_layers": 12,
  "num_attention_heads": 12, "intermediate_size": 3072, "image_size": 224, "num_channels": 3,
  "qkv_bias": true, "do_rescale": true, "rescale_factor": 0.00392156862745098,
  "do_normalize": true, "do_resize": true, "use_square_size": false})";
constexpr int kProcessorSide = 224;
constexpr const char* kWhisperDefaults = R"({"d_model": 384, "encoder_layers": 4,
  "encoder_attention_heads": 6, "encoder_ffn_dim": 1536, "activation_function": "gelu",
  "num_mel_bins": 80, "max_source_positions": 1500, "sampling_rate": 16000, "n_fft": 400,
  "hop_length": 160})";

constexpr const char* kShortestEdge = "shortest_edge";

// The first name of each is the one that export writes.
constexpr std::array kActivationNames{std::pair{config::GELU, "gelu"},
                                      std::pair{config::QUICK_GELU, "quick_gelu"},
                                      std::pair{config::TANH_GELU, "gelu_pytorch_tanh"},
                                      std::pair{config::TANH_GELU, "gelu_new"},
                                      std::pair{config::SILU, "silu"},
                                      std::pair{config::SILU, "swish"},
                                      std::pair{config::MISH, "mish"}};

json tower_of_llava(const json& config) {
  json tower = config.value("vision_config", json());
  if (!tower.is_object()) return json::parse(kLlavaTower);
  tower.emplace("model_type", "clip_vision_model");
  return tower;
}

// The side of a square, or else an image's shorter side.
struct ProcessorSize {
  int side;
  bool is_square;
};

// The settings of a model and of its processor, over their defaults.
class EncoderSettings : public HfSettings {
 public:
  explicit EncoderSettings(const std::filesystem::path& folder) : HfSettings{folder.string()} {
    const auto read = [](const std::filesystem::path& path) {
      return parse_settings(read_small_file(path), path);
    };
    // transformers 5 saves a processor's parts in one file, and then ignores the older one.
    if (const auto path = folder / "processor_config.json"; std::filesystem::exists(path)) {
      const json parts = read(path);
      for (const char* key : {"image_processor", "audio_processor", "feature_extractor"}) {
        add(parts.value(key, json()));
      }
    }
    if (const auto path = folder / "preprocessor_config.json";
        values.empty() && std::filesystem::exists(path)) {
      add(read(path));
    }
    const json model = read(folder / "config.json");
    add(model.value("model_type", json()) == "llava" ? tower_of_llava(model) : model);
    family_ = get_or<std::string>("model_type", "unknown");
    if (family_ == "clip" || family_ == "siglip") {
      for (const char* key : {"vision_config", "vision_config_dict"}) add(model.value(key, json()));
    }
    if (family_.ends_with("_vision_model")) family_.resize(family_.find('_'));
    if (std::ranges::count(kVisionFamilies, family_) == 0 && family_ != "whisper") {
      refuse(name, ": model_type ", family_,
             " is not supported as an encoder. moiety reads vit, clip, siglip, dinov2 and whisper");
    }
    const json given = values;
    values = json::parse(family_ == "whisper" ? kWhisperDefaults : kVisionDefaults);
    if (family_ != "whisper") add_vision_defaults(given);
    add(given);
  }

  const std::string& family() const { return family_; }

  config::Activation activation(const char* key) const {
    for (const auto& [known, spelling] : kActivationNames) {
      if (get<std::string>(key) == spelling) return known;
    }
    refuse_value(key);
  }

  // For pixels in [0, 1], whatever range the model's own processor first scales them to.
  void read_per_channel(const char* key, double neutral,
                        google::protobuf::RepeatedField<double>& channels) const {
    const double range = 255 * (get<bool>("do_rescale") ? get<double>("rescale_factor") : 1);
    auto given = get<bool>("do_normalize") ? get_list<double>(key) : std::vector{neutral};
    if (get<int>("num_channels") == 1) given.resize(1);
    for (const double value : given) channels.Add(value / range);
  }

  // In any of the forms that a processor's sizes have.
  ProcessorSize processor_size(const char* key, bool number_is_square) const {
    if (!has(key)) return {kProcessorSide, number_is_square};
    json given = values[key];
    if (given.is_number())
      given = number_is_square ? json{given, given} : json{{kShortestEdge, given}};
    if (given.is_array() && given.size() == 2) given = {{"height", given[0]}, {"width", given[1]}};
    json sides = json::object();
    for (const auto& [axis, side] : given.items()) {
      if (!side.is_null()) sides[axis] = side;
    }
    const json side = sides.empty() ? json() : sides.front();
    const bool is_square = sides == json{{"height", side}, {"width", side}};
    if (!holds<int>(side) || side < 1 || !(is_square || sides == json{{kShortestEdge, side}})) {
      refuse_resizing(key, "it is neither a square nor a shortest edge");
    }
    return {side.get<int>(), is_square};
  }

  [[noreturn]] void refuse_resizing(const char* key, std::string_view cause) const {
    refuse(name, ": the image processor's ", key, " is ", values.value(key, json()).dump(),
           ", and ", cause, ". To resize in another way, set model.image.resize");
  }

 private:
  // A folder may name the processor of another family.
  void add_vision_defaults(const json& given) {
    const std::array defaults{kVitDefaults, kClipDefaults, kSiglipDefaults, kDinoDefaults};
    add(json::parse(
        defaults.at(std::ranges::find(kVisionFamilies, family_) - kVisionFamilies.begin())));
    const json type =
        given.value("image_processor_type", given.value("feature_extractor_type", json()));
    const auto is = [&](const char* maker) {
      return type.is_string() && type.get<std::string>().starts_with(maker);
    };
    const bool as_clip =
        is("CLIP") || is("Bit") || is("Llava") ||
        ((family_ == "clip" || family_ == "dinov2") && !is("ViT") && !is("DeiT") && !is("Siglip"));
    add(json::parse(as_clip ? kClipProcessorDefaults : kVitProcessorDefaults));
    if (is("Siglip") || (family_ == "siglip" && type.is_null())) values["resample"] = 3;
    if (is("DeiT")) add(json::parse(kDeitProcessorChanges));
  }

  void add(const json& more) {
    if (!more.is_object()) return;
    for (const auto& [key, value] : more.items()) {
      if (!value.is_null()) values[key] = value;
    }
  }

  std::string family_;
};

config::Image::Filter filter_in(const EncoderSettings& settings) {
  const int number = settings.get<int>("resample");
  if (number < 0 || number >= std::ssize(kFiltersOfPillow)) settings.refuse_value("resample");
  return kFiltersOfPillow[number];
}

// A processor resizes to `size`, and then cuts `crop_size` from the centre. Returns the side of
// the square that this leaves.
int read_resizing(const EncoderSettings& settings, config::Image& image) {
  const bool crops = settings.get<bool>("do_center_crop");
  if (settings.get_or("do_pad", false)) settings.refuse_resizing("do_pad", "moiety does not pad");
  if (settings.has("crop_pct")) settings.refuse_resizing("crop_pct", "moiety does not apply it");
  if (!settings.get<bool>("do_resize")) {
    if (crops) settings.refuse_resizing("do_resize", "moiety cannot crop without resizing");
    return image.size();
  }
  if (!settings.has("size") && !(crops && settings.has("crop_size"))) return image.size();
  const ProcessorSize resized =
      settings.get<bool>("use_square_size")
          ? ProcessorSize{kProcessorSide, true}
          : settings.processor_size("size", settings.get<bool>("default_to_square"));
  const ProcessorSize kept = crops ? settings.processor_size("crop_size", true) : resized;
  if (!kept.is_square)
    settings.refuse_resizing(crops ? "crop_size" : "size", "the encoder takes only squares");
  if (kept.side > resized.side)
    settings.refuse_resizing("size", "a larger crop_size would pad the image");
  image.set_resize(resized.is_square ? config::Image::STRETCH : config::Image::CROP);
  image.set_central_share(static_cast<double>(kept.side) / resized.side);
  return kept.side;
}

void read_vision(const EncoderSettings& settings, ImageChoices chosen, config::Image& image) {
  if (!settings.get<bool>("qkv_bias")) settings.refuse_value("qkv_bias");
  image.set_size(settings.get<int>("image_size"));
  image.set_channels(settings.get<int>("num_channels"));
  image.set_patch(settings.get<int>("patch_size"));
  image.set_resize(settings.get<bool>("do_center_crop") ? config::Image::CROP
                                                        : config::Image::STRETCH);
  const int side = chosen.resize ? image.size() : read_resizing(settings, image);
  const bool is_dino = settings.family() == "dinov2";
  if (is_dino && settings.get_or("use_swiglu_ffn", false)) settings.refuse_value("use_swiglu_ffn");
  if (is_dino) image.set_size(side);  // it always interpolates its positions
  if (side != image.size() && !chosen.size) {
    refuse(settings.name, ": the image processor makes squares of ", side,
           " pixels, but the encoder's image_size is ", image.size(),
           ". Set model.image.size to one of them");
  }
  image.set_filter(filter_in(settings));
  settings.read_per_channel("image_mean", 0, *image.mutable_mean());
  settings.read_per_channel("image_std", 1, *image.mutable_deviation());
  config::Encoder& encoder = *image.mutable_encoder();
  encoder.set_family(settings.family());
  encoder.set_width(settings.get<int>("hidden_size"));
  encoder.set_layers(settings.get<int>("num_hidden_layers"));
  encoder.set_heads(settings.get<int>("num_attention_heads"));
  encoder.set_inner_width(is_dino
                              ? static_cast<int>(std::clamp(
                                    settings.get<double>("mlp_ratio") * encoder.width(), 0.0, 1e9))
                              : settings.get<int>("intermediate_size"));
  encoder.set_activation(settings.activation("hidden_act"));
  encoder.set_norm_epsilon(settings.get<double>("layer_norm_eps"));
}

void read_whisper(const EncoderSettings& settings, config::Audio& audio) {
  const int positions = settings.get<int>("max_source_positions");
  if (positions < 0 || positions > INT32_MAX / 2) settings.refuse_value("max_source_positions");
  audio.set_rate(settings.get<int>("sampling_rate"));
  audio.set_bins(settings.get<int>("num_mel_bins"));
  audio.set_window(settings.get<int>("n_fft"));
  audio.set_hop(settings.get<int>("hop_length"));
  audio.set_max_frames(2 * positions);
  audio.set_patch(2);
  config::Encoder& encoder = *audio.mutable_encoder();
  encoder.set_family(settings.family());
  encoder.set_width(settings.get<int>("d_model"));
  encoder.set_layers(settings.get<int>("encoder_layers"));
  encoder.set_heads(settings.get<int>("encoder_attention_heads"));
  encoder.set_inner_width(settings.get<int>("encoder_ffn_dim"));
  encoder.set_activation(settings.activation("activation_function"));
  encoder.set_stem(true);
}

}  // namespace

std::string hf_activation_name(config::Activation activation) {
  for (const auto& [known, name] : kActivationNames) {
    if (known == activation) return name;
  }
  return "";
}

config::Image read_llava_fusion(const HfSettings& settings) {
  const HfSettings tower{settings.name, tower_of_llava(settings.values)};
  const int64_t layers = tower.get_or("num_hidden_layers", 12);
  const int64_t taken = settings.get_or("vision_feature_layer", -2);
  if (taken > layers || taken < -1 - layers) settings.refuse_value("vision_feature_layer");
  // The class token must be dropped, and no patch.
  const char* strategy =
      tower.get<std::string>("model_type").starts_with("siglip") ? "full" : "default";
  if (settings.get_or<std::string>("vision_feature_select_strategy", "default") != strategy)
    refuse(settings.name,
           ": with this vision tower, moiety needs a vision_feature_select_strategy of ", strategy);
  const auto activation = settings.get_or<std::string>("projector_hidden_act", "gelu");
  if (activation != "gelu" && activation != "linear") settings.refuse_value("projector_hidden_act");
  config::Image image;
  image.set_fusion(config::EARLY);
  image.mutable_encoder()->set_layers(static_cast<int>(taken < 0 ? layers + 1 + taken : taken));
  image.mutable_encoder()->set_final_norm(false);
  image.mutable_connector()->set_projector_layers(activation == "gelu" ? 2 : 1);
  return image;
}

config::Model read_hf_encoder(const std::filesystem::path& folder, ImageChoices chosen) {
  const EncoderSettings settings(folder);
  config::Model model;
  if (settings.family() == "whisper") {
    read_whisper(settings, *model.mutable_audio());
  } else {
    read_vision(settings, chosen, *model.mutable_image());
  }
  return model;
}

}  // namespace moiety
