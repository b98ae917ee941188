"""attnkit without each of the private names of torch that it uses, and on torch's threads."""

import re
import sys
from pathlib import Path

import attnkit
from programs import run

# A name is hidden only while attnkit is imported, since today's torch needs it too.
WITHOUT_NAMES = """
import functools, os, sys, traceback
import torch, torch._dynamo

def check(paths):
    places = [("torch." + path).split(".")[1:] for path in paths]
    places = [(functools.reduce(getattr, parts[:-1], torch), parts[-1]) for parts in places]
    places = [(next((c for c in getattr(owner, "__mro__", ()) if name in vars(c)), owner), name)
              for owner, name in places]
    hidden = [(owner, name, vars(owner)[name]) for owner, name in places if name in vars(owner)]
    hidden = [x for x in hidden if x[0] is not torch._C.TensorBase]  # which cannot be changed
    for owner, name, _ in hidden:
        delattr(owner, name)
    import attnkit
    for owner, name, value in hidden:
        setattr(owner, name, value)

    sdpa = torch.nn.functional.scaled_dot_product_attention
    q = torch.randn(2, 2, 8, 16, requires_grad=True)
    def both(attend):
        with torch.no_grad(), torch.device("cpu"):
            out = attend(q, q, q)
        return out, torch.autograd.grad(attend(q, q, q).mean(), q)
    expected = both(sdpa)
    torch.testing.assert_close(both(attnkit.scaled_dot_product_attention), expected)
    with torch.autocast("cpu"):
        assert attnkit.attention(q, q, q).dtype == torch.bfloat16
    cache = torch.zeros(2, 4, 8, 16)
    attnkit.decode(q, cache, cache.clone(), q, q, lengths=0)
    assert cache._version and torch.equal(cache[:, :2], q)
    assert attnkit.jagged.pad(q[0, 0], torch.tensor([0, 8]), 8).equal(q[0, :1])
    attnkit.install()
    torch.testing.assert_close(both(sdpa), expected)

torch.set_num_threads(1)
torch.manual_seed(0)
with torch.device("cpu"):
    pass
for paths in [sys.argv[1:], *([path] for path in sys.argv[1:])]:
    if (child := os.fork()) == 0:
        try:
            check(paths)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, paths
"""

THREADS = """
import os, torch
torch.set_num_threads(1)
wanted = 1
torch.get_num_threads = lambda: wanted  # as when torch has another OpenMP runtime than attnkit
import attnkit

x = torch.ones(1, 512, 8, 64)

def new_threads(count):
    global wanted
    wanted, before = count, len(os.listdir("/proc/self/task"))
    attnkit.attention(x, x, x)
    return len(os.listdir("/proc/self/task")) - before

def in_a_child(count):
    if (child := os.fork()) == 0:
        os._exit(new_threads(count))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

print(new_threads(1), in_a_child(3), new_threads(4), in_a_child(3))
"""


def private_names():
    source = (Path(attnkit.__file__).parent / "_private.py").read_text()
    return re.findall(r'= _find\(\s*"([\w.]+)"', source)


def test_a_missing_private_name_changes_no_result():
    assert len(private_names()) > 20
    run(sys.executable, "-c", WITHOUT_NAMES, *private_names())


def test_threads_follow_torch_and_survive_a_fork():
    assert run(sys.executable, "-c", THREADS) == "0 2 3 2\n"
