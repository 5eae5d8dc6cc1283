"""Greedy search, beam search and sampling, for mmcap's models or for any step function."""

from mmcap.decoding.decoder import Decoded, Precomputed, decode, precompute
from mmcap.decoding.options import DecodeOptions
from mmcap.decoding.problem import Hypotheses
from mmcap.decoding.processors import Prefix
from mmcap.decoding.searches import search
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
