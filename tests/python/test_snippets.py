"""Every Python and C block of the manual."""

import re
import sys

import pytest

from programs import ROOT, build_c, run

TORCHRUN = "-m torch.distributed.run --nproc-per-node=2 --local-addr=127.0.0.1"
TORCHRUN += " --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"


def blocks(language):
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text()
        for block in re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            line = text.count("\n", 0, block.start()) + 1
            yield pytest.param(block[1], id=f"{page.name}:{line}")


@pytest.mark.parametrize("code", list(blocks("python")))
def test_python(code, tmp_path):
    (tmp_path / "snippet.py").write_text(code)
    launcher = TORCHRUN.split() if "init_process_group" in code else []
    run(sys.executable, *launcher, "snippet.py", cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.parametrize("code", list(blocks("c")))
def test_c(code, request, tmp_path):
    """A block is a whole program, or else a quotation from the sources."""
    if "int main(" in code:
        run(build_c(code, request.getfixturevalue("prefix"), tmp_path))
        return
    folders = "include", "src", "examples", "tests", "python"
    sources = [path for name in folders for path in (ROOT / name).rglob("*.[ch]*")]
    assert any("".join(code.split()) in "".join(path.read_text().split()) for path in sources)
