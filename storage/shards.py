"""WebDataset tars: writing members while noting their byte ranges, and reading them back by range."""

import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

from xxhash import xxh3_64_intdigest as checksum

from .errors import DamagedError, UserError
from .location import Location

BLOCK = tarfile.BLOCKSIZE
READ_SIZE = 16 << 20  # neighbouring ranges merge into requests of about this size
READ_GAP = 256 << 10  # skipping this many bytes is cheaper than another request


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
        info = tarfile.TarInfo(member)
        info.size = len(data)
        padding = -len(data) % BLOCK
        self._sink.writelines((info.tobuf(tarfile.USTAR_FORMAT), data, bytes(padding)))
        offset = self.size + BLOCK
        self.size = offset + len(data) + padding
        return Span(self.name, offset, len(data), checksum(data))

    def finish(self) -> None:
        self.size += self._sink.write(bytes(2 * BLOCK))


@contextmanager
def write_shard(root: Location, name: str) -> Iterator[ShardWriter]:
    with (root / name).writing() as path, path.open("wb", buffering=1 << 20) as sink:
        writer = ShardWriter(name, sink)
        yield writer
        writer.finish()


def locate(root: Location, file: str) -> Location:
    return Location(file) if file.startswith("/") or "://" in file else root / file


def read_spans(root: Location, spans: Sequence[Span]) -> Iterator[bytes]:
    """The bytes of each span, in order and verified. Spans that follow each other in a file share a request."""
    for run in _runs(spans):
        file, start = locate(root, run[0].file), run[0].offset
        try:
            block = file.read_range(start, run[-1].offset + run[-1].size - start)
        except FileNotFoundError as error:
            raise UserError(f"{file} is missing, and {root} needs it. Put it back.") from error
        for span in run:
            data = block[span.offset - start : span.offset - start + span.size]
            if len(data) < span.size:
                raise DamagedError(f"{file} is cut short before byte {span.offset + span.size}")
            if span.checksum is not None and checksum(data) != span.checksum:
                raise DamagedError(f"{file} fails its checksum at byte {span.offset}")
            yield data


def _runs(spans: Sequence[Span]) -> Iterator[list[Span]]:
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
