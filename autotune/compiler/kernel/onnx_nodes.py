"""The name of the ONNX node that tinygrad's runner is working on. The runner itself drops the names as it loads."""

from __future__ import annotations

import functools
import sys
from types import FrameType
from typing import Any

_MODULE = "tinygrad.nn.onnx"  # it is slow to import, so that is left to the program
_names: dict[tuple[str, ...], str] = {}  # by a node's outputs


def name_in(frame: FrameType) -> str:
    """It is "" unless the frame is the runner's, inside a node. One with no name goes by its op and its output."""
    if frame.f_globals.get("__name__") != _MODULE:
        return ""
    _watch_the_parser()  # it reads its file through tensors, so this comes before the first node
    if frame.f_code.co_qualname != "OnnxRunner.__call__" or not (node := frame.f_locals.get("node")):
        return ""
    return _names.get(node.outputs) or " ".join([node.op, *node.outputs[:1]])


@functools.cache
def _watch_the_parser() -> None:
    parser = sys.modules[_MODULE].OnnxPBParser
    if parse := getattr(parser, "_parse_NodeProto", None):

        def parse_and_note(self: object) -> dict[str, Any]:
            node = parse(self)
            _names[tuple(node["output"])] = node.get("name", "")
            return node

        parser._parse_NodeProto = parse_and_note
