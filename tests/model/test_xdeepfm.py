"""`XDeepFM`: equivalence with the tutorial model, branch options, hooks and graph capture."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from tutorial_model import TutorialXDeepFM, build_model_pair, train_interleaved

from xdeepfm_kernels import XDeepFM

FIELD_DIMS = [5, 3, 7, 4]
MODEL_ARGS = (FIELD_DIMS, 4, (6, 4), (8, 5))


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def generate_ids(batch_size=9):
    return torch.stack([torch.randint(size, (batch_size,)) for size in FIELD_DIMS], dim=1)


def randomize_parameters(model):
    """Use weights large enough for every branch to affect the logits."""
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return model


def test_xdeepfm_initialization_matches_tutorial():
    model = XDeepFM([500] * 20)
    assert sum(parameter.numel() for parameter in model.cin.parameters()) == 33_280
    assert model.embeddings.weight.std().item() == pytest.approx(0.01, rel=0.02)
    assert not model.linear_embeddings.weight.any()


def test_load_state_dict_accepts_nested_tutorial_model():
    tutorial = randomize_parameters(TutorialXDeepFM(*MODEL_ARGS))
    model = XDeepFM(*MODEL_ARGS)
    ids = generate_ids()
    state_dict = nn.Sequential(tutorial).state_dict()
    nn.Sequential(model).load_state_dict(state_dict)
    assert_close(model(ids), tutorial(ids))
    assert state_dict.keys() == nn.Sequential(tutorial).state_dict().keys()


@pytest.mark.parametrize("model_class", [TutorialXDeepFM, XDeepFM])
def test_load_state_dict_rejects_different_field_dims_with_equal_sum(model_class):
    with pytest.raises(RuntimeError, match=r"\[4, 7, 3, 5\]; expected \[5, 3, 7, 4\]"):
        XDeepFM(*MODEL_ARGS).load_state_dict(model_class(FIELD_DIMS[::-1], *MODEL_ARGS[1:]).state_dict())


def test_training_losses_match_tutorial_model_at_every_step():
    batches = [(ids, ((ids[:, 0] + ids[:, 1]) % 2).float()) for ids in generate_ids(60 * 64).split(64)]
    models = build_model_pair(*MODEL_ARGS)
    losses, _ = train_interleaved(models, batches, learning_rate=0.02)
    assert_close(losses[:, 1], losses[:, 0], rtol=0, atol=1e-4)
    assert losses[-1, 1] < 0.5 * losses[0, 1]
    assert models[1].branch_logits(generate_ids(64))["cin"].std() > 0.1


def test_fm_matches_sum_of_squares_formula():
    model, ids = randomize_parameters(XDeepFM(FIELD_DIMS, 4, (), (), linear=False, fm=True)), generate_ids()
    x0 = model.embeddings.weight[ids + torch.tensor([0, 5, 8, 15])]
    expected = (x0.sum(dim=1) ** 2 - (x0**2).sum(dim=1)).sum(dim=1) / 2 + model.bias
    assert_close(model(ids), expected)
    table = model.embeddings.weight
    assert_close(torch.autograd.grad(model(ids).sum(), table), torch.autograd.grad(expected.sum(), table))


@pytest.mark.parametrize(
    ("options", "branches"),
    [
        ({"cin_sizes": (), "deep_sizes": ()}, ["linear"]),
        ({"cin_sizes": (), "fm": True}, ["linear", "fm", "deep"]),
        ({"linear": False, "deep_sizes": (), "cin_rank": 2, "cin_bias": True}, ["cin"]),
        ({"cin_activation": "relu", "cin_split_half": True, "cin_bias": True}, ["linear", "cin", "deep"]),
    ],
)
def test_disabled_branch_has_no_parameters(options, branches):
    model, ids = XDeepFM(FIELD_DIMS, **options), generate_ids()
    assert list(model.branch_logits(ids)) == branches
    model(ids).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_deep_branch_applies_batch_norm_and_dropout():
    baseline = randomize_parameters(XDeepFM(*MODEL_ARGS))
    dropout_model = XDeepFM(*MODEL_ARGS, dropout=0.5)
    ids = generate_ids(200)
    dropout_model.load_state_dict(baseline.state_dict())
    actual, expected = dropout_model.branch_logits(ids), baseline.branch_logits(ids)
    assert [name for name in actual if not actual[name].equal(expected[name])] == ["deep"]
    assert dropout_model.eval()(ids).equal(baseline(ids))

    batch_norm_model = randomize_parameters(XDeepFM(*MODEL_ARGS, batch_norm=True))
    original_logits = batch_norm_model.branch_logits(ids)["deep"]
    batch_norm_model.embeddings.weight.data *= 10
    assert_close(batch_norm_model.branch_logits(ids)["deep"], original_logits, atol=1e-3, rtol=1e-3)
    assert_close(batch_norm_model.eval()(ids[:1]), batch_norm_model(ids)[:1])


def test_branch_reads_only_selected_fields():
    branch_fields = {"linear": [0], "fm": [1, 2], "cin": [3, 0], "deep": [2]}
    model = randomize_parameters(
        XDeepFM(*MODEL_ARGS, fm=True, **{f"{name}_fields": fields for name, fields in branch_fields.items()})
    )
    ids = generate_ids()
    original_logits = model.branch_logits(ids)
    for field, size in enumerate(FIELD_DIMS):
        changed_ids = ids.clone()
        changed_ids[:, field] = (ids[:, field] + 1) % size
        changed_branches = {
            name
            for name, logits in model.branch_logits(changed_ids).items()
            if not logits.equal(original_logits[name])
        }
        assert changed_branches == {name for name, fields in branch_fields.items() if field in fields}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"field_dims": []}, "number of field_dims is 0"),
        ({"field_dims": [3, 0]}, r"field_dims\[1\] is 0; expected at least 1"),
        ({"embedding_dim": 0}, "embedding_dim is 0"),
        ({"deep_sizes": (4, -1)}, r"deep_sizes\[1\] is -1"),
        ({"dropout": 1}, "dropout is 1; expected at least 0 and less than 1"),
        ({"cin_rank": 0}, "rank is 0"),
        ({"cin_fields": [0, 4]}, r"cin_fields is \[0, 4\]; expected distinct field indices from 0 to 3"),
        ({"deep_fields": []}, "number of deep_fields is 0"),
        ({"fm_fields": [0, 1]}, "the fm branch is disabled"),
        ({"linear": False, "cin_sizes": (), "deep_sizes": ()}, "every branch is disabled"),
    ],
)
def test_constructor_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        XDeepFM(**{"field_dims": FIELD_DIMS} | options)


@pytest.mark.parametrize("module_name", ["cin", "cin_head"])
def test_cin_branch_runs_forward_hooks(module_name):
    model, ids = randomize_parameters(XDeepFM(*MODEL_ARGS)), generate_ids()
    original_logits = model.branch_logits(ids)["cin"]
    getattr(model, module_name).register_forward_hook(lambda module, inputs, output: 2 * output)
    assert_close(model.branch_logits(ids)["cin"], 2 * original_logits)


def test_cin_branch_recomputes_pruned_head_weight():
    model, ids = randomize_parameters(XDeepFM(*MODEL_ARGS)), generate_ids()
    prune.l1_unstructured(model.cin_head, "weight", 0.5)
    original_logits = model.branch_logits(ids)["cin"]
    model.cin_head.weight_orig.data *= 2
    assert_close(model.branch_logits(ids)["cin"], 2 * original_logits)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "capture",
    [
        lambda model, inputs: torch.compile(model, fullgraph=True, backend="aot_eager"),
        lambda model, inputs: torch.export.export(
            model, inputs, dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * 2
        ).module(),
        lambda model, inputs: torch.fx.symbolic_trace(model),
        torch.jit.trace,
    ],
    ids=["compile", "export", "fx", "trace"],
)
def test_captured_model_accepts_new_batch_size_and_rejects_out_of_range_id(capture):
    model = randomize_parameters(XDeepFM(*MODEL_ARGS, fm=True, deep_fields=[0, 2], mean_fields=[1]))
    captured = capture(model, (generate_ids(5), torch.rand(5, 4)))
    ids, values = generate_ids(), torch.rand(9, 4)
    assert_close(captured(ids, values), model(ids, values))
    ids[2, 0] = FIELD_DIMS[0]
    with pytest.raises((IndexError, RuntimeError), match=r"out of range|expected 0 to 4"):
        captured(ids, values)


def test_compiled_model_raises_index_error_for_out_of_range_id():
    compiled = torch.compile(XDeepFM(FIELD_DIMS, 4, (), ()), fullgraph=True, backend="aot_eager")
    with pytest.raises(IndexError, match=r"ids\[0, 1\] is 3; expected 0 to 2"):
        compiled(torch.tensor([[0, 3, 0, 0]]))


def test_autocast_logits_are_close_to_float32():
    model, ids = randomize_parameters(XDeepFM(*MODEL_ARGS, fm=True)), generate_ids()
    with torch.autocast("cpu"):
        actual = model(ids)
    assert (actual - model(ids)).norm() < 0.05 * model(ids).norm()
