"""Which rows a command line asks for."""

import argparse
import re

import torch

from . import (
    attention_rows,
    cache_rows,
    decode_rows,
    encoder_rows,
    jagged_attention_rows,
    latent_rows,
    mask_rows,
    score_rows,
    serving_rows,
    sll_rows,
    sweep,
    uneven_rows,
    window_rows,
)
from .row import Row

OPERATIONS = [
    attention_rows,
    cache_rows,
    decode_rows,
    encoder_rows,
    jagged_attention_rows,
    sll_rows,
    window_rows,
    mask_rows,
    score_rows,
    serving_rows,
    latent_rows,
    uneven_rows,
]


def work(args: argparse.Namespace, device: str, dtype: torch.dtype) -> list[tuple[Row, str]]:
    """Each row with each of its phases."""
    if args.sweep is None:
        rows = [row for operation in OPERATIONS for row in operation.rows(device, dtype)]
    else:
        rows = list(sweep.rows(args.sweep, args.count, device))
    return [
        (row, phase)
        for row in rows
        if row.group in (args.groups or [row.group]) and re.search(args.rows, row.name)
        for phase in args.phases
        if phase in row.flops
    ]
