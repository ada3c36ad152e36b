"""Random combinations of features, and random layouts to run them in, as key=value settings."""

import random
from typing import Any

from inputs import ACTIONS, CLASSES

STEPS = 6
Settings = dict[str, Any]


def some_of(chance: random.Random, share: float, options: dict[str, list[Any]]) -> Settings:
    return {
        key: chance.choice(values) for key, values in options.items() if chance.random() < share
    }


def draw_published_mechanisms(chance: random.Random, settings: Settings) -> Settings:
    settings |= some_of(
        chance,
        0.2,
        {
            "model.attention.sinks": [True],
            "model.attention.rope_size": [2],
            "model.experts.activation": ["CLAMPED_SWIGLU", "MIXED"],
            "model.experts.bias": [True],
            "model.router.logit_bias": [True],
            "model.router.gate_scale": [2.5],
            "model.mtp.layers": [1, 2],
        },
    )
    excluded = {f"model.attention.{key}" for key in ("kv_heads", "qk_norm", "sinks")}
    if not excluded & settings.keys() and chance.random() < 0.4:
        settings["model.attention.latent.kv_rank"] = 6
        settings["model.attention.latent.query_rank"] = chance.choice([0, 5, 5])
    return draw_long_context(chance, settings)


def draw_long_context(chance: random.Random, settings: Settings) -> Settings:
    if settings.get("model.attention.latent.query_rank"):
        indexer = {"top_k": 6, "heads": 3, "head_size": 4}
        settings |= {f"model.attention.indexer.{key}": value for key, value in indexer.items()}
    if chance.random() < 0.3:
        settings["model.recurrence.layers"] = chance.randint(0, 1)
        settings["model.recurrence.kind"] = chance.choice(["DELTA_NET", "MAMBA2"])
        settings["model.recurrence.key_heads"] = chance.choice([1, 2, 4])
    options: dict[str, list[Any]] = {
        "model.experts.latent_width": [12],
        "model.experts.gated": [False],
        "model.router.expert_scales": [True],
        "model.logit_cap": [2],
    }
    if not {"model.router.groups", "model.router.capacity_factor"} & settings.keys():
        options["model.experts.identity"] = [1, 3]
    return settings | some_of(chance, 0.2, options)


def draw_decoder(chance: random.Random) -> Settings:
    experts = chance.choice([4, 6, 7, 8])
    settings: Settings = {
        "model.width": 16,
        "model.layers": chance.randint(2, 3),
        "model.init_deviation": 0.1,
        "model.attention.heads": 4,
        "model.experts.count": experts,
        "model.experts.width": chance.choice([8, 13]),
        "model.router.top_k": chance.randint(1, 3),
    }
    settings |= some_of(
        chance,
        0.3,
        {
            "model.tie_embeddings": [True],
            "model.dropout": [0.1],
            "model.attention.kv_heads": [1, 2],
            "model.attention.qk_norm": ["PER_HEAD", "ALL_HEADS"],
            "model.attention.window": [5],
            "model.attention.qkv_bias": [True],
            "model.norm.kind": ["LAYER"],
            "model.norm.placement": ["POST", "SANDWICH"],
            "model.dense.layers": [0, 1],
            "model.experts.shared_width": [8],
            "model.router.scoring": ["SIGMOID"],
            "model.router.renormalize": [False],
            "model.router.bias_rate": [0, 0.02],
            "model.router.capacity_factor": [0.7, 1.2],
        },
    )
    if "model.experts.shared_width" in settings:
        options: dict[str, list[Any]] = {
            "model.experts.shared_gate": [True],
            "model.activation": ["GELU", "MIXED"],
        }
        settings |= some_of(chance, 0.5, options)
    if experts in (6, 8) and chance.random() < 0.4:
        settings |= {"model.router.groups": 2, "model.router.top_groups": 1}
    return draw_published_mechanisms(chance, settings)


def draw_training(chance: random.Random) -> Settings:
    settings: Settings = {
        "seed": chance.randrange(1000),
        "train.global_batch": chance.choice([2, 5, 9]),
        "train.eval_every": 1,
        "optimizer.learning_rate": 3e-3,
        "optimizer.schedule_steps": STEPS,
        # A smaller one lets AdamW make a full step out of a gradient that is only rounding.
        "optimizer.epsilon": 1e-5,
    }
    settings |= some_of(
        chance,
        0.35,
        {
            "loss.balance": [0, 0.1],
            "loss.importance": [0.05],
            "loss.diversity": [0.1],
            "loss.router_diversity": [0.1],
            "loss.z": [0.01],
            "loss.label_smoothing": [0.1],
            "optimizer.clip_norm": [0, 0.1],
            "optimizer.schedule": ["CONSTANT", "WSD"],
            "optimizer.warmup_steps": [2],
            "diagnostics.every": [2],
        },
    )
    parts = ["layers.*.experts", "layers.*.router", "layers.*.attention", "embedding"]
    groups = chance.sample(parts, chance.randint(0, 2))
    for index, pattern in enumerate(groups):
        group = f"optimizer.groups[{index}]"
        options: dict[str, list[Any]] = {
            f"{group}.rate_factor": [0.3, 2],
            f"{group}.clip_norm": [0.01],
            f"{group}.weight_decay": [0],
            f"{group}.frozen": [True],
        }
        settings |= {f"{group}.match": pattern} | some_of(chance, 0.3, options)
    if groups and chance.random() < 0.6:
        first = chance.randint(1, STEPS - 1)
        settings |= {"train.stages[0].steps": first, "train.stages[1].steps": STEPS - first}
        settings[f"train.stages[{chance.randrange(2)}].frozen"] = groups[0]
    return settings


def draw_text(chance: random.Random) -> Settings:
    files = chance.sample(["book.txt", "documents.jsonl", "answers.jsonl"], chance.randint(1, 2))
    settings: Settings = {f"data.train[{index}].path": file for index, file in enumerate(files)}
    settings |= {
        "data.validation.path": "answers.jsonl",
        "data.sequence_length": chance.choice([17, 32]),
    }
    return settings | some_of(
        chance, 0.4, {"data.isolate_documents": [True], "data.shuffle": [False]}
    )


def draw_media(chance: random.Random, may_reserve: bool) -> Settings:
    kinds = chance.choice(["image", "audio", "image+audio"])
    settings: Settings = {
        "data.train[0].path": f"{kinds}.jsonl",
        "data.validation.path": f"{kinds}.jsonl",
        "data.sequence_length": 48,
    }
    shapes = {"image": {"size": 8}, "audio": {"bins": 8, "max_frames": 12}}
    changes = {"image": "image.brightness", "audio": "audio.stretch"}
    options: dict[str, list[Any]] = {
        "data.train[1].path": ["book.txt"],
        "data.oversample.balance_labels": [1],
        "model.attention.modality_bias": [True],
        "model.norm.modality_offsets": [True],
        "model.heads.classes": [CLASSES],
        "model.heads.actions": [ACTIONS],
        "model.heads.contrastive_width": [8],
        "loss.tasks.adapt": ["INVERSE_LOSS", "PROGRESS"],
    }
    for kind in kinds.split("+"):
        fusion = chance.choice(["NATIVE", "EARLY", "QUERY", "GATED"])
        tower: Settings = {"fusion": fusion, "connector.queries": 3, **shapes[kind]}
        if fusion != "NATIVE":
            tower |= {"encoder.width": 8, "encoder.heads": 2, "encoder.layers": 1}
            tower |= some_of(chance, 0.3, {"encoder.stem": [True], "encoder.dropout": [0.1]})
        settings |= {f"model.{kind}.{key}": value for key, value in tower.items()}
        options |= {f"data.augment.{changes[kind]}": [0.2], f"loss.modality.{kind}": [2]}
        if may_reserve and fusion != "GATED":
            options[f"model.experts.reserved.{kind}"] = [1]
    return settings | some_of(chance, 0.3, options)


def draw_recipe(chance: random.Random) -> Settings:
    settings = draw_decoder(chance) | draw_training(chance)
    if chance.random() < 0.55:
        return settings | draw_text(chance)
    may_reserve = settings["model.router.top_k"] == 1 and not (
        {"model.router.groups", "model.experts.identity"} & settings.keys()
    )
    settings |= draw_media(chance, may_reserve)
    if "model.attention.latent.kv_rank" in settings:
        settings.pop("model.attention.modality_bias", None)
    return settings


def draw_optimizer(chance: random.Random, recipe: Settings) -> Settings:
    options: dict[str, list[Any]] = {"optimizer.kind": ["MUON"]}
    if "model.attention.qk_norm" not in recipe:
        options["optimizer.qk_clip"] = [0.3]
    return some_of(chance, 0.4, options)


def draw_layout_dependent(chance: random.Random) -> Settings:
    """Settings with which two layouts rightly differ."""
    return some_of(chance, 0.2, {"loss.balance_scope": ["MICRO_BATCH", "GLOBAL_BATCH"]})


def draw_axes(chance: random.Random, ranks: int, layers: int) -> Settings:
    def divisor(whole: int, most: int) -> int:
        divisors = [each for each in range(2, most + 1) if whole % each == 0]
        return chance.choice(divisors) if divisors and chance.random() < 0.5 else 1

    units = layers + 2  # with the embedding and the head
    stages = divisor(ranks, units)
    return {
        "parallel.pipeline": stages,
        "parallel.virtual_stages": chance.randint(1, min(2, units // stages)),
        "parallel.context": divisor(ranks // stages, ranks),
        "parallel.shard_weights": chance.random() < 0.4,
    }


def draw_layout(chance: random.Random, most: int = 5) -> tuple[int, Settings]:
    """A number of ranks, and settings that must not change the step."""
    return chance.randint(2, most), some_of(
        chance,
        0.5,
        {
            "parallel.expert": [1, 2, 3],
            "parallel.overlap": [False],
            "parallel.chunks": [1, 3],
            "parallel.rebalance_every": [1, 2],
            "parallel.spare_slots": [0, 1],
            "parallel.ranks_per_host": [1, 2],
            "train.micro_batch": [1, 2],
            "memory.recompute": ["EXPERTS", "BLOCKS"],
            "memory.resident_share": [0, 0.5],
            "memory.load_limit": [1],
        },
    )
