"""No keyword that reaches the attention function is swallowed."""

import ast
import collections
import inspect
import itertools
from pathlib import Path

import pytest
import torch
import transformers
from transformers.utils import TransformersKwargs

import attnkit
from attnkit.transformers import _backend, _keywords

attnkit.transformers.register()

INTERFACE = "attention_interface"


def nodes(tree, kind):
    return [x for x in ast.walk(tree) if isinstance(x, kind)]


def parameters(function):
    return [x.arg for x in function.args.args + function.args.kwonlyargs]


def calls_to_layers(methods, layers):
    """Each call in a class's forward, with the layers of the same file that it may run."""
    members = collections.defaultdict(set)
    for x in nodes(methods.get("__init__", ast.Pass()), ast.Assign):
        members[ast.unparse(x.targets[0])] |= {y.id for y in nodes(x.value, ast.Name)} & layers
    for loop in nodes(methods["forward"], ast.For):
        items = set().union(*(members[ast.unparse(x)] for x in nodes(loop.iter, ast.Attribute)))
        members.update({x.id: items for x in nodes(loop.target, ast.Name)})
    members[INTERFACE] = {INTERFACE}
    return [(x, members[ast.unparse(x.func)]) for x in nodes(methods["forward"], ast.Call)]


def keywords_in(source):
    """Those that a file's eager attention reads, and those that its layers pass to the interface,
    directly or down a chain of **kwargs."""
    body = ast.parse(source).body
    for x in body:
        if isinstance(x, ast.FunctionDef) and x.name.endswith("eager_attention_forward"):
            yield from parameters(x)[5:]
    classes = {
        x.name: {y.name: y for y in x.body if isinstance(y, ast.FunctionDef)}
        for x in body
        if isinstance(x, ast.ClassDef)
    }
    layers = {name for name, methods in classes.items() if "forward" in methods}
    calls = {name: calls_to_layers(classes[name], layers) for name in layers}

    def arrives(keyword, layer):
        if layer == INTERFACE:
            return True
        if keyword in parameters(classes[layer]["forward"]):
            return False
        onward = [x for call, x in calls[layer] if any(y.arg is None for y in call.keywords)]
        return any(arrives(keyword, x) for x in set().union(*onward) - {layer})

    for call, callees in itertools.chain(*calls.values()):
        yield from (
            x.arg for x in call.keywords if x.arg and any(arrives(x.arg, y) for y in callees)
        )


def test_every_keyword_of_transformers_is_known():
    passed = dict.fromkeys(TransformersKwargs.__annotations__, "TransformersKwargs")
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        if INTERFACE in (source := path.read_text()):
            passed |= dict.fromkeys(keywords_in(source), path.name)
    assert {"scaling", "s_aux", "indices", "use_cache"} <= passed.keys()
    known = {
        *inspect.signature(_backend._attend).parameters,
        *_keywords.IGNORED,
        *_keywords.REFUSED,
    }
    assert {name: path for name, path in passed.items() if name not in known} == {}


def attend(**keywords):
    return _backend.attend(torch.nn.Identity(), *torch.ones(3, 1, 1, 2, 8), None, **keywords)[0]


@pytest.mark.parametrize("name", ["output_attentions", "block_indices", "temperature"])
def test_keyword_is_refused_by_name(name):
    assert attend(**{name: None}).eq(1).all()
    with pytest.raises(NotImplementedError, match=f"Identity.*{name}"):
        attend(**{name: True})


def test_users_can_vouch_for_a_keyword(monkeypatch):
    monkeypatch.setattr(_keywords, "IGNORED", set())
    attnkit.transformers.register(ignored_keywords=["sample_weights"])
    assert attend(sample_weights=torch.ones(1)).eq(1).all()
    with pytest.raises(TypeError, match="ignored_keywords"):
        attnkit.transformers.register(ignored_keywords="sample_weights")
