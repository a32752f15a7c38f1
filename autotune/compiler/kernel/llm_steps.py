"""The kernels that `tinygrad.llm` runs on a GGUF file. Only the file's header is read, and nothing is run."""

from __future__ import annotations

import contextlib
import io
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tinygrad import Tensor, dtypes
from tinygrad.helpers import Context
from tinygrad.uop.ops import UOp

from autotune.compiler import llm_app
from autotune.compiler.kernel import capture
from autotune.errors import AutotuneError, one_line
from autotune.model.workload import Sighting

CHUNK = 32  # the tokens of a prompt that the app takes in one step


@dataclass(frozen=True)
class Steps:
    once: list[Sighting]  # what only the model's first step runs
    prompt: list[Sighting]  # for CHUNK tokens
    decoding: list[Sighting]  # for one token


def steps(
    path: Path, max_context: int, position: int, on_step: Callable[[list[Sighting]], None] = lambda seen: None
) -> Steps:
    """`position` is how many tokens have come before. Raises AutotuneError for a file that the app cannot run."""
    llm_app.make_importable()
    with Context(TRACEMETA=0, JIT=0), contextlib.ExitStack() as undo:
        capture.patch(undo, Tensor, "item", lambda tensor: 0)
        model, types, file_bytes = _load(path, max_context, undo)
        if model.max_context < 4:
            raise AutotuneError(f"a context of {model.max_context} tokens is too short for a prompt and a reply")
        try:
            found = _schedule(model, types, on_step)
        except Exception as error:
            raise AutotuneError(f"tinygrad.llm cannot run the model in {path} ({one_line(error)})") from None
    tokens = min(CHUNK, model.max_context)
    values = {
        "start_pos": min(position, model.max_context - tokens),
        "toks": 1 if model.has_recurrent_block else tokens,
    }

    def placed(each: Sighting, times: int = 1) -> Sighting:
        weights = each.weights._replace(step_bytes=file_bytes)
        return replace(
            each, calls=each.calls * times, values={name: values[name] for name in each.values}, weights=weights
        )

    first, decoding, prompt = found
    steady = {each.data for each in (*prompt, *decoding)}
    once = [placed(each) for each in first if each.data not in steady]
    return Steps(once, [placed(each, tokens // values["toks"]) for each in prompt], list(map(placed, decoding)))


def _schedule(model: Any, types: dict[str, int], on_step: Callable[[list[Sighting]], None]) -> list[list[Sighting]]:
    """The first step, one of decoding, and a later prompt. Blocks that are stored alike are scheduled only once."""
    alike: dict[object, list[Any]] = {}
    has_views = _has_views()  # without them, a kernel holds its weights' place in the file
    for at, block in enumerate(model.blk):
        stored = {
            (name.removeprefix(f"blk.{at}."), kind) for name, kind in types.items() if name.startswith(f"blk.{at}.")
        }
        alike.setdefault((type(block), frozenset(stored)) if has_views else at, []).append(block)
    model.blk = [_Repeated(blocks[0], len(blocks)) for blocks in alike.values()]
    reply, found = model.generate([0]), []
    for step in (reply, reply, model.generate([1])):
        with capture.dry_run() as seen:
            next(step)
        on_step(seen)
        repeats = sum((block.repeats for block in model.blk), Counter[bytes]())
        found.append([replace(each, calls=each.calls + repeats.pop(each.data, 0)) for each in seen])
    return found


def _has_views() -> bool:
    with capture.dry_run() as seen:
        Tensor.empty(64, dtype=dtypes.uint8).realize()[32:].contiguous().realize()
    return not seen


class _Repeated:
    """Stands in the model for several blocks, and runs one."""

    def __init__(self, block: Any, count: int) -> None:
        self._block, self._count = block, count
        self.repeats = Counter[bytes]()  # the calls that the others would add to the last step

    def __call__(self, x: Tensor, start_pos: UOp) -> Tensor:
        output = self._block(x, start_pos)
        if self._count > 1:
            before, after = (
                Counter({s.data: s.calls for s in capture.of_tensors([t.contiguous()])}) for t in (x, output)
            )
            self.repeats = Counter({data: calls * (self._count - 1) for data, calls in (after - before).items()})
        return output

    def _reusable_prefix_len(self, prefix: int, cached: int) -> int:
        return 0


def _load(path: Path, max_context: int, undo: contextlib.ExitStack) -> tuple[Any, dict[str, int], int]:
    """The model, each tensor's type, and the bytes of the file or of its parts."""
    from tinygrad.llm import gguf
    from tinygrad.llm import model as app

    parse, unpack, files, kinds = gguf._gguf_parse, gguf.ggml_data_to_tensor, list[Path](), list[int]()
    types: dict[str, int] = {}
    architecture = None

    def unpack_checked(rest_of_file: Tensor, count: int, kind: int) -> Tensor:
        if kind not in (*gguf._GGML_NATIVE, *gguf._GGML_QUANT):
            raise AutotuneError(f"{files[-1]} holds weights of GGML type {kind}, which tinygrad.llm cannot unpack")
        weights, size = gguf._GGML_QUANT.get(kind) or (1, gguf._GGML_NATIVE[kind].itemsize)
        if count // weights * size > rest_of_file.numel():
            raise AutotuneError(f"{files[-1]} is cut short: it ends before its weights do; download it again")
        kinds.append(kind)
        return unpack(rest_of_file, count, kind)

    def parse_header(file: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
        nonlocal architecture
        files.append(file)
        kinds.clear()
        with _reading_a_header(file):
            settings, tensors = parse(Tensor.empty(file.stat().st_size, dtype=dtypes.uint8))
        types.update(zip(tensors, kinds))
        architecture = settings.get("general.architecture", architecture)
        return settings, tensors

    def load(first: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
        settings, tensors = parse_header(first)
        for part in gguf._gguf_split_paths(first, settings)[1:]:
            tensors |= parse_header(part)[1]
        return settings, tensors

    capture.patch(undo, gguf, "TensorIO", lambda tensor: undo.enter_context(io.FileIO(files[-1])))
    capture.patch(undo, gguf, "ggml_data_to_tensor", unpack_checked)
    capture.patch(undo, app, "gguf_load", load)
    try:
        with capture.dry_run():
            model, _ = app.Transformer.from_gguf(path, max_context)
    except AutotuneError:
        raise
    except Exception as error:
        lack = f"it has no {error.args[0]}" if isinstance(error, KeyError) else one_line(error)
        raise AutotuneError(
            f"tinygrad.llm cannot load {path}, whose architecture is {architecture!r}: {lack}"
        ) from None
    return model, types, sum(file.stat().st_size for file in files)


@contextlib.contextmanager
def _reading_a_header(file: Path) -> Iterator[None]:
    try:
        with file.open("rb") as opened:
            if opened.read(4) != b"GGUF":
                raise AutotuneError(f"{file} is not a GGUF file")
        yield
    except AutotuneError:
        raise
    except OSError as error:
        raise AutotuneError(f"cannot read {file}: {error.strerror}") from None
    except Exception as error:
        raise AutotuneError(
            f"the header of {file} is cut short, damaged or of another version ({one_line(error)})"
        ) from None
