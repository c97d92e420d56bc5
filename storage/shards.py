"""WebDataset tars: writing members while noting their byte ranges, and reading them back by range."""

import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

from xxhash import xxh3_64_intdigest as checksum

from .ahead import REMOTE_THREADS, map_ahead
from .errors import DamagedError
from .location import Location

BLOCK = tarfile.BLOCKSIZE
READ_SIZE = 16 << 20  # neighbouring ranges merge into requests of about this size
BYTES_AHEAD = 64 << 20
READ_GAP = 256 << 10  # skipping this many bytes is cheaper than another request
_BLANK = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)
_BLANK_SUM = int(_BLANK[148:154], 8) - sum(_BLANK[124:135])


class Span(NamedTuple):
    """Where one part of a sample lies."""

    file: str  # relative to the data set, or absolute where the bytes belong to another
    offset: int
    size: int
    checksum: int | None  # XXH3-64; unknown for a loose file that has not been read yet


class ShardWriter:
    def __init__(self, name: str, sink: BinaryIO) -> None:
        self.name = name
        self.size = 0
        self._sink = sink

    def add(self, member: str, data: bytes) -> Span:
        padding = -len(data) % BLOCK
        self._sink.writelines((_header(member, len(data)), data, bytes(padding)))
        offset = self.size + BLOCK
        self.size = offset + len(data) + padding
        return Span(self.name, offset, len(data), checksum(data))

    def finish(self) -> None:
        self.size += self._sink.write(bytes(2 * BLOCK))


def _header(member: str, size: int) -> bytes:
    """A ustar header: tarfile's, with the name, size and sum filled in. `TarInfo.tobuf` redoes every field."""
    name, octal_size = member.encode(), b"%011o" % size
    total = _BLANK_SUM + sum(name) + sum(octal_size)
    return b"%b%b%b%b%06o%b" % (
        name.ljust(100, b"\0"),
        _BLANK[100:124],
        octal_size,
        _BLANK[135:148],
        total,
        _BLANK[154:],
    )


@contextmanager
def write_shard(root: Location, name: str) -> Iterator[ShardWriter]:
    with (root / name).writing() as path, path.open("wb", buffering=1 << 18) as sink:
        writer = ShardWriter(name, sink)
        yield writer
        writer.finish()


def shard_file(number: int) -> str:
    return f"shards/{number:06d}.tar"


def default_shard_size(images: int) -> int:
    """Up to 1,000 images, and fewer where that lets several workers share a small data set."""
    return min(1000, max(32, -(-images // 16)))


def locate(root: Location, file: str) -> Location:
    return Location(file) if file.startswith("/") or "://" in file else root / file


def read_spans(root: Location, spans: Sequence[Span]) -> Iterator[bytes]:
    """The bytes of each span, in order and verified. Spans that follow each other in a file share a request."""
    runs = list(merged(spans))

    def fetch(run: list[Span]) -> bytes:
        file = locate(root, run[0].file)
        try:
            return file.read_range(run[0].offset, run[-1].offset + run[-1].size - run[0].offset)
        except FileNotFoundError as error:
            raise DamagedError(f"{file} is missing") from error

    threads = 0
    if len(runs) > 1 and not locate(root, spans[0].file).is_local:
        mean_size = sum(span.size for span in spans) // len(runs)
        threads = max(1, min(REMOTE_THREADS, BYTES_AHEAD // (mean_size + 1)))
    for run, block in zip(runs, map_ahead(fetch, runs, threads), strict=True):
        file, start = locate(root, run[0].file), run[0].offset
        for span in run:
            data = block[span.offset - start : span.offset - start + span.size]
            if len(data) < span.size:
                raise DamagedError(f"{file} is cut short before byte {span.offset + span.size}")
            if span.checksum is not None and checksum(data) != span.checksum:
                raise DamagedError(f"{file} fails its checksum at byte {span.offset}")
            yield data


def merged(spans: Sequence[Span]) -> Iterator[list[Span]]:
    """The spans, grouped into requests."""
    run: list[Span] = []
    for span in spans:
        if run and not (
            span.file == run[0].file
            and 0 <= span.offset - run[-1].offset - run[-1].size <= READ_GAP
            and span.offset - run[0].offset < READ_SIZE
        ):
            yield run
            run = []
        run.append(span)
    if run:
        yield run
