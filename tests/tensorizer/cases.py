"""Small functions, each with something that the others lack."""

from tvm import te, tirx, topi
from tvm.script import tirx as T

from .checks import function_of

N = tirx.Var("n", "int64")


def half(name, *shape):
    return te.placeholder(shape, "float16", name=name)


def single(name, *shape):
    return te.placeholder(shape, "float32", name=name)


def wide(x):
    return x.astype("float32")


def product(a, b, rows, columns, depth, dtype="float32"):
    """The sum over k of `a(i, k) * b(k, j)`."""
    k = te.reduce_axis((0, depth), name="k")
    return te.compute(
        (rows, columns), lambda i, j: te.sum(a(i, k).astype(dtype) * b(k, j).astype(dtype), k), name="C"
    )


def matmul(m=40, n=24, k=48, dtype="float16", sums="float32"):
    a, b = te.placeholder((m, k), dtype, name="A"), te.placeholder((k, n), dtype, name="B")
    return function_of(a, b, product(a, b, m, n, k, sums))


def layer():
    """Symbolic rows, a transposed operand, a bias, an activation that reads twice, and a residual."""
    x, w, bias, residual = half("x", N, 40), half("w", 24, 40), single("bias", 24), half("r", N, 24)
    y = product(x, lambda k, j: w[j, k], N, 24, 40) + bias
    leaky = te.compute(y.shape, lambda i, j: te.max(y[i, j], y[i, j] * 0.5))
    return function_of(x, w, bias, residual, leaky.astype("float16") + residual)


def dequantised():
    x, words, scales = (
        half("x", 9, 64),
        te.placeholder((8, 40), "uint32", name="words"),
        half("scales", 2, 40),
    )

    def weight(k, j):
        field = (words[k // 8, j] >> (k % 8 * 2).astype("uint32")) & tirx.const(3, "uint32")
        return (field.astype("float16") - tirx.const(1, "float16")) * scales[k // 32, j]

    return function_of(x, words, scales, product(x, te.compute((64, 40), weight), 9, 40, 64))


def convolution():
    x, w, bias = half("x", 2, 6, 9, 7), half("w", 20, 3, 3, 3), single("bias", 1, 20, 1, 1)
    return function_of(
        x, w, bias, topi.nn.relu(topi.nn.group_conv2d_nchw(x, w, (2, 1), 1, 1, 2, "float32") + bias)
    )


def two_layers():
    """The first product's result is the second's operand, which is stored transposed."""
    x, w, v = half("x", 20, 16), half("w", 16, 32), half("v", 32, 8)
    hidden = topi.nn.relu(product(x, w, 20, 32, 16)).astype("float16")
    return function_of(x, w, v, topi.transpose(product(hidden, v, 20, 8, 32)))


def scaled_int8():
    a, b = (te.placeholder(shape, "int8", name=name) for name, shape in (("a", (20, 64)), ("b", (24, 64))))
    scale = single("scale", 20, 1)
    return function_of(
        a, b, scale, product(a, lambda k, j: b[j, k], 20, 24, 64, "int32").astype("float32") * scale
    )


def split_depth():
    a, b, bias = half("a", 2, 2000), half("b", 2000, 64), single("bias", 64)
    return function_of(a, b, bias, product(a, b, 2, 64, 2000) + bias)


def centred_squares():
    """Two reductions, the second of which reads the first, and a map that reads both."""
    x = single("x", N, 70)
    centred = x - topi.max(x, 1, keepdims=True)
    return function_of(x, centred + topi.sum(centred * centred, 1, keepdims=True))


def channel_sums():
    x, y = single("x", 6, 3, 50), single("y", 6, 3, 50)
    return function_of(x, y, topi.sum(x * y, (0, 2)))


def column_minima():
    x = half("x", 300, 20)
    return function_of(x, topi.min(x, 0))


def padded_pooling():
    x = single("x", 1, 3, 9, 9)
    return function_of(x, topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), "max"))


def two_moments():
    """One block with two results."""
    x, k = single("x", 5, 200), te.reduce_axis((0, 200), name="k")
    add = te.comm_reducer(
        lambda a, b: (a[0] + b[0], a[1] + b[1]), lambda *types: [tirx.const(0, t) for t in types]
    )
    sums, squares = te.compute((5,), lambda i: add((x[i, k], x[i, k] * x[i, k]), k))
    return function_of(x, squares - sums)


def beside_another_block():
    """A block that does not match lies between two that do. It uses parts of their arrays."""

    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((20, 16), "float16"),
        B: T.Buffer((16, 24), "float16"),
        D: T.Buffer((24,), "float32"),
        Y: T.Buffer((24,), "float32"),
    ):
        C = T.sblock_alloc_buffer((20, 24), "float32")
        for i, j in T.grid(20, 24):
            with T.sblock("init"):
                vi, vj = T.axis.remap("SS", [i, j])
                C[vi, vj] = 1
            for k in range(16):
                with T.sblock("update"):
                    vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                    C[vi, vj] += T.float32(A[vi, vk]) * T.float32(B[vk, vj])
        for j in range(8):
            with T.sblock("corner"):
                vj = T.axis.spatial(8, j)
                D[vj + 2] = C[5, vj + 9]
        for j, i in T.grid(24, 20):
            with T.sblock("sum"):
                vj, vi = T.axis.remap("SR", [j, i])
                with T.init():
                    Y[vj] = D[vj]
                Y[vj] += C[vi, vj]

    return main


def plain_loops():
    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((20, 3, 8), "float16"),
        B: T.Buffer((8, 3, 24), "float16"),
        C: T.Buffer((20, 24), "float32"),
    ):
        for i, j in T.grid(20, 24):
            total = T.float32(0)
            for p, q in T.grid(3, 8):
                total -= T.float32(A[i, p, q]) * T.float32(B[q, p, j]) * T.float32(2)
            C[i, j] = C[i, j] + total

    return main
