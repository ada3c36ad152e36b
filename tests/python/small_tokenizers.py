"""A tokenizer of each common kind, with at most 340 tokens."""

import json
import random

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer

WORDS = ["the", "sky", "blue", "red", ":", "it's", "1234", "cafe\u0301", "猫", "\n", " ", " ", " "]
MARKS = ["<s>", "</s>", "<|endoftext|>", "<|user|>", "<tool>", "[END]", "<pad>", "<eos>"]


def text_of(dice, words=12, marks=MARKS):
    return "".join(dice.choices(WORDS + marks, k=words))


def trained(is_byte_level):
    tokenizer = Tokenizer(models.BPE(byte_fallback=not is_byte_level))
    if is_byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        options = dict(initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
        first = ["<|endoftext|>", "<s>", "</s>"]
    else:  # as the first Llama's
        space = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(space)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
        options = dict(max_token_length=6)
        first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = BpeTrainer(vocab_size=340, special_tokens=first, show_progress=False, **options)
    dice = random.Random(0)
    tokenizer.train_from_iterator([text_of(dice, 5, []) for _ in range(200)], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    spec = json.loads(tokenizer.to_str())
    spec["added_tokens"] = spec["added_tokens"][:3]
    return json.dumps(spec)


SPECS = {is_byte_level: trained(is_byte_level) for is_byte_level in (True, False)}
LETTERS = sorted({*"".join(WORDS + MARKS).lower(), "é", "S", "-"} - {" ", "\n"})


def spec_of(model, special):
    """Its steps are those of no class, so that following the file gives other ids."""
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Replace("e", "t")
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.add_special_tokens(special)
    return json.loads(tokenizer.to_str())


def unigram_spec(unknown):
    special = ["<pad>", "</s>", "<s>"]
    special.insert(unknown, "<unk>")
    pieces = [*special, "▁", "▁the", "▁sky", "sky", "▁▁", "--", "▁--", "12", *LETTERS]
    scored = [(piece, -1 - number / 16) for number, piece in enumerate(pieces)]
    return spec_of(models.Unigram(scored, unknown), special)


def word_piece_spec():
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    words = ["the", "sky", "Sky", "café", "cafe", *LETTERS]
    pieces = [*special, *words, *(f"##{word}" for word in words)]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    return spec_of(models.WordPiece(vocabulary, unk_token="[UNK]"), special)


def write_tokenizer(folder, is_byte_level, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(SPECS[is_byte_level])
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
