import re

from text import assert_text, call, graph, program

from gradsmith._compiler.codegen import launch_plan, nest_plan
from gradsmith._compiler.codegen.executable import COLD, Plan, SplitSource
from gradsmith._compiler.codegen.threads.plain import plain_source
from gradsmith._compiler.codegen.threads.windows import neighbours
from gradsmith._compiler.loops.launch import Launch
from gradsmith._compiler.schedule import costs

XY = "const float* x, float* y, int n"
EXP = "def kernel(x: float32[n]): return Exp(x)"


def function_in(source):
    return re.search(r"^(GS_NEST|GS_KERNEL|__global__).*?^}", source, re.M | re.S)[0]


def unhashed(text):
    return re.sub(r"nest_\w{20}", "nest", text)


def centred(times):
    steps = "; x = Sin(Subtract(x, ReduceMax(x, axes=(0,))))" * times
    return graph(f"def kernel(x: float32[n], y: float32[m]): y = Exp(y){steps}; return x, y")


def test_equal_nests_share_one_function():
    found = nest_plan.executable(centred(40), [True] * 2, cuda=False)
    functions = re.findall(r"nest function=(\w+)", found.plan)
    assert len(functions) > 40 and found.source.count("GS_NEST") == len(set(functions)) < 20


def test_kernels_that_differ_in_long_lengths_have_the_same_function():
    def names(width, dtype="float32", unused=""):
        known = f"Reshape(x, start=1, count=1, lengths=({width},))"
        text = f"def kernel({unused}x: {dtype}[n, {width}]): return Add({known}, x[:, :1])"
        return set(
            SplitSource.of(nest_plan.executable(graph(text), [True], cuda=False).source).functions
        )

    assert names(96) == names(128, unused="y: float32[m], ")
    assert names(96, "float64") != names(96) != names(32)


def test_each_unit_has_the_head_and_some_of_the_nests():
    source = nest_plan.executable(centred(3), [True] * 2, cuda=False).source
    nests = SplitSource.of(source)
    names = list(nests.functions)
    assert nests.source(names) == source and len(nests.units(names, len(source))) == 1
    first, second = nests.units(names, len(source) * 2 // 3)
    assert sorted(first + second) == sorted(names)
    head, units = source[: source.index("GS_NEST")], map(nests.source, (first, second))
    assert all(x.startswith(head) and x.count("{") == x.count("}") for x in units)


def test_cold_nests_have_units_of_their_own(monkeypatch):
    monkeypatch.setattr(costs, "ALWAYS_HOT", 0)
    found = graph(
        "def kernel(x: float32[n, k], y: float32[m]): return ReduceSum(Exp(x), axes=(1,)), Sin(y)"
    )
    nests = SplitSource.of(nest_plan.executable(found, [True] * 2, cuda=False).source)
    hot, cold = map(nests.source, nests.units(nests.functions, 10**6))
    assert "Exp::" in hot and COLD not in hot and "call<Sin>" in cold and COLD in cold


def test_a_nest_for_the_cpu():
    found = nest_plan.executable(graph(EXP), [True], cuda=False).source
    expected = """
        GS_NEST(nest) {
          [[maybe_unused]] const int64_t n0 = frame.lengths[0];
          auto* __restrict__ in0 = static_cast<const float*>(frame.buffers[0]);
          auto* __restrict__ out0 = static_cast<float*>(frame.buffers[1]);
          [[maybe_unused]] InterruptPoll poll(frame.watch);
          const int64_t first = segment * frame.segment_length;
          const int64_t last = lesser(n0, first + frame.segment_length);
          for (int64_t i0 = first; i0 < last; i0 += kLanes<T>) {
            const int count = lesser(kLanes<T>, last - i0);
            const Real v1 = load<Real>(in0, Run<T>{i0, 1, count});
            const Real v2 = Exp::value(v1);
            store(out0, Run<T>{i0, 1, count}, v2);
          }
        }
    """
    assert_text(unhashed(function_in(found)), expected)


def test_whole_records_are_moved_together():
    source = graph(
        "def kernel(x: float32[n, 3], y: float32[n, 3]): return Add(x[:, ::-1], y[:, 1:2])"
    )
    found = nest_plan.executable(source, [True], cuda=False).source
    assert [found.count(call) for call in ("load_records(", "load<Real>(", "store_records(")] == [
        1,
        1,
        1,
    ]


def test_a_nest_for_a_gpu():
    found = nest_plan.executable(graph(EXP), [True], cuda=True).source
    expected = """
        GS_NEST(nest) {
          auto* __restrict__ in0 = static_cast<const float*>(frame.buffers[0]);
          auto* __restrict__ out0 = static_cast<float*>(frame.buffers[1]);
          const Team team(1);
          for_each_work<Neighbours::kItems>(frame, team, [&](Work work) {
            [[maybe_unused]] const int64_t item = work.item, segment = work.segment;
            const int64_t i0 = item;
            const Real v1 = load<Real>(in0, i0);
            const Real v2 = Exp::value(v1);
            store(out0, i0, v2);
          });
        }
    """
    assert_text(unhashed(function_in(found)), expected)


def test_the_plan_of_nests():
    source = graph("def kernel(x: float16[n, 3]): return Divide(x, ReduceMax(x, axes=(0,))), x")
    expected = """
        plan version=2 kind=nests checks_indices=false
        length least=0 most=9223372036854775807
        input type=float32 shape=n0,3
        output type=float32 shape=n0,3 wanted=true
        output type=float32 shape=0 wanted=false
        temporary type=float32 shape=1,3 slot=0
        nest function=nest lengths=n0 grid="" sweep=n0 inner="" cost=36 lanes=sweep max_segment_length=0 buffers=0,3 uses=plain,max
        nest function=nest lengths=n0 grid="" sweep=n0 inner="" cost=90 lanes=sweep max_segment_length=0 buffers=3,0,1 uses=plain,plain,plain
    """
    assert_text(unhashed(nest_plan.executable(source, [True, False], cuda=False).plan), expected)


def test_lengths_that_follow_from_others_are_relations():
    source = graph("def kernel(x: float32[n]): return Subtract(x[2:], x[:-2]), x[::2]")
    plan = nest_plan.executable(source, [True, True], cuda=False).plan
    expected = """
        length least=3 most=9223372036854775807
        relation kind=sum result=n1 terms=n0,0 divisors=1 offset=-2
        relation kind=sum result=n2 terms=n0,1 divisors=2 offset=0
    """
    assert_text("\n".join(re.findall("^(?:length least=[1-9]|relation).*", plan, re.M)), expected)


def test_the_plan_of_a_launch():
    source = call(XY, "__shared__ float s[8]; s[n] = x[0]; __syncthreads(); atomicAdd(y, s[0]);")
    expected = """
        plan version=2 kind=launch sizes_input=3 flat=false,true,true,false,true,true tape=false barriers=true loops=false serial=false scatters=true local_bytes=0
        input type=float32 like=0
        input type=float32 like=1
        input type=int64
        input type=int64 like=3
        output type=float32 like=1 wanted=true
        buffer type=float32 like=0 source=0 use=read
        buffer type=float32 like=1 source=1 output=0 use=summed
        buffer type=int64 like=2 source=2 use=read
        shared element_size=4 length=8 unit=0
        site text="the argument n is {index}, which is no int"
        site text="line 1 reads x[{index}]"
        site text="line 1 writes s[{index}]"
        site text="line 1 reads s[{index}]"
        site text="line 1 adds to y[{index}]"
    """
    assert_text(launch_plan.executable(source, [True], cuda=False).plan, expected)


def test_text_in_a_plan_stays_text():
    plan = Plan("launch")
    plan.add("site", text='a "b" c=\\')
    assert plan.text.splitlines()[1] == r'site text="a \"b\" c=\\"'


def test_threads_on_a_gpu_check_each_access():
    found = launch_plan.executable(call("const float* x, float* y", "y[1] = x[0];"), [True], True)
    expected = """
        GS_KERNEL(kernel, launch) {
          const int64_t size0 = launch.sizes[0];
          const float* const v_x = buffer<const float>(launch, 0);
          const int64_t size1 = launch.sizes[1];
          float* const v_y = buffer<float>(launch, 1);
          const Extent gridDim = launch.grid, blockIdx = place_of_block(launch, block);
          GS_CHECK(0, size0, 0);
          float v_x_value = v_x[0];
          GS_CHECK(1, size1, 1);
          v_y[1] = v_x_value;
          return true;
        }
    """
    assert_text(function_in(found.source), expected)


def test_gangs_run_from_barrier_to_barrier_under_a_mask():
    source = call(XY, "if (threadIdx.x < n) y[threadIdx.x] = 1; __syncthreads(); y[0] = 2;")
    found = launch_plan.executable(source, [True], cuda=False).source
    assert (found.count("GS_EACH_GANG"), found.count("any(")) == (2, 1)


def test_a_gradient_to_read():
    source = call(XY, "y[threadIdx.x] = x[threadIdx.x] * x[n];").gradient([0], [0])
    expected = """
        __global__ void k_gradient(const float* x, float* d_x, const float* y, float* d_y, int n) {
          float x_value = x[threadIdx.x];
          float x_value_2 = x[n];
          float d_y_value = take(&d_y[threadIdx.x]);
          float d_x_value = up(d_y_value, x_value_2);
          float d_x_value_2 = up(d_y_value, x_value);
          atomicAdd(&d_x[n], d_x_value_2);
          atomicAdd(&d_x[threadIdx.x], d_x_value);
        }
    """
    assert_text(function_in(plain_source(Launch.of(source, [True]), "k")), expected)


def test_windows():
    body = program(XY + ", const float* mask", "*y = x[3 * n] + x[3 * n + 1] + mask[n];").body
    assert [(array.name, len(group)) for array, group in neighbours(body)] == [("x", 2)]
