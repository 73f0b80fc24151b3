"""Tools that work by changing or wrapping modules: hooks, pruning, parametrizations and data parallelism."""

import pytest
import torch
from subjects import (
    MODULE_SUBJECT_NAMES,
    assert_all_close,
    assert_uses_fused_op,
    build_pair,
    get_trainable_parameters,
    make_input,
    run_training_step,
)
from torch import distributed, multiprocessing, nn
from torch.nn.utils import parametrizations, prune

parametrize_modules = pytest.mark.parametrize("name", MODULE_SUBJECT_NAMES)
REPARAMETRIZATIONS = {
    "prune": lambda module: prune.l1_unstructured(module, "weight", 0.5),
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "older weight_norm": nn.utils.weight_norm,
    "older spectral_norm": nn.utils.spectral_norm,
}


def find_submodules(model, *module_types):
    named_modules = sorted((name.removeprefix("cin."), module) for name, module in model.named_modules())
    return [module for _, module in named_modules if isinstance(module, module_types)]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["relu", "converted relu", "converted score"])
@pytest.mark.parametrize("method", REPARAMETRIZATIONS)
def test_reparametrized_weights_train_fused(name, method):
    fused, baseline = pair = build_pair(name)
    for model in pair:
        torch.manual_seed(0)
        for module in find_submodules(model, nn.Conv1d, nn.Linear):
            REPARAMETRIZATIONS[method](module)
    for _ in range(2):  # a stale weight shows only in the second iteration
        actual, expected = run_training_step(fused, make_input(9)), run_training_step(baseline, make_input(9))
        assert_all_close(actual, expected, tolerance=1e-4)
        for model in pair:
            for parameter, gradient in zip(get_trainable_parameters(model), expected[2:], strict=True):
                parameter.data -= 0.01 * gradient.sign()
    assert_uses_fused_op(lambda: run_training_step(fused, make_input(9)))


@pytest.mark.parametrize("name", ["relu", "converted relu"])
@pytest.mark.parametrize("method", ["prune", "weight_norm"])
def test_reparametrized_weights_compile_and_trace(name, method):
    fused, baseline = pair = build_pair(name)
    for model in pair:
        REPARAMETRIZATIONS[method](find_submodules(model, nn.Conv1d)[1])
    torch.compiler.reset()
    compiled = torch.compile(fused, backend="eager", fullgraph=True)
    assert_all_close(
        run_training_step(fused, make_input(9), compiled), run_training_step(baseline, make_input(9))
    )
    assert_all_close(torch.fx.symbolic_trace(fused)(make_input(9)), baseline(make_input(9)))
    assert isinstance(find_submodules(fused, nn.Conv1d)[1].weight, torch.Tensor)


HOOKS = {
    "register_forward_hook": lambda module, inputs, output: output * 2,
    "register_forward_pre_hook": lambda module, inputs: inputs[0] + 1,
    "register_full_backward_hook": lambda module, inputs, outputs: (inputs[0] * 3,),
    "register_full_backward_pre_hook": lambda module, outputs: (outputs[0] * 3,),
}


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize(
    ("name", "module_type"),
    [
        ("score", nn.Conv1d),
        ("relu", nn.Conv1d),
        ("relu", nn.ReLU),
        ("converted relu", nn.Conv1d),
        ("converted relu", nn.ReLU),
        ("converted prelu", nn.PReLU),
        ("converted score", nn.Linear),
    ],
)
def test_hooks_run_until_removed(name, module_type, hook):
    fused, baseline = pair = build_pair(name)
    handles = [getattr(find_submodules(model, module_type)[-1], hook)(HOOKS[hook]) for model in pair]
    assert_all_close(run_training_step(fused, make_input(9)), run_training_step(baseline, make_input(9)))
    handles[0].remove()
    assert_uses_fused_op(lambda: fused(make_input(9)))


@parametrize_modules
def test_global_hooks_observe_convolutions(name):
    fused, called_modules = build_pair(name).fused, []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called_modules.append(module)):
        fused(make_input(2))
    assert [module for module in called_modules if isinstance(module, nn.Conv1d)] == find_submodules(
        fused, nn.Conv1d
    )


@pytest.mark.parametrize("name", ["relu", "converted relu"])
def test_wrapped_convolution_is_called(name):
    fused, baseline = pair = build_pair(name)
    for model in pair:
        model.layers[1] = nn.Sequential(model.layers[1], nn.Tanh())
    assert_all_close(run_training_step(fused, make_input(9)), run_training_step(baseline, make_input(9)))


@pytest.mark.parametrize("name", ["relu", "converted relu"])
def test_replica_uses_its_own_weights(name):
    """Builds a replica as `DataParallel` does, which it does only with several GPUs."""
    fused, baseline = build_pair(name)
    replica = fused._replicate_for_data_parallel()
    replica.layers = baseline.layers
    nn.init.normal_(baseline.layers[0].weight)
    assert_all_close(replica(make_input(9)), baseline(make_input(9)))


def train_distributed_rank(rank, store_directory):
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", init_method=f"file://{store_directory}/store", rank=rank, world_size=2
    )
    for name in ("relu", "score", "converted relu", "converted score"):
        fused, baseline = build_pair(name)
        wrapped = nn.parallel.DistributedDataParallel(fused)
        for seed in range(2):  # a parameter without a gradient is reported only by the next step
            wrapped(make_input(seed=seed).chunk(2)[rank]).square().mean().backward()
            baseline(make_input(seed=seed)).square().mean().backward()
        assert_all_close(
            *(
                [parameter.grad for parameter in get_trainable_parameters(model)]
                for model in (fused, baseline)
            )
        )
    distributed.destroy_process_group()


def test_distributed_data_parallel_matches_baseline(tmp_path):
    multiprocessing.spawn(train_distributed_rank, (tmp_path,), nprocs=2)
