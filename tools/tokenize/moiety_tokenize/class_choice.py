"""Which tokenizer class AutoTokenizer gives a folder, in transformers 5.27.

A family is a `model_type`. Classes are named without the ending "Tokenizer" or "TokenizerFast".
tests/python/test_tokenizer_choice.py holds these lists to those of transformers.
"""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from .classes import CLASSES

# The class of each family's folders that declare none.
DEFAULTS = """
    Albert: albert yoso; Bart: florence2; Bert: align bark bert blip bros chinese_clip convbert
    distilbert electra ernie flava git grounding-dino layoutlm megatron-bert mm-grounding-dino
    nomic_bert squeezebert tvp vilt visual_bert; BertGeneration: bert-generation; BigBird: big_bird;
    BioGpt: biogpt; Blenderbot: blenderbot; BlenderbotSmall: blenderbot-small; CLIP: aimv2 clip
    clipseg groupvit omdet-turbo oneformer owlv2 owlvit sam3 sam3_video xclip; CTRL: ctrl;
    Camembert: camembert; Canine: canine; Clvp: clvp; Cohere: aya_vision cohere cohere2;
    CpmAnt: cpmant; DPRQuestionEncoder: dpr; Deberta: deberta; DebertaV2: deberta-v2; Dia: dia;
    Ergo: ergo; Esm: esm; Esmc: esmc esmfold2; FNet: fnet; FSMT: fsmt;
    FastSpeech2Conformer: fastspeech2_conformer; Flaubert: flaubert; Funnel: funnel; GPT2: blip-2
    codegen dbrx emu3 gpt2 gpt_neo gptj hyperclovax_vision_v2 instructblip instructblipvideo jais2
    opt phi starcoder2; GPTNeoX: falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe rwkv xlstm;
    GPTNeoXJapanese: gpt_neox_japanese; GPTSw3: gpt-sw3; Gemma: diffusion_gemma gemma gemma2 gemma3
    gemma3_text gemma3n gemma3n_text recurrent_gemma shieldgemma2 t5gemma zaya; LED: led;
    Lasr: lasr_ctc lasr_encoder; LayoutLMv2: layoutlmv2; LayoutLMv3: layoutlmv3;
    LayoutXLM: layoutxlm; Llama: idefics idefics2; Luke: luke; Lxmert: lxmert; M2M100: m2m_100;
    MBart: mbart; MPNet: mpnet; Marian: marian; MarkupLM: markuplm; Mgpstr: mgp-str;
    MobileBert: mobilebert; Mvp: mvp; Nllb: nllb-moe; Nougat: nougat pp_formulanet;
    OpenAIGPT: openai-gpt; PLBart: plbart; Parakeet: granite_speech5_ctc nemotron3_5_asr
    nemotron_asr_streaming omniasr_ctc parakeet_ctc parakeet_rnnt parakeet_tdt; Pegasus: pegasus;
    Perceiver: perceiver; ProphetNet: prophetnet; Qwen2: audioflamingo3 colqwen2 cosmos3_omni
    dots3_note fun_asr_nano hunyuan_vl internvl lighton_ocr llava_onevision1_5
    moss_transcribe_diarize ovis2 qianfan_ocr qwen2 qwen2_5_omni qwen2_5_vl qwen2_audio qwen2_moe
    qwen2_vl qwen3 qwen3_asr qwen3_moe qwen3_next qwen3_omni_moe qwen3_vl qwen3_vl_moe vibevoice;
    Qwen3_5: qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen4 qwen4_exp qwen4_moe
    qwen4_moe_text qwen4_text; Rag: rag; Reformer: reformer; RemBert: rembert; RoCBert: roc_bert;
    RoFormer: roformer; Roberta: bart bridgetower clap data2vec-text ibert lilt longformer mra
    roberta roberta-prelayernorm; SeamlessM4T: seamless_m4t seamless_m4t_v2; Siglip: siglip;
    Siglip2: siglip2; Speech2Text: speech_to_text; SpeechT5: speecht5; Splinter: splinter; T5: mt5
    musicgen musicgen_melody switch_transformers t5; Tapas: tapas; Tipsv2: tipsv2; Udop: udop;
    VideoPrism: videoprism; Vits: vits; Wav2Vec2CTC: data2vec-audio hubert unispeech unispeech-sat
    wav2vec2 wav2vec2-bert wav2vec2-conformer; Whisper: whisper; XGLM: xglm; XLM: xlm;
    XLMRoberta: gte jina_embeddings_v3 metaclip_2 trocr xlm-roberta xmod; XLNet: xlnet
"""
# transformers has no model for these, so only a distrusted `model_name` gives them their class.
WITHOUT_MODEL = """
    Barthez: barthez; Bartpho: bartpho; Bert: nezha qdqbert realm retribert;
    BertJapanese: bert-japanese; Bertweet: bertweet; ByT5: byt5; CodeLlama: code_llama; Cpm: cpm;
    Herbert: herbert; MBart50: mbart50; MLuke: mluke; MyT5: myt5; Nllb: nllb; Phobert: phobert;
    Roberta: mega; Wav2Vec2PhonemeCTC: wav2vec2_phoneme
"""


def by_family(table: str) -> dict[str, str]:
    entries = (entry.split(":") for entry in table.split(";"))
    return {family: name.strip() for name, families in entries for family in families.split()}


CLASS_OF_FAMILY = by_family(DEFAULTS)
IMPOSED_CLASS = CLASS_OF_FAMILY | by_family(WITHOUT_MODEL)
# These get tokenizer.json as it is, whatever they declare, unless they have an `auto_map`.
PLAIN_FAMILIES = """
    EvollaModel arctic aria beam bigbird_pegasus canary chatlm cohere_asr ernie4_5 ernie4_5_moe
    flex_olmo fuyu glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe glm_image glmasr got_ocr2
    gpt_bigcode gradium_phonon_tts granite granitemoe granitemoehybrid granitemoeshared h2ovl_chat
    hyperclovax hyperclovax_vlm internlm2 internlm3 iquestcoder jamba kimi_k25 kimi_linear kosmos-2
    llava llava_next mimo_v2_flash minicpm3 minicpm_ocr minicpmv minicpmv4_6 minicpmv4_7 minimax_m2
    ministral ministral3 mistral mistral3 mistral_large4 mixtral modernbert modernbert-decoder molmo
    molmo2 nemo_speechlm nemotron nvfp4 nystromformer olmo2 olmo3 olmo_hybrid omniasr opencua
    openvla paddleocr_vl pegasus_x persimmon phi3 phi3_v phimoe pix2struct pixtral pocket_tts
    smolvlm stablelm step3_vl umt5 vipllava voxtral voxtral_realtime xlm-roberta-xl
"""
# transformers does not believe what these declare, as a `model_type` or as a `model_name`.
DISTRUSTED_FAMILIES = """
    arctic chatlm cohere_asr ernie4_5 ernie4_5_moe fuyu h2ovl_chat hyperclovax hyperclovax_vision_v2
    hyperclovax_vlm internlm2 internlm3 iquestcoder jamba llava llava_next minicpm3 minicpmv
    minimax_m2 modernbert modernbert-decoder molmo molmo2 nemotron nvfp4 opencua openvla
    paddleocr_vl phi3 phi3_v phimoe qwen2 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen4_exp siglip2
    smolvlm step3_vl vipllava
"""
# The classes that transformers has and we do not reproduce.
REFUSED_CLASSES = """
    Albert Barthez Bartpho BertGeneration BertJapanese Bertweet BigBird BioGpt Blenderbot
    BlenderbotSmall ByT5 CLIP CTRL Camembert Canine Clvp ConvBert Cpm CpmAnt DPRContextEncoder
    DPRQuestionEncoder DPRReader Deberta DebertaV2 Dia Esm Esmc FNet FSMT FastSpeech2Conformer
    Flaubert Funnel GPTNeoXJapanese GPTSw3 Herbert Lasr LayoutLMv2 LayoutLMv3 LayoutXLM Luke M2M100
    MBart MBart50 MLuke Marian MarkupLM Mgpstr MistralCommonBackend MyT5 Nllb Nougat OpenAIGPT
    PLBart Pegasus Perceiver Phobert Pop2Piano ProphetNet Rag Reformer RemBert RoCBert RoFormer
    SeamlessM4T SentencePieceBackend Siglip Siglip2 Speech2Text SpeechT5 Splinter Tapas Tipsv2 Udop
    VideoPrism Vits Wav2Vec2CTC Wav2Vec2PhonemeCTC XLM XLNet
"""
PLAIN_CLASSES = ("Bloom", "Parakeet", "PreTrained", "PythonBackend", "TokenizersBackend")
ALIASES = (
    dict.fromkeys(("Electra", "LayoutLM", "Lxmert", "MobileBert", "SqueezeBert"), "Bert")
    | dict.fromkeys(("Bart", "LED", "Longformer", "Mvp"), "Roberta")
    | {"DistilBert": "Bert", "Phi3": "Llama"}
)
# A path that is spelled as one of these gets tokenizer.json as it is, even on a local disk.
HUB_NAMES = """
    allenai/dolma2-tokenizer deepseek-ai/deepseek-coder-* deepseek-ai/deepseek-r1-distill-llama-*
    google/umt5-small naver-clova-ix/donut-* salesforce/blip2-flan-t5-* salesforce/blip2-opt-*
    salesforce/instructblip-flan-t5-* stepfun-ai/step-3.7-*
"""


def full_name(name: str) -> str:
    return name if name.endswith("Backend") else f"{name}Tokenizer"


KNOWN_CLASSES = {
    full_name(name): name for name in (*CLASSES, *ALIASES, *PLAIN_CLASSES, *REFUSED_CLASSES.split())
}


def known_class(declared: str) -> str | None:
    return KNOWN_CLASSES.get(declared.removesuffix("Fast"))


def has_default(family: str) -> bool:
    return family in CLASS_OF_FAMILY or family in PLAIN_FAMILIES.split()


def ends_in_hub_name(path: str) -> bool:
    return any(fnmatchcase(f"/{path.lower()}", f"*/{name}") for name in HUB_NAMES.split())


@dataclass(frozen=True)
class Declarations:
    """What a folder's files say that bears on its class."""

    family: str
    tokenizer_class: str = ""  # in tokenizer_config.json
    config_class: str = ""  # the same key in config.json
    model_name: str = ""
    own_code: str = ""  # the class in `auto_map`
    is_byte_level: bool = False

    def needs_own_code(self) -> bool:
        """Whether AutoTokenizer cannot load it without `trust_remote_code`."""
        has_other = has_default(self.family) or known_class(self.tokenizer_class)
        return bool(self.own_code) and not has_other

    def chosen_class(self) -> str | None:
        """None stands for tokenizer.json as it is, which a class that nobody knows gets too."""
        declared = self.tokenizer_class or self.config_class
        name = known_class(declared) if declared else CLASS_OF_FAMILY.get(self.family)
        # Beside an `auto_map`, AutoTokenizer corrects no declaration, though it runs no code.
        if declared and not self.own_code:
            if self.family in PLAIN_FAMILIES.split():
                return None
            if {self.family, self.model_name} & {*DISTRUSTED_FAMILIES.split()}:
                name = IMPOSED_CLASS.get(self.family, name)
            elif name == "Llama" and self.is_byte_level:
                return None
        return None if name is None or name in PLAIN_CLASSES else ALIASES.get(name, name)
