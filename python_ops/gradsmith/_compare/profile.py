"""Where the time of an accelerated call goes, by TensorFlow's profiler."""

import collections
import pathlib
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from gradsmith._compare.figures import Share
from gradsmith._compiler.frontends.tensorflow import report
from gradsmith._compiler.frontends.tensorflow.rewriting import Plan

# At this level the profiler notes cheap ops too.
_EVERY_OP = 3
_OP_EVENT = re.compile(r"([\w.>/-]+):([A-Z_]\w*)")
# As ops_cc/tf/context.h writes it.
_OUR_EVENT = re.compile(r"gradsmith .* \((\S+):(\w+)\)", re.DOTALL)
_LEAST_SHARE, _MAX_SHARES = 0.02, 8


def _events(job: Callable[[], object]) -> Iterator[tuple[str, str, float]]:
    """The name, the type and the seconds of each op that runs on the host."""
    options = tf.profiler.experimental.ProfilerOptions(_EVERY_OP, device_tracer_level=0)
    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder, options):
            job()
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        space = xplane_pb2.XSpace.FromString(path.read_bytes())
    for plane in space.planes:
        names = {i: x.name for i, x in plane.event_metadata.items()}
        ops = {i: _OP_EVENT.fullmatch(x) or _OUR_EVENT.fullmatch(x) for i, x in names.items()}
        for line in plane.lines:
            for event in line.events:
                if op := ops[event.metadata_id]:
                    yield op[1], op[2], event.duration_ps / 1e12


def _descriptions(plan: Plan) -> Iterator[tuple[str, tuple[str, str]]]:
    """For the name of each op, what it is and where it comes from."""
    parts = report.parts_of(plan)
    for number, part in enumerate((x for x in parts if x.region), 1):
        if part.region and part.region.kernel:
            yield part.region.kernel.name, (f"kernel {number}", report.span_of(part.ops))
    for part in parts:
        if part.why:
            note = f"{report.span_of(part.ops)}: left, since it {part.why.reason}".lstrip(": ")
            yield from ((op.name, (op.type, note)) for op in part.ops)


def shares(
    burst: Callable[[int], object], count: int, seconds_a_call: float, plans: Sequence[Plan]
) -> list[Share]:
    """The largest. There are none on a GPU, or while the profiler serves someone else."""
    if tf.config.get_visible_devices("GPU"):
        return []
    known = {name: x for plan in plans for name, x in _descriptions(plan)}
    seconds: dict[tuple[str, str], float] = collections.defaultdict(float)
    burst(1)
    try:
        events = list(_events(lambda: burst(count)))
    except tf.errors.AlreadyExistsError:
        return []
    for name, op_type, duration in events:
        # In a body or a branch, TensorFlow puts more scopes before an op's name.
        ends = (name[found.end() :] for found in re.finditer("^|/", name))
        seconds[next((known[x] for x in ends if x in known), (op_type, ""))] += duration / count
    seconds["the call itself", ""] = max(seconds_a_call - sum(seconds.values()), 0)
    total = sum(seconds.values())
    found = sorted((Share(x / total, *key) for key, x in seconds.items()), reverse=True)
    return [x for x in found[:_MAX_SHARES] if x.fraction >= _LEAST_SHARE]
