"""Ctrl-C, in a process of its own that can take a real signal."""

import json

from support import run_python

PROGRAM = '''
import faulthandler, json, os, signal, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import tensorflow as tf, gradsmith as gs

delays = {}

def interrupted(name, work, expected=KeyboardInterrupt, is_due=lambda: True):
    sent = []
    def press():
        while not is_due():
            time.sleep(0.01)
        time.sleep(0.3)
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)
    threading.Thread(target=press, daemon=True).start()
    try:
        work()
    except expected:
        delays[name] = time.monotonic() - sent[0]

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.alarm(600)  # None of the work below would end by itself.

@gs.kernel
def pairs(x):
    return gs.reduce_sum(gs.sin(x[:, None] * x), 1)

spin = gs.cuda_kernel("""__global__ void spin(float* y, int stuck) {
  while (blockIdx.x == stuck && y[0] == 0) y[1] = y[1] * 0.5f + 1;
  atomicAdd(y + 2, 1.0f);
}""")
small, large = tf.ones(20), tf.random.normal([10_000_000])
expected = pairs(small), spin(tf.zeros(3), -1, 64, 1)
interrupted("formula", lambda: pairs(large))
for stuck in (0, 1, 63):  # So that the caller, or else its helper, is the one that is stuck.
    interrupted(f"block {stuck}", lambda: spin(tf.zeros(3), stuck, 64, 1))
for name, rank in (("items", None), ("system", 0)):  # In one nest, and repeated by the host.
    @gs.kernel
    def endless(x, limit):
        is_below = lambda x: (x if rank is None else gs.reduce_max(x)) < limit
        return gs.while_loop(is_below, gs.sin, [x])
    endless(tf.ones(100_000), 0.0)
    interrupted(name, lambda: endless(tf.ones(100_000), 2.0))
stepping = gs.accelerate(lambda x, limit: endless(x, limit))
for _ in range(3):
    stepping(tf.ones(100_000), tf.constant(0.0))
interrupted("accelerated", lambda: stepping(tf.ones(100_000), tf.constant(2.0)))
position, steps = tf.Variable(tf.ones(1000)), tf.Variable(0)
def repeated(step):
    body = lambda i, x: (i + 1, step(x))
    return gs.accelerate(lambda count: tf.while_loop(lambda i, _: i < count, body, (0, small)))
training = repeated(lambda x: [position.assign(tf.sin(position)), steps.assign_add(1), x][-1])
chain = repeated(lambda x: tf.math.zeta(tf.sin(x) ** 2 + 2, 1.0))  # TensorFlow's, around a kernel.
training(tf.constant(2)), chain(tf.constant(2))
interrupted("training", lambda: training(tf.constant(2**31 - 1)))
assert steps.numpy() == 2
faulthandler.register(signal.SIGINT, file=open(os.devnull, "w"), chain=True)
is_done = threading.Event()
@gs.accelerate
def aside(x):
    return tf.cumsum(tf.sin(x) * x + 1)
def work_aside():
    while not is_done.is_set():
        aside(tf.ones(5000))
aside(tf.ones(5000))
with ThreadPoolExecutor() as pool:
    bystander = pool.submit(work_aside)
    interrupted("chain", lambda: chain(tf.constant(2**31 - 1)))
    is_done.set(), bystander.result()
faulthandler.unregister(signal.SIGINT)
interrupted("source", lambda: gs.cuda_kernel(
    "#define A0\\n" + "".join(f"#define A{i + 1} A{i} A{i}\\n" for i in range(60)) + "A60"
))

os.environ["CXX"] = "sh -c 'touch started; exec sleep 600'"
fresh = gs.kernel(lambda x: x * (os.getpid() + 0.5))
interrupted("compile", lambda: fresh(small), is_due=lambda: os.path.exists("started"))
os.remove("started")
also_fresh = gs.accelerate(lambda x: tf.sin(x) * (os.getpid() + 0.5))
interrupted("first call", lambda: also_fresh(small), is_due=lambda: os.path.exists("started"))
del os.environ["CXX"]

def stop(*_):
    raise TimeoutError
signal.signal(signal.SIGINT, stop)
interrupted("own handler", lambda: pairs(large), TimeoutError)

assert fresh(small)[0] == os.getpid() + 0.5
assert all(pairs(small) == expected[0]) and all(spin(tf.zeros(3), -1, 64, 1) == expected[1])
assert gs.cuda_kernel("__global__ void k(float* y) { *y = 1; }").__name__ == "k"
print(json.dumps(delays))
'''


def test_ctrl_c_stops_kernels_and_compiles(tmp_path):
    """That each one ends is the test, since none would by itself."""
    delays = json.loads(run_python("-c", PROGRAM, cwd=tmp_path).stdout)
    blocks = ["block 0", "block 1", "block 63"]
    assert list(delays) == [
        "formula",
        *blocks,
        "items",
        "system",
        "accelerated",
        "training",
        "chain",
        "source",
        "compile",
        "first call",
        "own handler",
    ]


NESTED_CHOICES = """
import signal
import tensorflow as tf, gradsmith as gs

tf.config.threading.set_inter_op_parallelism_threads(1)
signal.alarm(300)
v = tf.Variable(0.0)

@gs.accelerate
def step(x):
    inner = lambda: tf.cond(x > 0, lambda: v.assign_add(x), lambda: v.assign_sub(x))
    return tf.cond(x > 5, lambda: v.assign(x), inner)

print([float(step(tf.constant(1.0))) for _ in range(3)])
"""


def test_choices_never_wait_for_a_thread_of_the_pool():
    assert run_python("-c", NESTED_CHOICES).stdout.strip() == "[1.0, 2.0, 3.0]"
