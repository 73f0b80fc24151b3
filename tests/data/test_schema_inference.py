"""Schema inference, label parsing, the validation split and diagnostics."""

import numpy as np
import pytest
from click_logs import (
    HEADER,
    format_csv,
    make_rows,
    read_column_dataset,
    read_dataset,
    read_with_schema,
    unpack_column,
    write_file,
)

from xdeepfm_kernels.data import column_statistics
from xdeepfm_kernels.data.config import ColumnRole, DataConfig
from xdeepfm_kernels.data.schema import MISSING_ID, OTHER_ID
from xdeepfm_kernels.training.prepare import prepare_dataset

ROWS = make_rows()
CLEAN_TEXT = format_csv([HEADER, *ROWS])
TAGS = [f"t{k % 7}|t{k % 11}" for k in range(60)]


@pytest.mark.parametrize(
    ("cells", "name", "kind", "vocabulary"),
    [
        (["007", "7", "07"] * 20, "x", "category", {"007", "7", "07"}),
        (["68e12345", "68e54321", "12345678"] * 20, "x", "category", {"68e12345", "68e54321", "12345678"}),
        ([2**63 + k % 2 for k in range(60)], "x", "category", {str(2**63), str(2**63 + 1)}),
        (["NA", "EU", "", "'; --"] * 20, '[/b]"', "category", {"NA", "EU", "'; --"}),
        ([1] * 30_000 + [0.4] + [2] * 4000, "x", "numeric", set()),
        ([int(1.2**k) for k in range(60)] * 2, "x", "count", None),
        ([int(1.2**k) for k in range(60)] * 2, "user_id", "category", None),
        ([1000 + k for k in range(60)] * 2, "x", "numeric", None),
        ([f"{k}_{k % 3}" for k in range(30)] * 4, "x", "category", None),
        ([int(1.2**k) for k in range(60)] * 2, "x:token", "category", None),
        ([1, 2, 3] * 20, "x:float", "numeric", set()),
        (["a b", "c"] * 20, "x:token_seq", "multi-valued", {"a", "b", "c"}),
        (TAGS, "x", "multi-valued", None),
        ([f"{k % 4}^{k % 3}" if k % 2 else k % 4 for k in range(60)], "x", "multi-valued", {*"0123"}),
        ([str(["a", f"b{k % 4}"]) for k in range(60)], "x", "multi-valued", {"a", "b0", "b1", "b2", "b3"}),
        (["Rome, GA", "Paris, TX", "Lima, OH"] * 20, "x", "category", None),
        (["", *(f"coupon{k}" for k in range(3))] + [""] * 50, "x", "category", set()),
    ],
)
def test_infer_schema_selects_field_kind(tmp_path, cells, name, kind, vocabulary):
    field = read_column_dataset(tmp_path, cells, name).schema.fields[0]
    assert (field.name, field.kind) == (name, kind)
    assert vocabulary is None or set(field.vocabulary) == vocabulary


def test_infer_schema_applies_column_roles(tmp_path):
    path = write_file(tmp_path, CLEAN_TEXT)
    schema = read_dataset(path, numeric=["slot,VIEWS"], categorical=["price"], ignore=["city"]).schema
    assert {f.name: f.kind for f in schema.fields} == {
        "price": "category",
        "views": "numeric",
        "slot": "numeric",
    }
    with pytest.raises(ValueError, match="no column 'town', given to `ignore`"):
        read_dataset(path, ignore=["town"])
    with pytest.raises(ValueError, match="both `label` and `numeric`"):
        read_dataset(path, numeric=["click"])


def test_infer_schema_uses_only_training_rows(tmp_path):
    dataset = read_column_dataset(tmp_path, ["a", "b", ""] * 30 + ["late"] * 10)
    assert dataset.schema.fields[0].vocabulary == ["a", "b"]
    assert unpack_column(dataset.training)[:3] == [[(2, 1)], [(3, 1)], [(MISSING_ID, 1)]]
    assert unpack_column(dataset.validation) == [[(OTHER_ID, 1)]] * 10

    dataset = read_column_dataset(tmp_path, [0.5, -0.5, ""] * 30 + [9999999999] * 10)
    assert unpack_column(dataset.training)[:3] == [[(OTHER_ID, 1)], [(OTHER_ID, -1)], [(MISSING_ID, 1)]]
    assert unpack_column(dataset.validation)[0] == [(OTHER_ID, 5)]


def test_vocabulary_keeps_most_frequent_normalized_tokens(tmp_path, monkeypatch):
    cells = ["rare"] * 4 + ["c"] * 5 + ["b", " b"] * 3 + ["a"] * 75 + ["rare"] * 10
    assert read_column_dataset(tmp_path, cells).schema.fields[0].vocabulary == ["a", "b", "c"]
    monkeypatch.setattr(column_statistics, "MAX_VOCABULARY_SIZE", 2)
    assert read_column_dataset(tmp_path, cells).schema.fields[0].vocabulary == ["a", "b"]


def test_integer_field_encodes_codes_and_text_tokens(tmp_path):
    dataset = read_column_dataset(
        tmp_path, [0, 1, 1, "unknown", ""] * 5 + [int(1.3**k) + 1 for k in range(75)]
    )
    field = dataset.schema.fields[0]
    assert (field.kind, field.text_tokens, field.codes) == ("count", ["unknown"], [1, 0])
    path = write_file(tmp_path, [["x", "other"], *([cell, 0] for cell in ("1.0", 1e15, "unknown", ""))])
    names = ["missing", "other", *field.entries]
    actual = [
        [names[entry_id] for entry_id, _ in cell]
        for cell in unpack_column(read_with_schema(dataset.schema, path))
    ]
    assert actual == [["2", 1], ["other", None], ["missing", "unknown"], ["missing", None]]


def test_multi_valued_field_is_scaled_by_sqrt_length(tmp_path):
    dataset = read_column_dataset(tmp_path, ["a b c a", "a", "NA"] * 20, multi_valued=["x"])
    assert unpack_column(dataset.training)[:3] == [[(2, 0.5), (3, 0.5), (4, 0.5), (2, 0.5)], [(2, 1)], []]
    assert read_column_dataset(tmp_path, TAGS, categorical=["x"]).schema.fields[0].kind == "category"


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        (["a"] * 60, "constant"),
        ([2.5] * 60, "constant"),
        ([""] * 60, "constant"),
        (range(70_000, 70_060), "row numbers"),
        ([f"u{k}" for k in range(60)], "no value repeats"),
    ],
)
def test_infer_schema_ignores_uninformative_columns(tmp_path, cells, reason):
    assert read_column_dataset(tmp_path, cells).schema.ignored == {"x": reason}


@pytest.mark.parametrize("header", [[HEADER], []], ids=["header", "no header"])
@pytest.mark.parametrize(
    ("label_texts", "positive"),
    [
        (["no", "Yes"], "yes"),
        (["3.5", "4"], ">=4"),
        (["2", "1"], "<2"),
        (["none", "buy"], "cart,buy"),
        (["1", "2.0"], "2"),
    ],
)
def test_labels_accept_text_and_thresholds(tmp_path, header, label_texts, positive):
    path = write_file(tmp_path, header + [[label_texts[int(row[0])], *row[1:]] for row in ROWS])
    dataset = read_dataset(path, positive=positive)
    expected = [row[0] == "1" for row in ROWS]
    assert (
        dataset.training.labels.tolist()
        == read_with_schema(dataset.schema, path, labeled=True).labels.tolist()
        == expected
    )
    with pytest.raises(ValueError, match="`positive='yes'`"):
        read_dataset(path)
    with pytest.raises(ValueError, match="no label matches `positive='si'`"):
        read_dataset(path, positive="si")


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_split_keeps_both_classes_in_each_split(tmp_path, seed):
    dataset = read_dataset(
        write_file(tmp_path, [[int(k in (5, 17)), k % 3] for k in range(100)]), shuffle=True, seed=seed
    )
    assert (
        dataset.training.sum_weights(positive_only=True)
        == dataset.validation.sum_weights(positive_only=True)
        == 1
    )


def test_leakage_warning_names_leaking_columns(tmp_path):
    rng, warnings = np.random.default_rng(0), []
    price = rng.normal(size=2000)
    click = (price + rng.normal(0, 0.4, 2000) > 0.7).astype(int)
    columns = {
        "label": click,
        "price": price,  # a strong predictor, and no leak
        "user": rng.integers(900, size=2000),
        "purchase": click * (rng.random(2000) < 0.1),
        "dwell": click * rng.lognormal(3, 1, 2000),
        "outcome": [f"{label}-{k % 9}" for k, label in enumerate(click)],
    }
    path = write_file(tmp_path, [list(columns), *zip(*columns.values(), strict=True)])
    prepare_dataset(path, DataConfig(min_count=1), tmp_path, warnings.append)
    assert [warning.split("'")[1] for warning in warnings] == ["purchase", "dwell", "outcome"]


@pytest.mark.parametrize(
    ("column", "transform", "message"),
    [
        (2, lambda cell: "", "100% of column 'price' is missing, against 11% in training"),
        (2, lambda cell: cell and float(cell) * 1e6, "of column 'price' is out of the usual range"),
        (3, lambda cell: int(cell) * 10_000, "of column 'views' is out of the usual range"),
        (4, lambda cell: f"0{cell}", "100% of column 'slot' is new"),
    ],
)
def test_drift_warning_names_changed_column(tmp_path, column, transform, message):
    schema, warnings = read_dataset(write_file(tmp_path, CLEAN_TEXT)).schema, []
    read_with_schema(schema, write_file(tmp_path, CLEAN_TEXT), warnings)
    read_with_schema(
        schema,
        write_file(
            tmp_path, [HEADER, *([*r[:column], transform(r[column]), *r[column + 1 :]] for r in ROWS)]
        ),
        warnings,
    )
    (warning,) = warnings
    assert message in warning


def test_time_split_accepts_decimal_commas(tmp_path):
    table = [["label", "t", "x"], *([k % 2, f"{100 - k},5", k % 3] for k in range(100))]
    assert (
        read_dataset(write_file(tmp_path, format_csv(table, ";")), time="t").validation.mask.tolist()
        == [True] * 10 + [False] * 90
    )


@pytest.mark.parametrize("format_day", [str, lambda day: str(np.datetime64("2024-01-01") + day)])
def test_time_split_holds_out_latest_rows(tmp_path, format_day):
    days = [k * 7 % 101 for k in range(101)]
    dataset = read_column_dataset(tmp_path, map(format_day, days), time="x")
    assert dataset.validation.mask.tolist() == [day >= 90 for day in days]
    assert dataset.schema.ignored == {"x": ColumnRole.TIME}


def test_time_split_rejects_ambiguous_dates(tmp_path):
    with pytest.raises(ValueError, match="line 2: column 'x' holds '01/02/03'; expected numbers"):
        read_column_dataset(tmp_path, ["01/02/03", "02/01/03"] * 20, time="x")


def test_shuffled_split_seed_determines_mask_and_vocabulary(tmp_path):
    cells = [f"v{k // 2}" for k in range(200)]
    first, repeated, other = (
        read_column_dataset(tmp_path, cells, shuffle=True, seed=s, min_count=2) for s in (1, 1, 2)
    )
    mask = first.training.mask
    assert len(first.validation) == 20
    assert mask.tolist() == repeated.training.mask.tolist() != other.training.mask.tolist()
    assert set(first.schema.fields[0].vocabulary) == {
        cells[k] for k in range(0, 200, 2) if mask[k : k + 2].all()
    }
