"""Results have the same bits at any number of threads. As a script, this prints their digests."""

import hashlib
import json
import sys

import pytest
import tensorflow as tf
from support import gradients, run_python


def digest_of(tensors):
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def digest_of_a_kernel():
    """Its sums are cut in segments, and its gradient scatters."""
    import gradsmith as gs

    @gs.kernel
    def total(x, places):
        return gs.reduce_sum(gs.sin(gs.gather(x, places) * x[:, None]))

    x = tf.random.stateless_normal([5_001], (0, 0))
    places = tf.random.stateless_uniform([5_001, 301], (0, 1), 0, 5_001, tf.int32)
    return digest_of([total(x, places), *gradients(lambda x: total(x, places), [x])])


def digest_of_a_cuda_kernel():
    """Its blocks add to the same elements, in the value and in the gradient."""
    import gradsmith as gs

    kernel = gs.cuda_kernel("""__global__ void k(const float* x, float* y) {
        const int i = blockIdx.x * blockDim.x + threadIdx.x;
        atomicAdd(y + i % 777, x[i] * x[i % 1001]);
    }""")
    x, y = tf.random.stateless_normal([500_000], (0, 0), dtype=tf.float64), [0] * 777
    tensors = [kernel(x, y, 5000, 100), *gradients(lambda x: kernel(x, y, 5000, 100), [x])]
    return digest_of(tensors)


def digests(backends):
    from rows import Sample, x
    from table import TABLE, dense_sample, integers

    from gradsmith import _native

    # Large enough that each engine cuts its job in many parts.
    more = {
        "dense": [dense_sample(9_001, 67, 45, "gelu"), dense_sample(257, 787, 31, "relu")],
        "matmul": [Sample(x(301, 703), x(703, 401))],
        "multiply": [Sample(x(701, 503), x(503)), Sample(x(701, 503), x(701, 1))],
        "reduce_sum": [Sample(x(701, 1503), axis=axis) for axis in (None, 0, 1)],
        "softmax": [Sample(x(701, 503)), Sample(x(3, 200_001))],
        "scatter_add": [Sample(x(2_001, 301), integers(50, 2_001), 50)],
    }
    found = {"kernel": digest_of_a_kernel(), "CUDA kernel": digest_of_a_cuda_kernel()}
    for backend in backends:
        _native.use_backend(backend)
        for row in TABLE:
            digest = hashlib.sha256()
            for sample in row.samples + more.get(row.name, []):
                for dtype in (tf.float32, tf.float64):
                    op, inputs = sample.bind(row.op), sample.draw(dtype)
                    slopes = gradients(op, inputs) if row.differentiable else []
                    for tensor in [op(*inputs), *slopes]:
                        digest.update(tensor.numpy().tobytes())
            found[f"{row.name} on {backend}"] = digest.hexdigest()
    return found


@pytest.mark.quick_on_this_cpu
def test_same_bits_at_one_two_and_seven_threads(instruction_set):
    runs = (run_python(__file__, count, instruction_set) for count in (1, 2, 7))
    one, two, seven = (json.loads(run.stdout) for run in runs)
    assert one == two == seven


if __name__ == "__main__":
    tf.config.threading.set_intra_op_parallelism_threads(int(sys.argv[1]))
    print(json.dumps(digests(sys.argv[2:])))
