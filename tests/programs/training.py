"""Two training steps and a convolution, with one layer on each line."""

from tinygrad import Context, Tensor, TinyJit

first, second, x = (Tensor.ones(*shape).contiguous().realize() for shape in ((12, 20), (20, 6), (4, 12)))


@TinyJit
def step(x):
    first.grad = second.grad = None
    hidden = (x @ first).relu()  # the first layer
    out = hidden @ second  # the second layer
    out.square().sum().backward()
    return Tensor.realize(first.grad, second.grad)


with Context(NOOPT=1):
    step(x), step(x)
    pooled = Tensor.empty(2, 3, 8, 8).max_pool2d()  # a pooling layer
    pooled.conv2d(Tensor.empty(5, 3, 3, 3)).realize()
