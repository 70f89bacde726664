"""Made-up arm64 programs and kernel modules, in which an edit moves things as a compiler's would."""

import random
import struct

_BITS, _STRINGS = 1, 3


def elf(kind, sections):
    """Each section is a name, a type, flags and its content."""
    names = b"\0" + b"".join(name + b"\0" for name, *_ in sections) + b".shstrtab\0"
    body, rows = b"", bytes(64)
    for name, section_type, flags, content in [*sections, (b".shstrtab", _STRINGS, 0, names)]:
        body += bytes(-len(body) % 8)
        at = names.index(b"\0" + name + b"\0") + 1
        rows += struct.pack("<IIQ8xQQ24x", at, section_type, flags, 64 + len(body), len(content))
        body += content
    count = len(rows) // 64
    return (
        b"\x7fELF\2\1\1"
        + struct.pack("<9xHH20xQ12xHH", kind, 183, 64 + len(body), count, count - 1)
        + body
        + rows
    )


def program(grown=()):
    """2,000 functions that call each other and load addresses. Those in `grown` have more instructions."""
    sizes = [40 + 3 * (number in grown) for number in range(2000)]
    starts = [64]
    for size in sizes:
        starts.append(starts[-1] + 4 * size)
    words = []
    for number, size in enumerate(sizes):
        choose = random.Random(number)
        for _ in range(5):
            here, callee, taken = 64 + 4 * len(words), *(starts[choose.randrange(2000)] for _ in range(2))
            register, pages = choose.randrange(29), (taken >> 12) - (here + 4 >> 12)
            words.append(0x94000000 | (callee - here >> 2) & 0x3FFFFFF)
            words.append(0x90000000 | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5 | register)
            words.append(0x91000000 | (taken & 0xFFF) << 10 | register << 5)
            words += [0xAA000000 | choose.getrandbits(21) for _ in range(5)]
        words += [0xD503201F] * (size - 40)
    pointers = random.Random(0).choices(starts, k=5000)
    frames = b"".join(
        struct.pack("<IIiI", 12, 16 * n + 4, start - (starts[-1] + 16 * n + 8), n)
        for n, start in enumerate(starts)
    )
    return elf(
        3,
        [
            (b".text", _BITS, 6, struct.pack(f"<{len(words)}I", *words)),
            (b".eh_frame", _BITS, 2, frames),
            (b".data.rel.ro", _BITS, 3, struct.pack("<5000Q", *pointers)),
        ],
    )


def module(seed, build):
    """Each build of the kernel numbers its types and names anew, and gives its symbols other checksums."""
    choose, words = random.Random(seed), []

    def number(step):
        value = choose.randrange(1, 500)
        return value + build * (value // step)

    for _ in range(100):
        members = choose.randrange(1, 9)
        words += [number(30), 4 << 24 | members, 8 * members]
        for member in range(members):
            words += [number(30), number(70), 64 * member]
    types = struct.pack(f"<HBB5I{len(words)}I", 0xEB9F, 1, 0, 24, 0, 4 * len(words), 0, 0, *words)
    symbols = choose.sample(range(100), 40)
    versions = b"".join(
        struct.pack("<Q56s", random.Random(f"{n} {build}").getrandbits(32), b"symbol%d" % n) for n in symbols
    )
    return elf(
        1,
        [
            (b".text", _BITS, 6, choose.randbytes(2000)),
            (b".BTF", _BITS, 0, types),
            (b"__versions", _BITS, 2, versions),
        ],
    )
