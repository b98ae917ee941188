"""The header, the tables of fields and the operators' schemas agree."""

import re
from pathlib import Path
from typing import TypedDict
from unittest import mock

import pytest
import torch
from torch import Tensor

import attnkit
from attnkit import _C, _decode
from attnkit._schema import OptionList, bind

HEADER = (Path(__file__).parents[2] / "include/attnkit.h").read_text()
STRUCTS = {
    name: body
    for body, name in re.findall(
        r"struct \{([^}]*)\} ak_(\w+)_args;", re.sub(r"/\*.*?\*/", "", HEADER, flags=re.DOTALL)
    )
}


def members(operation):
    return set(re.findall(r"(\w+)(?:\[\d+\])?[,;]", STRUCTS[operation]))


@pytest.mark.parametrize("operation", STRUCTS)
def test_every_member_has_a_row(operation):
    """A tensor without one would escape the overlap check."""
    expected = members(operation) | members(operation.removesuffix("_backward"))
    rows = {re.match(r"\w+", field)[0] for field in _C.fields(operation)}
    flags = {"top_left", "shift", "heads_first", "workspace", "return_lse", "ungrouped"}
    flags |= {"size0", "size1", "size2", "widest", "flash_devices", "for_bias", "for_sinks"}
    assert rows - flags == {name for name in expected if not name.startswith("padding")} - {
        "size",
        "forward",
    }


def test_a_name_without_a_field_is_refused():
    with pytest.raises(TypeError, match="has no casual"):
        bind("attention", ["out"], ["q", "casual"])
    with pytest.raises(TypeError, match="expected 2 arguments, got 1"):
        bind("attention", ["out"], ["q", "causal"])((None,), (None,))


def test_later_options_get_defaults():
    class Options(TypedDict, total=False):
        causal: bool
        table: Tensor | None
        cap: float

    declared = OptionList(Options).declare(last_required="causal")
    assert declared == "bool causal, Tensor? table=None, float cap=0.0"


def test_a_signature_must_match_its_options():
    class Options(TypedDict, total=False):
        causal: bool
        cap: float

    with pytest.raises(TypeError, match=r"disagree on \['cap', 'ring'\]"):
        OptionList(Options).check_signature(lambda *, causal=False, cap=1.0, ring=False: None)


@pytest.mark.parametrize("lengths", [torch.ones(1), 7], ids=["lengths", "length"])
def test_decode_passes_each_argument_under_its_name(lengths):
    names = torch.ops.attnkit.decode.default._schema.arguments
    given = {a.name: object() for a in names if a.name not in ("length", "lengths")}
    with mock.patch.object(_decode, "_decode", return_value=(None, None)) as operator:
        attnkit.decode(**given, lengths=lengths, return_lse=True)
    passed = {a.name: x for a, x in zip(names, operator.call_args.args, strict=True)}
    own, other = ("length", "lengths") if isinstance(lengths, int) else ("lengths", "length")
    assert passed == {**given, own: lengths, other: None}
