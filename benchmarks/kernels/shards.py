"""Lets vLLM's layers be built as one GPU's shard, with no group of processes."""

from unittest import mock


def shard(rank=0, size=1):
    group = mock.Mock(rank_in_group=rank, world_size=size)
    return mock.patch("vllm.distributed.parallel_state._TP", group)
