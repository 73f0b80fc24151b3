"""The semantics and validation of `XDeepFM`'s `ids`, `values` and `lengths`."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from xdeepfm_kernels import XDeepFM

FIELD_DIMS = [5, 3, 7]
FIELD_OFFSETS = [0, 5, 8]
IDS = torch.tensor([[4, 2, 6], [0, 0, 0]])


def build_model(**options):
    torch.manual_seed(0)
    model = XDeepFM(FIELD_DIMS, 4, (6, 4), (8,), **options).double()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model


def compute_expected_logits(model, samples):
    """Compute the logits item by item. Each sample has a list of (id, value) for each field."""

    def iterate_field_vectors(table, sample):
        for field, items in enumerate(sample):
            present_items = [(item_id, value) for item_id, value in items if not math.isnan(value)]
            terms = (table.weight[FIELD_OFFSETS[field] + item_id] * value for item_id, value in present_items)
            vector = sum(terms, table.weight[0] * 0)
            if field in model.mean_fields:
                vector = vector / (sum(value for _, value in present_items) or 1)
            yield vector

    x0, linear = (
        torch.stack([torch.stack(list(iterate_field_vectors(table, sample))) for sample in samples])
        for table in (model.embeddings, model.linear_embeddings)
    )
    logits = linear.sum(dim=1) + model.cin_head(model.cin(x0)) + model.deep_head(model.deep(x0.flatten(1)))
    return logits[:, 0] + model.bias


item_values = st.sampled_from([1.0, 0.5, 2.0, 0.0, -3.0, float("nan")])
field_items = [st.lists(st.tuples(st.integers(0, size - 1), item_values), max_size=3) for size in FIELD_DIMS]


@given(
    samples=st.lists(st.tuples(*field_items), min_size=1, max_size=4),
    mean_fields=st.sampled_from([(), (0, 2)]),
)
def test_forward_reduces_flat_and_padded_items_by_weighted_sum_or_mean(samples, mean_fields):
    model = build_model(mean_fields=mean_fields)
    flat = (
        torch.tensor([item for sample in samples for items in sample for item in items])
        .reshape(-1, 2)
        .double()
    )
    lengths = torch.tensor([[len(items) for items in sample] for sample in samples])
    padded = torch.tensor(
        [[items + [(0, 0.0)] * (3 - len(items)) for items in sample] for sample in samples]
    ).double()
    expected = compute_expected_logits(model, samples)
    expected_gradients = torch.autograd.grad(expected.sum(), list(model.parameters()))
    for actual in (
        model(flat[:, 0].long(), flat[:, 1], lengths),
        model(padded[..., 0].long(), padded[..., 1]),
    ):
        assert_close(actual, expected)
        assert_close(torch.autograd.grad(actual.sum(), list(model.parameters())), expected_gradients)


@given(
    samples=st.lists(st.tuples(*field_items), min_size=1, max_size=4),
    mean_fields=st.sampled_from([(), (0, 2)]),
)
def test_direct_lookup_matches_general_path(samples, mean_fields):
    model = build_model(mean_fields=mean_fields).float()
    flat = torch.tensor([item for sample in samples for items in sample for item in items]).reshape(-1, 2)
    lengths = torch.tensor([[len(items) for items in sample] for sample in samples])
    first_items = torch.tensor([[[*items, (0, 0.0)][0] for items in sample] for sample in samples])
    for inputs in (
        (flat[:, 0].long(), flat[:, 1], lengths),
        (flat[:, 0].int(), None, lengths.to(torch.uint8)),
        (first_items[..., 0].long().T.contiguous().T, first_items[..., 1]),
        (first_items[:0, :, 0].long(),),
    ):
        expected = model.field_vectors(*inputs)
        with torch.no_grad():
            assert_close(model.field_vectors(*inputs), expected)


def test_direct_lookup_is_bypassed_for_hooks_patches_and_gradients(monkeypatch):
    model = build_model().float().requires_grad_(False)
    with torch.profiler.profile() as profile:
        original_vectors = model.field_vectors(IDS)["embeddings"]
    assert "aten::embedding" not in {event.name for event in profile.events()}
    with model.embeddings.register_forward_hook(lambda module, inputs, output: 2 * output):
        assert_close(model.field_vectors(IDS)["embeddings"], 2 * original_vectors)
    values = torch.ones(IDS.shape, requires_grad=True)
    assert model(IDS, values).requires_grad
    embedding = torch.nn.functional.embedding
    monkeypatch.setattr(torch.nn.functional, "embedding", lambda *args: 3 * embedding(*args))
    assert_close(model.field_vectors(IDS)["embeddings"], 3 * original_vectors)


def test_forward_scales_vectors_by_values_and_ignores_nan():
    model, values = build_model(), [[1.0, -0.25, float("nan")], [0.0, 2.0, 1.0]]
    samples = [
        [[item] for item in zip(*sample, strict=True)] for sample in zip(IDS.tolist(), values, strict=True)
    ]
    assert_close(model(IDS, torch.tensor(values)), compute_expected_logits(model, samples))


def test_forward_accepts_small_batches_strided_ids_and_narrow_dtypes():
    model = build_model()
    assert model(IDS[:0]).shape == (0,)
    assert_close(model(IDS[:1]), model(IDS)[:1])
    for equivalent_ids in (IDS.T.contiguous().T, IDS.int(), IDS.to(torch.uint8)):
        assert model(equivalent_ids).equal(model(IDS))


@pytest.mark.parametrize(
    ("inputs", "error_type", "message"),
    [
        ([torch.tensor([[0, 3, 0]])], IndexError, r"ids\[0, 1\] is 3; expected 0 to 2, since field 1"),
        ([torch.tensor([[0, 0, -1]])], IndexError, r"ids\[0, 2\] is -1; expected 0 to 6"),
        ([torch.tensor([[[0, 5], [0, 0], [0, 0]]])], IndexError, r"ids\[0, 0, 1\] is 5; expected 0 to 4"),
        (
            [torch.tensor([4, 4]), None, torch.tensor([[1, 1, 0]])],
            IndexError,
            r"ids\[1\] is 4; expected 0 to 2",
        ),
        ([IDS[0]], ValueError, "ids has 1 dimensions.*expected 2 or 3"),
        ([IDS[:, :2]], ValueError, "fields = 2.*expected 3"),
        ([IDS.float()], TypeError, "dtype torch.float32; expected int64"),
        ([IDS.tolist()], TypeError, "ids is a list; expected a tensor"),
        ([IDS.to("meta")], ValueError, "on meta; expected cpu"),
        ([IDS, torch.ones(2, 1)], ValueError, r"values has shape \[2, 1\]; expected \[2, 3\]"),
        ([IDS[1], None, torch.tensor([[1, 1, 2]])], ValueError, "lengths sums to 4; expected 3"),
        ([IDS[1], None, torch.tensor([[2, 2, -1]])], ValueError, "lengths contains -1"),
    ],
)
@pytest.mark.parametrize("grad_enabled", [True, False])
def test_forward_rejects_invalid_inputs(inputs, error_type, message, grad_enabled):
    with pytest.raises(error_type, match=message), torch.set_grad_enabled(grad_enabled):
        build_model().float()(*inputs)
