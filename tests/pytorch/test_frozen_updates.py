"""After any write to a frozen CIN's weights, every path serves the values that `state_dict()` reports."""

import copy
import io
import logging

import pytest
import torch
from subjects import MODULE_SUBJECT_NAMES, assert_all_close, build_pair, make_input
from torch.utils.flop_counter import FlopCounterMode

from xdeepfm_kernels import freeze, use_backend


def make_input_with_shared_fields():
    x0 = make_input(400)
    x0[:, :9] = x0[:1, :9]
    return x0


def save_and_load(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def call_within(create_context):
    def call(model, x0):
        with create_context():
            return model(x0)

    return call


def call_with_hook(model, x0):
    convolution = next(module for module in model.modules() if isinstance(module, torch.nn.Conv1d))
    with convolution.register_forward_hook(lambda *_: None):
        return model(x0)


# Each maps a frozen model and an input to the output.
PATHS = {
    "eager": lambda model, x0: model(x0),
    "one row at a time": lambda model, x0: torch.cat([model(row) for row in x0.split(1)]),
    "input that requires grad": lambda model, x0: model(x0.clone().requires_grad_()),
    "portable backend": call_within(lambda: use_backend("portable")),
    "function mode": call_within(lambda: torch.device("cpu")),
    "dispatch mode": call_within(lambda: FlopCounterMode(display=False)),
    "hook": call_with_hook,
    "vmap": lambda model, x0: torch.vmap(model)(x0[None])[0],
    "compile": lambda model, x0: torch.compile(model, backend="aot_eager", fullgraph=True)(x0),
    "export": lambda model, x0: torch.export.export(model, (x0,)).module()(x0),
    "strict export": lambda model, x0: torch.export.export(model, (x0,), strict=True).module()(x0),
    "jit trace": lambda model, x0: torch.jit.trace(model, x0)(x0),
    "fx": lambda model, x0: torch.fx.symbolic_trace(model)(x0),
    "deepcopy": lambda model, x0: copy.deepcopy(model)(x0),
    "pickle": lambda model, x0: save_and_load(model)(x0),
}


def get_convolution_parameters(model):
    return [parameter for name, parameter in model.named_parameters() if "layers." in name]


def build_warm_frozen(name):
    """Return a frozen model whose caches are filled, and the unfused model with the same weights."""
    torch.compiler.reset()
    fused, baseline = build_pair(name)
    frozen = freeze(fused)
    for _ in range(3):
        frozen(make_input())
    return frozen, baseline.requires_grad_(False)


def double_through_data(model):
    for parameter in get_convolution_parameters(model):
        parameter.data.mul_(2)


def double_in_place(model):
    for parameter in get_convolution_parameters(model):
        parameter.mul_(2)


def assert_state_dict_matches(frozen, baseline):
    actual = {key.removeprefix("cin."): value for key, value in frozen.state_dict().items()}
    torch.testing.assert_close(actual, dict(baseline.state_dict()), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", ["relu", "score", "converted score"])
def test_untracked_write_reaches_no_path(name, path):
    frozen, baseline = build_warm_frozen(name)
    double_through_data(frozen)
    assert_all_close(PATHS[path](frozen, make_input(5)), baseline(make_input(5)))
    assert_all_close(frozen(make_input()), baseline(make_input()))
    assert_state_dict_matches(frozen, baseline)


@pytest.mark.parametrize("name", MODULE_SUBJECT_NAMES)
def test_untracked_write_reaches_no_batch(name, caplog):
    frozen, baseline = build_warm_frozen(name)
    for parameter in get_convolution_parameters(frozen):
        parameter.numpy()[...] *= 2
    for x0 in (make_input(), make_input(1), make_input_with_shared_fields()):
        assert_all_close(frozen(x0), baseline(x0))
    with caplog.at_level(logging.WARNING, "xdeepfm_kernels"):
        assert_state_dict_matches(frozen, baseline)
    assert "update a frozen model with load_state_dict" in caplog.text


@pytest.mark.parametrize("name", ["relu", "converted score"])
def test_compiled_graph_sees_tracked_writes_only(name):
    frozen, baseline = build_warm_frozen(name)
    compiled, x0 = torch.compile(frozen, fullgraph=True), make_input()
    compiled(x0)
    double_in_place(frozen), double_in_place(baseline)
    assert_all_close(compiled(x0), baseline(x0))
    assert_all_close(frozen(x0), baseline(x0))
    double_through_data(frozen)
    assert_all_close(compiled(x0), baseline(x0))


def update_through_state_dict(model):
    for key, value in model.state_dict().items():
        if "layers." in key:
            value.mul_(2)


def update_by_loading(model, assign=False):
    state = {key: value * 2 if "layers." in key else value for key, value in model.state_dict().items()}
    model.load_state_dict(state, assign=assign)


def update_by_assigning_data(model):
    for parameter in get_convolution_parameters(model):
        parameter.data = parameter * 2


@pytest.mark.parametrize(
    "update",
    [
        double_in_place,
        update_through_state_dict,
        update_by_loading,
        lambda model: update_by_loading(model, assign=True),
        update_by_assigning_data,
    ],
    ids=["in place", "state dict", "load", "load with assign", "data assignment"],
)
@pytest.mark.parametrize(
    "prepare",
    [lambda model: model, lambda model: model.double().float(), save_and_load],
    ids=["unchanged", "cast", "unpickled"],
)
@pytest.mark.parametrize("name", ["relu", "converted score"])
def test_tracked_write_in_inference_mode_reaches_every_batch(name, prepare, update):
    frozen, baseline = build_warm_frozen(name)
    with torch.inference_mode():
        frozen = prepare(frozen)
        for _ in range(2):
            for x0 in (make_input(), make_input(), make_input(), make_input_with_shared_fields()):
                frozen(x0)
            update(frozen), double_in_place(baseline)
            for x0 in (make_input(), make_input_with_shared_fields()):
                assert_all_close(frozen(x0), baseline(x0))
        assert_state_dict_matches(frozen, baseline)


def test_reload_by_another_process_is_neither_served_nor_overwritten():
    fused, baseline = build_pair("relu")
    frozen = freeze(fused).share_memory()
    frozen(make_input())
    shared_weight = frozen.layers[0].weight.detach()
    process = torch.multiprocessing.get_context("spawn").Process(target=update_by_loading, args=(frozen,))
    process.start()
    process.join()
    assert process.exitcode == 0
    for x0 in (make_input(), make_input_with_shared_fields()):
        assert_all_close(frozen(x0), baseline(x0))
    assert_state_dict_matches(frozen, baseline)
    assert torch.equal(shared_weight, 2 * baseline.layers[0].weight)


def test_submodule_state_dict_reports_snapshot():
    frozen, baseline = build_warm_frozen("relu")
    double_through_data(frozen)
    assert_state_dict_matches(frozen.layers[1], baseline.layers[1])


def test_nan_weight_is_not_reported_as_untracked_write(caplog):
    frozen, _ = build_warm_frozen("relu")
    frozen.layers[0].weight[0, 0] = torch.nan
    frozen(make_input())
    frozen.state_dict()
    assert not caplog.text
