"""Which tokenizer class AutoTokenizer gives a folder, in transformers 5.27.

A family is a `model_type`. Classes are named without the ending "Tokenizer" or "TokenizerFast".
"""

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
CLASS_OF_FAMILY = {
    family: name.strip()
    for name, families in (entry.split(":") for entry in DEFAULTS.split(";"))
    for family in families.split()
}
# These get that class whatever they declare.
FAMILIES_WITH_OWN_CLASS = """
    hyperclovax_vision_v2 qwen2 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen4_exp siglip2
"""
# These get tokenizer.json as it is, whatever they declare.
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
PLAIN_CLASSES = ("", "Bloom", "PreTrained", "PythonBackend", "TokenizersBackend")
ALIASES = (
    dict.fromkeys(("Electra", "LayoutLM", "Lxmert", "MobileBert", "SqueezeBert"), "Bert")
    | dict.fromkeys(("Bart", "LED", "Longformer", "Mvp"), "Roberta")
    | {"DistilBert": "Bert", "Phi3": "Llama"}
)


def class_for(declared: str, family: str, is_byte_level: bool) -> str | None:
    """None stands for tokenizer.json as it is."""
    name = declared.removesuffix("Fast").removesuffix("Tokenizer")
    if family in PLAIN_FAMILIES.split():
        return None
    if not declared or family in FAMILIES_WITH_OWN_CLASS.split():
        name = CLASS_OF_FAMILY.get(family, "")
    elif name == "Llama" and is_byte_level:
        return None
    return None if name in PLAIN_CLASSES else ALIASES.get(name, name)
