"""What a stack is found to be doing, with no help from the names in it."""

import sys
import textwrap
import threading
from types import SimpleNamespace

import pytest

from gpuwatch.probes.guard import guarded
from gpuwatch.sampling.stacks.capture import stack_of
from gpuwatch.sampling.stacks.feeding import Relation, relation
from gpuwatch.sampling.stacks.sites import locate

LOOPS = {
    Relation.FEEDS: [
        "x = here()\nmodel(x)",
        "model(here())",
        "a = here()\nb, c = [a], 1\nloss = model(\n    b,\n)",
        "loss = model(x)\nx, y = here(), 1\nstr(loss)",
        "rows = []\nfor _ in range(2): rows.append(here())\nmodel(rows)",
        "state.batch = here()\nmodel(state.batch)",
        "x = {}\nx['image'] = here()\nmodel(**x)",
        "if step == 1:\n    x = here()\nmodel(x)",
        "for x in (here() for _ in range(2)): model(x)",
    ],
    Relation.ALWAYS_PRECEDES: ["here()\nmodel(x)", "get_batch = here()\nmodel(x)"],
    Relation.UNRELATED: [
        "model(x)\nhere()",
        "model(x)\nnext_batch = here()",
        "if step == 1:\n    here()\nmodel(x)",
        "here(loss)\nloss = model(x)",
        "loss = model(x)\nx = here(loss)",
        "here(model(x))",
    ],
}


@pytest.mark.parametrize("in_a_function", [False, True])
@pytest.mark.parametrize(("body", "expected"), [(b, r) for r in LOOPS for b in LOOPS[r]])
def test_a_fetch_is_what_the_model_is_given(body, expected, in_a_function):
    stacks = {}
    names = {
        "here": lambda *_: stacks.update(here=stack_of(threading.get_ident())),
        "model": lambda *_, **__: stacks.update(model=stack_of(threading.get_ident())),
        "state": type("State", (), {}),
    }
    source = "x = loss = 0\nfor step in range(2):\n" + textwrap.indent(body, "    ")
    if in_a_function:
        source = f"def train():\n{textwrap.indent(source, '    ')}\ntrain()"
    exec(source, names)
    assert relation(stacks["here"], stacks["model"]) is expected


def test_a_role_comes_from_torchs_own_code_and_not_from_a_name(box):
    box.train("""
        from gpuwatch.sampling.stacks import sites
        from gpuwatch.sampling.stacks.capture import stack_of
        def during(action, event, name):
            found = []
            def look(frame, happened, callee):
                called = callee.__name__ if happened == "c_call" else frame.f_code.co_name
                if (happened, called) == (event, name):
                    found.append(stack_of(threading.get_ident())[3:])
            sys.setprofile(look)
            action()
            sys.setprofile(None)
            site = sites.locate(found[0])
            return site.role, site.launches, site.without_torch
        import numpy
        from time import sleep as forward
        def zero_grad(): pass
        def load_batch(): pass
        optimizer, value = sgd(), torch.ones(1)
        assert during(optimizer.zero_grad, "call", "zero_grad") == ("upkeep", True, False)
        assert during(zero_grad, "call", "zero_grad") == ("", False, False)
        assert during(load_batch, "call", "load_batch") == ("", False, False)
        assert during(lambda: value.item(), "c_call", "item") == ("sync", True, False)
        assert during(lambda: forward(0), "c_call", "sleep") == ("", False, True)
        assert during(lambda: numpy.zeros(1), "c_call", "zeros") == ("", False, True)
        assert during(lambda: model(torch.ones(4)), "c_call", "linear") == ("model", True, False)
        assert during(lambda: list(DataLoader(rows(1))), "call", "__getitem__")[0] == "fetch"
    """)  # fmt: skip


WRAPPING_LIBRARY = """
import contextlib, functools

def decorated(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

class Wrapped:
    def __init__(self, function):
        self.function = function
    def __call__(self, *args):
        return self._run(*args)
    def _run(self, *args):
        return self.function(*args)

@contextlib.contextmanager
def managed():
    yield

def work(*args):
    return _work(*args)

def _work(look):
    look()

layered = decorated(Wrapped(managed()(functools.partial(functools.lru_cache(0)(work)))))
"""


def test_a_call_is_named_as_it_was_written_through_wrappers_of_any_kind(box):
    (box.folder / "site-packages").mkdir()
    box.write(WRAPPING_LIBRARY, "site-packages/wrapping.py")
    box.train("""
        sys.path.insert(0, os.path.abspath("site-packages"))
        import wrapping as tools
        from gpuwatch.sampling.stacks import sites
        from gpuwatch.sampling.stacks.capture import stack_of
        found = []
        def look(*_):
            stack = stack_of(threading.get_ident())
            site = sites.locate(stack[[code for code, _ in stack].index(look.__code__) + 1 :])
            found.append((site.written, site.call))
        def own_decorator(function):
            def wrapper(*args):
                return function(*args)
            return wrapper
        class Sum:
            __add__ = look

        tools.layered(look)
        assert found.pop() == ("tools.layered", "wrapping.work")
        renamed = own_decorator(tools.layered)
        renamed(look)
        assert found.pop() == ("renamed", "wrapping.work")
        optimizer = sgd()
        optimizer.step(look)
        written, call = found.pop()
        assert written == "optimizer.step" and call.startswith("torch.optim.sgd.")
        layer = torch.nn.Identity()
        layer.register_forward_hook(look)
        layer(torch.ones(1))
        assert found.pop()[0] == ("layer" if sys.version_info >= (3, 11) else None)
        if sys.version_info >= (3, 11):
            dict(secret=tools)["secret"].layered(look)
            assert found.pop()[0] == "dict()[].layered"
        for _ in map(look, [0]): pass
        assert found.pop()[0] == "next"
        Sum() + len(found)
        assert found.pop() == (None, None)
    """)  # fmt: skip


def test_a_library_is_one_however_it_is_installed_and_the_scripts_project_is_the_users(box):
    is_library = {
        "project/src/ours/data.py": False,
        "project/tools/helper.py": False,
        "loose/shared.py": False,
        "editable/src/theirs/data.py": True,
        "project/third_party/clone/cloned/data.py": True,
        "on_the_path/other/data.py": True,
        "project/target/pipped/data.py": True,
    }
    others = ["project/pyproject.toml", "editable/pyproject.toml", "project/target/p-1.dist-info"]
    others += ["project/third_party/clone/setup.py", "project/third_party/clone/cloned/__init__.py"]
    for file in (box.folder / name for name in (*is_library, *others)):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    source = """
        import sys
        from gpuwatch.sampling.stacks.origins import is_library
        print([is_library(file) for file in sys.argv[1:]])
    """
    result = box.run(
        sys.executable,
        box.write(source, "project/tools/train.py"),
        *(box.folder / name for name in is_library),
        PYTHONPATH="on_the_path:project/src:project/target",
    )
    assert result.stdout.strip() == str(list(is_library.values())), result.stderr


def test_what_a_probe_calls_is_not_sampled_as_the_scripts_work():
    def sample(*_):
        return [locate(stack_of(threading.get_ident()))]

    assert sample()[0].place.function == "sample"
    assert guarded("a probe")(sample)(SimpleNamespace(off=())) == [None]
