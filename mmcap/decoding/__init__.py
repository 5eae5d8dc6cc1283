"""Greedy search, beam search and sampling, for mmcap's models or for any step function."""

from mmcap.config.decoding import DecodeOptions
from mmcap.decoding.decoder import Decoded, Precomputed, decode, precompute, search
from mmcap.decoding.loop import Hypotheses, Prefix
from mmcap.text.vocabulary import SpecialTokens

__all__ = [
    "DecodeOptions",
    "Decoded",
    "Hypotheses",
    "Precomputed",
    "Prefix",
    "SpecialTokens",
    "decode",
    "precompute",
    "search",
]
