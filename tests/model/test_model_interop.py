"""`XDeepFM` with weight averaging, the meta device, tensor subclasses, monkeypatching and ONNX export."""

import onnxruntime
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

from xdeepfm_kernels import CIN, LowRankCIN, XDeepFM

FIELD_DIMS = [70_001, 50, 7, 23, 3001]


def build_model(field_dims=FIELD_DIMS, **options):
    torch.manual_seed(0)
    model = XDeepFM(field_dims, 4, (6, 4), (8,), **options).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model


def generate_ids(batch_size=16):
    return torch.stack([torch.randint(size, (batch_size,)) for size in FIELD_DIMS], dim=1)


def test_xdeepfm_supports_moving_average_of_buffers():
    model, ids = build_model(), generate_ids()
    averaged_model = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
    for _ in range(30):
        averaged_model.update_parameters(model)
    assert_close(averaged_model(ids), model(ids))
    model.load_state_dict(averaged_model.module.state_dict())


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_accepts_averaged_checkpoints(assign):
    model, restored, ids = build_model(), XDeepFM(FIELD_DIMS, 4, (6, 4), (8,)), generate_ids()
    mean_state = {name: sum([value * (1 / 7)] * 7) for name, value in model.state_dict().items()}
    restored.load_state_dict(mean_state, assign=assign)
    assert_close(restored(ids), model(ids))
    assert restored.state_dict()["field_sizes"].tolist() == FIELD_DIMS
    with pytest.raises(RuntimeError, match="the state dict has field_dims"):
        build_model([70_001, 49, 8, 23, 3001]).load_state_dict(mean_state)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_load_state_dict_accepts_field_sizes_cast_to_16_bit_float(dtype):
    model, ids = build_model(), generate_ids()
    cast_state = {name: value.to(dtype) for name, value in model.state_dict().items()}
    expected = model.to(dtype).float()(ids)
    model.load_state_dict(cast_state)
    assert_close(model(ids), expected)


def test_xdeepfm_supports_meta_device_construction():
    model, ids = build_model(), generate_ids()
    with torch.device("meta"):
        restored = XDeepFM(FIELD_DIMS, 4, (6, 4), (8,))
    restored.to_empty(device="cpu").field_sizes.fill_(3)
    for target, source in zip(restored.parameters(), model.parameters(), strict=True):
        target.data.copy_(source)
    assert_close(restored(ids), model(ids))
    model.load_state_dict(restored.state_dict())


class OpaqueWeight(torch.Tensor):
    """Mimics a quantized or distributed weight: it supports only its module's op, and rescales its data."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function in (nn.functional.linear, nn.functional.conv1d):
            return function(args[0], 2 * args[1].dense_weight, *args[2:])
        if function.__name__ != "__get__":
            raise NotImplementedError(function)
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize("module_name", ["cin_head", "cin.layers.1"])
def test_xdeepfm_calls_module_with_tensor_subclass_weight(module_name):
    model, doubled, ids = build_model(), build_model(), generate_ids(300)
    doubled.get_submodule(module_name).weight.data *= 2
    module = model.get_submodule(module_name)
    dense_weight = module.weight.detach()
    del module.weight
    module.weight = dense_weight.as_subclass(OpaqueWeight)
    module.weight.dense_weight = dense_weight
    assert_close(model(ids), doubled(ids))


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (nn.Conv1d, "forward"),
        (nn.Conv1d, "_conv_forward"),
        (nn.functional, "conv1d"),
        (nn.Linear, "forward"),
        (nn.functional, "linear"),
        (nn.ReLU, "forward"),
        (nn.functional, "relu"),
    ],
)
def test_xdeepfm_respects_monkeypatched_torch_functions(owner, name, monkeypatch):
    model, ids, original = build_model(cin_activation=nn.ReLU()), generate_ids(), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: 2 * original(*args, **kwargs))
    actual = model.branch_logits(ids)["cin"]
    with nn.modules.module.register_module_forward_hook(lambda *_: None):  # so that every module is called
        assert_close(actual, model.branch_logits(ids)["cin"])


@pytest.mark.parametrize("cin", [CIN(3, activation="relu"), LowRankCIN(3, rank=2, activation="relu")])
def test_cin_rejects_invalid_activation_assigned_after_construction(cin):
    cin.activation = "gelu"
    with pytest.raises(ValueError, match="activation is 'gelu'; expected None, 'relu' or a module"):
        cin(torch.ones(2, 3, 4))


def generate_inputs(input_format, batch_size):
    ids, lengths = generate_ids(batch_size), torch.randint(4, (batch_size, len(FIELD_DIMS)))
    padded = torch.stack([ids, generate_ids(batch_size), generate_ids(batch_size)], dim=2)
    flat = padded[torch.arange(3) < lengths[:, :, None]]

    def generate_values(like):
        return (0.5 + torch.rand(like.shape)).masked_fill(torch.rand(like.shape) < 0.2, torch.nan)

    return {
        "ids": (ids,),
        "values": (ids, generate_values(ids)),
        "padded": (padded, generate_values(padded)),
        "flat": (flat, generate_values(flat), lengths),
    }[input_format]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False], ids=["export", "trace"])
@pytest.mark.parametrize("input_format", ["ids", "values", "padded", "flat"])
def test_onnx_export_supports_every_input_format_with_dynamic_batch(input_format, dynamo, tmp_path):
    model = build_model(mean_fields=[2], fm=True, deep_fields=[3, 0])
    example_inputs = generate_inputs(input_format, 5)
    input_names = ["ids", "values", "lengths"][: len(example_inputs)]
    onnx_path = tmp_path / "model.onnx"
    if dynamo:
        dynamic_options = {"dynamic_shapes": [{0: torch.export.Dim.DYNAMIC}] * len(example_inputs)}
    else:
        dynamic_options = {"dynamic_axes": {name: [0] for name in input_names}}
    torch.onnx.export(
        model,
        example_inputs,
        onnx_path,
        input_names=input_names,
        dynamo=dynamo,
        verbose=False,
        **dynamic_options,
    )
    session = onnxruntime.InferenceSession(onnx_path)
    for batch_size in (1, 5, 33):
        inputs = generate_inputs(input_format, batch_size)
        feeds = {name: tensor.numpy() for name, tensor in zip(input_names, inputs, strict=True)}
        (actual,) = session.run(None, feeds)
        assert_close(torch.from_numpy(actual), model(*inputs), atol=1e-4, rtol=1e-4)
