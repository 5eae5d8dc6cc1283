"""Sharing a list of photographs among processes that work on their own."""

import re
from dataclasses import dataclass

import jax

from mmcap.base import hosts
from mmcap.base.errors import MmcapError


@dataclass(frozen=True)
class Shard:
    number: int = 1
    count: int = 1

    def __str__(self) -> str:
        return f"{self.number}-of-{self.count}"

    def rows(self, total: int) -> range:
        """This shard's part of a list: one stretch, as long as the others to within one."""
        return range(total * (self.number - 1) // self.count, total * self.number // self.count)


def own_shard(given: str | None) -> Shard:
    """The shard "K/N" or else the whole, divided further among the hosts of a distributed job."""
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", "1/1" if given is None else given)
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        raise MmcapError(f"--shard takes K/N, with K from 1 to N, as in 2/8, not {given!r}.")
    hosts.connect()
    number, count = int(match[1]), int(match[2])
    before = (number - 1) * jax.process_count() + jax.process_index()
    return Shard(before + 1, count * jax.process_count())
