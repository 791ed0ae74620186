"""Which process of a distributed run this is."""

import os

import torch.distributed as dist


def rank_and_size() -> tuple[int, int]:
    """From the process group if there is one, or else from the variables that ``torchrun`` sets."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1
