"""Reads the machine code in a kernel's fat binary."""

import re
import struct
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from stub_build import digest, run

INSTRUCTION_BYTES = 16

# Constant bank 0 holds the parameters: c[0x0][0x210], or indexed, c[0x0][R2+0x210].
PARAMETER = re.compile(r"(c\[0x0\]\[(?:U?R\w+\+)?)(-?0x[0-9a-f]+)\]")


def read_sections(elf: bytes) -> list[tuple[str, bytes]]:
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    entry_bytes, count, names_index = struct.unpack_from("<3H", elf, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", elf, table + i * entry_bytes) for i in range(count)]
    names = headers[names_index][1]
    return [
        (elf[names + name : elf.index(0, names + name)].decode(), elf[start : start + size])
        for name, start, size in headers
    ]


@dataclass(frozen=True)
class Cubin:
    """One architecture's code, without its name or the size of its parameters."""

    arch: str
    text: bytes
    constants: bytes
    registers: int
    shared_bytes: int
    stack_bytes: int

    @property
    def figures(self) -> dict[str, int]:
        return {
            "instructions": len(self.text) // INSTRUCTION_BYTES,
            "registers": self.registers,
            "shared bytes": self.shared_bytes,
            "stack bytes": self.stack_bytes,
        }


def read_cubin(path: Path) -> Cubin:
    sections = read_sections(path.read_bytes())
    usage = run("cuobjdump", "--dump-resource-usage", path)
    return Cubin(
        re.findall(r"sm_\w+", path.suffixes[-2])[0],
        b"".join(data for name, data in sections if name.startswith(".text.")),
        b"".join(data for name, data in sections if re.match(r"\.nv\.constant[1-9]", name)),
        *(max(map(int, re.findall(rf"\b{k}:(\d+)", usage))) for k in ("REG", "SHARED", "STACK")),
    )


class Image:
    """A variant's fat binary."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def cubins(self) -> tuple[Cubin, ...]:
        with tempfile.TemporaryDirectory() as folder:
            run("cuobjdump", "--extract-elf", "all", self.path, cwd=Path(folder))
            return tuple(read_cubin(path) for path in sorted(Path(folder).iterdir()))

    @cached_property
    def outline(self) -> str:
        """Equal for images that may differ only in offsets, and cheaper than the disassembly."""
        return digest(*(repr((c.arch, c.figures, c.constants)) for c in self.cubins))

    @cached_property
    def listing(self) -> list[str]:
        """Each architecture's name and instructions, without addresses or encodings."""
        text = run("cuobjdump", "--dump-sass", self.path)
        found = re.findall(r"code for (sm_\w+)|/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", text)
        return [arch or instruction for arch, instruction in found]

    @cached_property
    def listing_without_offsets(self) -> list[str]:
        """Numbers the parameters in order of first use, so a field may move but not be mixed up."""
        numbers: dict[tuple[str, str], int] = {}
        arch, lines = "", []

        def renumber(match: re.Match[str]) -> str:
            return f"{match[1]}#{numbers.setdefault((arch, match[2]), len(numbers))}]"

        for line in self.listing:
            arch = line if line.startswith("sm_") else arch
            lines.append(PARAMETER.sub(renumber, line))
        return lines

    @property
    def listing_without_numbers(self) -> list[str]:
        return [re.sub(r"-?0x[0-9a-f]+", "#", line) for line in self.listing]
