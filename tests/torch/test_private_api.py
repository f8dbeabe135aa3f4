"""Fails if torch changes one of the private names that spanmem leans on."""

import inspect

import pytest

torch = pytest.importorskip("torch")

from spanmem.store.backend.streams import torch_stream_getter  # noqa: E402
from spanmem.torch import Embedding  # noqa: E402
from spanmem.torch._interop import private_api  # noqa: E402


class Recording(torch.Tensor):
    """Notes the name of each function that torch calls on it."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.called.add(func.__name__)
        with private_api.ignoring_subclasses():
            return func(*args, **kwargs or {})


def test_a_backward_pass_has_a_number():
    seen = []
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: seen.append(private_api.current_backward_pass()))
    x.sum().backward()
    x.sum().backward()
    assert None not in seen and len(set(seen)) == 2
    assert private_api.current_backward_pass() is None


def test_a_subclass_can_be_ignored():
    Recording.called = set()
    x = torch.ones(1).as_subclass(Recording)
    with private_api.ignoring_subclasses():
        x.neg()
    x.abs()
    assert Recording.called == {"abs"}


def test_a_wrapper_subclass_sees_operators():
    class Wrapper(torch.Tensor):
        __torch_function__ = private_api.NO_TORCH_FUNCTION

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            operators.append(func)
            plain = private_api.tree_map_only(Wrapper, lambda x: torch.zeros(x.shape), args)
            return func(*private_api.tree_leaves(plain), **kwargs or {})

    operators = []
    wrapper = private_api.make_wrapper_subclass(Wrapper, (2, 3), dtype=torch.float32)
    assert wrapper.to(torch.float64).shape == (2, 3)
    assert operators == [private_api.TO_COPY]
    assert not private_api.is_mutating(private_api.TO_COPY)
    assert private_api.is_mutating(torch.ops.aten.zero_.default)


def test_clipping_and_unscaling_call_the_known_functions():
    parameter = torch.nn.Parameter(torch.ones(2))
    parameter.grad = torch.ones(2)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    called = set()

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            called.add(func.__name__)
            return func(*args, **kwargs or {})

    optimizer = torch.optim.SGD([parameter])
    with Watching():
        torch.nn.utils.clip_grad_norm_([parameter], 1.0, foreach=True)
        torch.nn.utils.clip_grad_value_([parameter], 1.0, foreach=True)
        scaler.unscale_(optimizer)
    foreach = {name for name in called if "foreach" in name}
    assert foreach == {*private_api.FOREACH_METHODS, private_api.UNSCALE}


def test_the_compiler_can_be_kept_from_a_subclass():
    private_api.hide_from_the_compiler(Recording)
    assert Recording in torch._dynamo.config.nontraceable_tensor_subclasses


def test_ddp_reads_the_parameters_to_ignore():
    module = torch.nn.Linear(1, 1)
    before = set(vars(module))
    private_api.ignore_in_ddp(module, ["bias"])
    (attribute,) = set(vars(module)) - before
    constructor = inspect.unwrap(torch.nn.parallel.DistributedDataParallel.__init__)
    assert attribute in inspect.getsource(constructor)


@pytest.mark.parametrize("strict", [False, True])
def test_a_submodule_can_tell_a_strict_load(strict):
    class Asking(torch.nn.Module):
        def _load_from_state_dict(self, *arguments):
            self.was_strict = private_api.is_loading_strictly()

    model = torch.nn.Sequential(Asking())
    model.load_state_dict({}, strict=strict)
    assert model[0].was_strict is strict


@pytest.mark.parametrize("hook", ["_save_to_state_dict", "_load_from_state_dict", "_apply"])
def test_a_module_has_the_hooks_that_an_embedding_overrides(hook):
    ours, theirs = (inspect.signature(vars(each)[hook]) for each in (Embedding, torch.nn.Module))
    assert len(ours.parameters) == len(theirs.parameters)


def test_a_module_keeps_its_parameters_and_version_where_an_embedding_puts_them():
    module = torch.nn.Module()
    module._parameters["weight"] = torch.nn.Parameter(torch.ones(1))
    module._version = 7
    assert list(dict(module.named_parameters())) == ["weight"]
    assert module.state_dict()._metadata[""] == {"version": 7}


@pytest.mark.gpu
def test_there_is_a_fast_way_to_the_current_stream():
    assert torch_stream_getter() is torch._C._cuda_getCurrentRawStream
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch_stream_getter()(0) == stream.cuda_stream
