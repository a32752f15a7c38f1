"""A large table that is made once, and a small step that reads it."""

from tinygrad import Tensor

table = (Tensor.empty(2048, 1) * Tensor.empty(32)).sin().realize()
for _ in range(4):
    (Tensor.empty(8, 32) @ table[:32]).realize()
