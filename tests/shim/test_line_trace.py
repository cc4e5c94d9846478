"""What the tracer counts in real steps, and that it keeps out of the script's way. No test here
rests on a time."""

import sys

import pytest

from gpuwatch_tui.sources.journal.catalog import Catalog

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="no step is traced there")

# A frame's own `f_trace` is the one place where a script can see that its step is traced.
UNTIL_TRACED = """
    optimizer, traced = torch.optim.SGD(model.parameters(), lr=0.001), 0
    while not traced:
        traced += sys._getframe().f_trace is not None
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
"""
FOR_A_WHILE = """
    optimizer = sgd()
    for _ in range(300):
        assert sys._getframe().f_trace is None
        optimizer.zero_grad()
        model(torch.ones(4)).sum().backward()
        optimizer.step()
"""


def traces(box):
    return Catalog(box.runs).open(None).ranks[0].traced_steps.items


def traced(box, source):
    box.train(source + UNTIL_TRACED)
    assert " is off" not in box.stderr
    return traces(box)[0]


def at(box, step, marker, kind="line"):
    found = [n for n in step.nodes if (n.place.line, n.kind) == (box.line(marker), kind)]
    return max(found, key=lambda node: node.runs)


def test_an_update_is_traced_as_one_through_a_schedulers_wrapper(box):
    scheduled = "    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)\n    while not"
    loss = "\n    loss = lambda: model(torch.ones(4)).sum()"
    box.train(loss + UNTIL_TRACED.replace("    while not", scheduled))
    assert [n.phase for n in traces(box)[0].nodes if n.kind == "update"] == ["optimizer"]


def test_a_loop_over_rows_has_its_runs_its_operators_and_its_module(box):
    step = traced(
        box,
        """
    class Rows(nn.Module):
        def forward(self, x):
            rows = []
            for row in x:
                rows.append(row.tanh().exp())  # independent
            state = rows[0]
            for row in rows[:50]:
                state = (state * row).tanh()  # recurrent
            for row in rows:
                row.sin().cos()  # unused
            return torch.stack(rows) + state
    model = nn.Sequential(nn.Linear(4, 8), Rows())
    def loss(): return model(torch.ones(100, 4)).sum()
    """,
    )
    independent, recurrent, unused = (
        at(box, step, f"# {name}") for name in ("independent", "recurrent", "unused")
    )
    assert (independent.runs, independent.phase) == (100, "forward")
    operators = independent.operators
    assert (operators.count, operators.sequential, operators.elements) == (200, 2, 1600)
    assert operators.backward_ns > 0
    assert (recurrent.operators.count, recurrent.operators.sequential) == (100, 100)
    assert (unused.recorded_operators, unused.operators.count) == (200, 0)
    module = step.nodes[independent.parent].module
    assert (module.name, module.type, module.instances) == ("1", "Rows", 1)
    assert (step.weights.tensors, step.weights.elements, step.is_whole) == (2, 40, True)


def test_layers_have_their_arithmetic_and_hooks_and_copies_are_told_apart(box):
    step = traced(
        box,
        """
    import copy
    table = nn.Embedding(10_000, 256).double()
    model = nn.Sequential(table, nn.Linear(256, 512).double(), nn.Linear(512, 512).double())
    def after_forward(*_):
        time.sleep(0.02)  # forward hook
    def after_backward(_):
        time.sleep(0.02)  # gradient hook
    model.register_forward_hook(after_forward)
    table.weight.register_hook(after_backward)
    def loss():
        copy.deepcopy(model)  # copy
        return model(torch.arange(200)).sum()
    """,
    )
    (linear,) = [n.module for n in step.nodes if n.module and n.module.type == "Linear"]
    assert (linear.flops, linear.instances) == (2 * 200 * (256 + 512) * 512, 2)
    assert (linear.name, linear.dtype) == ("1", "float64")
    assert step.weights.unread_elements == (10_000 - 200) * 256
    hooks = at(box, step, "# forward hook"), at(box, step, "# gradient hook")
    assert [(n.is_in_hook, n.phase) for n in hooks] == [(True, "forward"), (True, "backward")]
    assert all(node.blocked_ns > 10_000_000 for node in hooks)
    assert at(box, step, "# copy").modules_built == 4


def test_a_product_that_is_mostly_thrown_away_and_the_graphs_of_earlier_steps(box):
    step = traced(
        box,
        """
    scale, state = torch.ones(4, requires_grad=True), torch.ones(4)
    def loss():
        global state
        rows = model[0](torch.ones(400, 4))
        state = state + scale
        return (rows @ rows.T).diagonal().sum() + state.sum()  # product
    """,
    )
    assert at(box, step, "# product").operators.discarded_elements == 400 * 399
    assert step.earlier_operators.count >= 3


@pytest.mark.parametrize(
    "method", ["tracer.LineTracer._module_called", "graph.Graphs.read", "summary.Summary._record"]
)
def test_a_fault_in_the_tracer_turns_only_it_off(box, method):
    box.train(
        f"""
    from gpuwatch.probes.torch.line_trace import graph, summary, tracer
    def fail(*_): raise ZeroDivisionError("injected")
    {method} = fail
    def loss(): return model(torch.ones(4)).sum()
    {UNTIL_TRACED}
    train_on(torch.ones(4), torch.ones(1), optimizer)
    assert sys._getframe().f_trace is None and type(sys.gettrace) is type(len)
    """
    )
    assert box.stderr.count(" is off") == box.stderr.count("tracing lines is off") == 1


def test_a_custom_function_holds_the_lines_of_both_its_passes(box):
    step = traced(
        box,
        """
    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            time.sleep(0.02)  # there
            return x.clone()
        @staticmethod
        def backward(context, gradient):
            time.sleep(0.02)  # back
            return gradient
    def loss(): return Slow.apply(model(torch.ones(4))).sum()
    """,
    )
    for node in (at(box, step, "# there"), at(box, step, "# back")):
        assert step.nodes[node.parent].kind == "function" and not node.is_in_hook


def test_layers_sized_by_numpy_and_scripted_modules_are_traced(box):
    step = traced(
        box,
        """
    import numpy as np
    first = nn.Linear(np.prod([64, 8]), np.int64(512))
    model = nn.Sequential(first, torch.jit.script(nn.Linear(512, 1)))
    def loss(): return model(torch.ones(200, 512)).sum()
    """,
    )
    assert max(node.module.flops for node in step.nodes if node.module) == 2 * 200 * 512 * 512


def test_no_tensor_of_a_traced_step_is_kept_alive(box):
    box.train(
        """
    import weakref
    def look_at_caller(): sys._getframe(1).f_locals
    def main():
        optimizer, traced, batches = sgd(), 0, []
        look_at_caller()
        while traced < 2:
            traced += sys._getframe().f_trace is not None
            x = torch.ones(4)
            batches.append(weakref.ref(x))
            train_on(x, x[:1], optimizer)
        del x
        assert not any(batch() is not None for batch in batches)
    main()
    """
    )
    assert traces(box)


@pytest.mark.parametrize("taken", ["locals()", "vars()", "sys._getframe().f_locals"])
def test_a_dict_of_variables_that_the_script_has_taken_stays_as_it_was(box, taken):
    traced(
        box,
        f"""
    def loss(width=4):
        config = {taken}
        result = model(torch.ones(width)).sum()
        assert list(config) == ["width"], list(config)
        return result
    """,
    )


def test_the_scripts_modes_see_nothing_of_a_trace_and_no_random_number_is_drawn(box):
    box.train(
        """
    from torch.overrides import TorchFunctionMode
    from torch.utils._python_dispatch import TorchDispatchMode
    from gpuwatch.probes.torch.line_trace import observer
    observer._LAYERS_WORTH_JUDGING_NS = 0  # so that the CPU's speed is measured
    seen = []
    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            seen.append(function)
            return function(*arguments, **options or {})
    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            seen.append(function)
            return function(*arguments, **options or {})
    model, x = nn.Linear(8, 8), torch.ones(4, 8)
    optimizer, traced, counts, state = sgd(), 0, set(), torch.get_rng_state()
    with Functions(), Operators():
        while traced < 2:
            traced += sys._getframe().f_trace is not None
            optimizer.zero_grad()
            seen.clear()
            model(x).sum().backward()
            optimizer.step()
            counts.add(sum("mm" in str(each) or "numel" in str(each) for each in seen))
    assert len(counts) == 1 and torch.equal(state, torch.get_rng_state()), counts
    """
    )
    assert traces(box)[0].float32_flops_per_s > 0


def test_backward_passes_are_counted_however_short(box):
    step = traced(
        box,
        """
    def loss():
        for _ in range(3):
            model(torch.ones(4)).sum().backward()
        time.sleep(0.5 * traced)
        return model(torch.ones(4)).sum()
    """,
    )
    assert sum(node.runs for node in step.nodes if node.kind == "backward") == 4


def test_a_step_with_too_many_events_is_cut_short(box):
    step = traced(
        box,
        """
    def loss():
        for _ in range(150_000):
            pass
        return model(torch.ones(4)).sum()
    """,
    )
    assert not step.is_whole
    assert sum(node.events for node in step.nodes) < 210_000


def test_the_script_sees_no_tracer_and_one_that_it_sets_in_a_traced_step_stays(box):
    box.train(
        """
    def own(*_): return None
    def loss():
        assert sys.gettrace() is None
        if traced:
            sys.settrace(own)
        return model(torch.ones(4)).sum()
    """
        + UNTIL_TRACED
        + """
    assert sys.gettrace() is own and type(sys.gettrace) is type(len)
    """
    )
    assert not traces(box)


def test_a_child_that_is_forked_in_a_traced_step_is_not_traced(box):
    traced(
        box,
        """
    from sys import gettrace
    def loss():
        if traced:
            if (child := os.fork()) == 0:
                os._exit(int(gettrace() is not None))
            assert os.waitpid(child, 0)[1] == 0
        return model(torch.ones(4)).sum()
    """,
    )


def test_an_exception_in_a_traced_step_is_the_scripts_own(box):
    box.train(
        """
    def loss():
        return model(torch.ones(5 if traced else 4)).sum()
    """
        + UNTIL_TRACED,
        code=1,
    )
    assert "cannot be multiplied" in box.stderr
    assert "line_trace" not in box.stderr


@pytest.mark.system
@pytest.mark.parametrize(
    "call", ["torch.compile(model, backend=backend)(x)", "compiled(x)", "torch.jit.trace(model, x)"]
)
def test_a_traced_step_in_which_the_model_is_recorded_is_given_up(box, call):
    box.train(
        f"""
    graphs, x = [], torch.ones(4)
    def backend(graph, _): graphs.append(graph); return graph
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    def loss():
        if traced:
            {call}
            assert sys._getframe().f_trace is None and len(graphs) == ("jit" not in "{call}")
        return model(x).sum()
    {UNTIL_TRACED}"""
    )
    assert not traces(box) and "Warning" not in box.stderr.replace("DeprecationWarning", "")


@pytest.mark.parametrize(
    "setting",
    [
        "sys.settrace(lambda *_: None)",
        "sys.setprofile(lambda *_: None)",
        "model = torch.compile(model, backend='eager')",
    ],
)
def test_no_step_is_traced_beside_another_tracer_or_the_compiler(box, setting):
    box.train(f"\n    {setting}{FOR_A_WHILE}")
    assert not traces(box)


def test_a_custom_function_may_keep_a_name_on_its_context(box):
    traced(
        box,
        """
    class Named(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x): ctx.name = "mine"; return x * 2
        @staticmethod
        def backward(ctx, gradient): return gradient * 2
    def loss(): return Named.apply(model(torch.ones(4))).sum()
    """,
    )
