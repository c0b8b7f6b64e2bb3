"""Tiny real models, and ways to compare them."""

import torch

from lineal.methods.hashing import file_hash
from lineal.models.decoders import build_decoder
from lineal.models.supervised import Tokens
from lineal.recipes.models import DecoderSettings

TEXTS = [f"count to {count}: " + " ".join(map(str, range(count))) for count in range(1, 12)]
SMALL = DecoderSettings(layers=2, width=32, heads=2, vocabulary=280)


def tiny_decoder(seed=0):
    return build_decoder(SMALL, seed, TEXTS)


def counting_rows(decoder):
    """Of unequal lengths, so that a mean over rows differs from the mean over tokens."""
    return [Tokens(ids, [place >= 3 for place in range(len(ids))]) for ids in decoder.encode(TEXTS)]


def weights(module):
    return {name: value.detach().clone() for name, value in module.state_dict().items()}


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


def hashes(folder):
    return {str(path.relative_to(folder)): file_hash(path) for path in folder.rglob("*") if path.is_file()}
