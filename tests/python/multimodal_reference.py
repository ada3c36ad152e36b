"""The formulas of docs/multimodal.md for images, in PyTorch, on a checkpoint's weights.

What a model has is read from the names of its weights, and the rest from its settings.
"""

import torch
from torch.nn import functional as F

HEADS, EPSILON, PATCH = 2, 1e-5, 4


def attend(q, k, v, bias=None, temperature=1):
    q, k, v = (x.unflatten(1, (HEADS, -1)).transpose(0, 1) for x in (q, k, v))
    scale = q.shape[-1] ** -0.5 / temperature
    return F.scaled_dot_product_attention(q, k, v, bias, scale=scale).transpose(0, 1).flatten(1)


def rotated(x):
    first, second = x.unflatten(1, (HEADS, -1)).chunk(2, -1)
    half = first.shape[-1]
    angles = torch.arange(len(x))[:, None, None] * 10000 ** (-torch.arange(half).double() / half)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).flatten(1)


class Reference:
    def __init__(self, weights, settings):
        self.w, self.settings = weights, settings
        self.temperature = settings.get("cross_attention.temperature", 1)

    def parts(self, prefix):
        found = [f"{prefix}.{index}" for index in range(9)]
        return [part for part in found if any(name.startswith(part + ".") for name in self.w)]

    def affine(self, name, x):
        return F.linear(x, self.w[name + ".weight"], self.w[name + ".bias"])

    def norm(self, name, x, kinds=None):
        if name + "_bias" in self.w:
            x = F.layer_norm(x, x.shape[-1:], self.w[name], self.w[name + "_bias"], EPSILON)
        else:
            x = F.rms_norm(x, x.shape[-1:], self.w[name], EPSILON)
        return x + self.w[name + "_offsets"].T[kinds] if name + "_offsets" in self.w else x

    def activate(self, name, x, otherwise, kinds=0):
        if name + ".beta" not in self.w:
            return otherwise(x)
        swish = x * torch.sigmoid(self.w[name + ".beta"] * x)
        if name + ".mixture" not in self.w:
            return swish
        shares = self.w[name + ".mixture"].view(-1, 1, 3).softmax(-1)[kinds]
        return (torch.stack([F.gelu(x), F.mish(x), swish], -1) * shares).sum(-1)

    def cross(self, name, x, features):
        k, v = F.linear(features, self.w[name + ".key_value"]).chunk(2, -1)
        found = attend(F.linear(x, self.w[name + ".query"]), k, v, None, self.temperature)
        return F.linear(found, self.w[name + ".output"])

    def encoder_block(self, name, x, features=None):
        qkv = self.affine(name + ".attention.qkv", self.norm(name + ".attention_norm", x))
        x = x + self.affine(name + ".attention.output", attend(*qkv.chunk(3, -1)))
        if features is not None:
            cross = name + ".cross_attention"
            x = x + self.cross(cross, self.norm(cross + ".norm", x), features)
        inner = self.affine(name + ".dense.up", self.norm(name + ".feed_forward_norm", x))
        return x + self.affine(name + ".dense.down", self.activate(name + ".dense", inner, F.gelu))

    def stem(self, pixels):
        x = pixels.permute(2, 0, 1)[None]
        for name in self.parts("image.encoder.stem"):
            weight, normed = self.w[name + ".weight"], name + ".norm" in self.w
            side = round((weight.shape[1] / x.shape[1]) ** 0.5)
            kernel = weight.unflatten(1, (side, side, -1)).permute(0, 3, 1, 2)
            x = F.conv2d(x, kernel, self.w[name + ".bias"], 2 if normed else side, int(normed))
            if normed:
                x = F.gelu(F.group_norm(x, 8, self.w[name + ".norm"], self.w[name + ".norm_bias"]))
        return x[0].flatten(1).T

    def encode(self, pixels):
        if self.settings["image.fusion"] == "NATIVE":
            patches = pixels.unfold(0, PATCH, PATCH).unfold(1, PATCH, PATCH)
            return patches.permute(0, 1, 3, 4, 2).flatten(2).flatten(0, 1)
        x = self.stem(pixels) + self.w["image.encoder.positions"]
        for name in self.parts("image.encoder.layers"):
            x = self.encoder_block(name, x)
        return self.norm("image.encoder.final_norm", x)

    def features(self, pixels):
        x, name = self.encode(pixels), "image.connector"
        if name + ".norm" in self.w:
            x = self.norm(name + ".norm", x)
        if count := self.settings.get(name + ".pool_to"):
            grid = x.T.unflatten(1, (len(pixels) // PATCH, -1))
            x = F.adaptive_avg_pool2d(grid, round(count**0.5)).flatten(1).T
        if name + ".queries" in self.w:
            queries = self.w[name + ".queries"]
            for block in self.parts(name + ".layers"):
                queries = self.encoder_block(block, queries, x)
            x = self.norm(name + ".query_norm", queries)
        for index, layer in enumerate(self.parts(name + ".projector")):
            x = self.affine(layer, F.gelu(x) if index else x)
        return x * self.w.get(name + ".scale", 1)

    def attention(self, name, x, kinds):
        q, k, v = F.linear(x, self.w[name + ".qkv"]).chunk(3, -1)
        bias = torch.full((len(x), len(x)), -torch.inf).triu(1).double()
        if name + ".modality_bias" in self.w:
            bias = bias + self.w[name + ".modality_bias"].view(-1, 3, 3)[:, kinds][:, :, kinds]
        return F.linear(attend(rotated(q), rotated(k), v, bias), self.w[name + ".output"])

    def feed_forward(self, name, x, kinds):
        name = name.replace("feed_forward", "dense")
        gate, value = F.linear(x, self.w[name + ".up"]).chunk(2, -1)
        return F.linear(self.activate(name, gate, F.silu, kinds) * value, self.w[name + ".down"])

    def around(self, name, sublayer, h, kinds):
        placement = self.settings.get("norm.placement")
        if placement == "POST":
            return self.norm(name + "_norm", h + sublayer(name, h, kinds), kinds)
        output = sublayer(name, self.norm(name + "_norm", h, kinds), kinds)
        if placement == "SANDWICH":
            second = "_norm" if self.settings.get("norm.shared") else "_output_norm"
            output = self.norm(name + second, output, kinds)
        return h + output

    def gated(self, name, h, kinds, seen):
        x = self.norm(name + ".norm", h, kinds)
        found = [
            self.cross(name, row[None], torch.cat(media))[0] if media else torch.zeros_like(row)
            for row, media in zip(x, seen, strict=True)
        ]
        return h + self.w[name + ".gate"] * torch.stack(found)

    def states(self, pieces):
        """A piece is a token id or an image."""
        rows, kinds, seen, media = [], [], [], []
        for piece in pieces:
            if torch.is_tensor(piece) and self.settings["image.fusion"] == "GATED":
                media, piece = [*media, self.features(piece)], 0
            is_image = torch.is_tensor(piece)
            rows.append(self.features(piece) if is_image else self.w["embedding"][[piece]])
            kinds += [int(is_image)] * len(rows[-1])
            seen += [media] * len(rows[-1])
        h, kinds = torch.cat(rows), torch.tensor(kinds)
        for layer in self.parts("layers"):
            if layer + ".cross_attention.gate" in self.w:
                h = self.gated(layer + ".cross_attention", h, kinds, seen)
            h = self.around(layer + ".attention", self.attention, h, kinds)
            h = self.around(layer + ".feed_forward", self.feed_forward, h, kinds)
        return self.norm("final_norm", h, kinds)

    def loss(self, prompt, answer, label, action):
        """The answer ends with its end token."""
        states = self.states(prompt + answer[:-1])
        logits = F.linear(states[-len(answer) :], self.w["head"])
        loss = F.cross_entropy(logits, torch.tensor(answer))
        read = states[: len(states) - len(answer) + 1]
        pooled = read[-1] if self.settings.get("heads.pooling") == "LAST" else read.mean(0)
        if "heads.classifier" in self.w:
            loss = loss - F.linear(pooled, self.w["heads.classifier"]).log_softmax(0)[label]
        if "heads.action.weight" in self.w:
            loss = (
                loss + (self.affine("heads.action", pooled) - torch.tensor(action)).square().mean()
            )
        return loss
