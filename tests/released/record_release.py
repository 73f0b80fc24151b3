"""Records a fixture of every serialization format, with the outputs of the installed release.

    python tests/released/record_release.py tests/released/version_N

Run it once for each new format version, with that release installed. The directory must not exist.

version_2 comes from release 0.2.0. version_1 and version_1_more come from release 0.1.0. The latter
contains a torch.fx graph of version_1's XDeepFM, and a model that was trained in Tokyo's time zone on
Parquet columns of many types.
"""

import random
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from released_layers import EveryStepKind, FieldMajor, FunctionalLayer, ListInput, SingleLayer, build_xdeepfm
from torch import nn
from torch.fx import symbolic_trace

from xdeepfm_kernels import CIN, LowRankCIN, XDeepFM, accelerate, freeze

FIELD_DIMS = [11, 3, 7, 5]
MODEL_OPTIONS = "--dim 4 --cin-sizes 4,4 --deep-sizes 8 --learning-rate 0.05 --embedding-l2 0"


def run_command(*arguments):
    command = [sys.executable, "-m", "xdeepfm_kernels", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def generate_table(rng, row_count):
    yield "click,city,visits,price,code,tags,age,constant"
    for _ in range(row_count):
        city = rng.choice(["Oslo", "Lima", "Pune", "NA", ""])
        visits = rng.choice(["", *[int(rng.lognormvariate(2, 1.6))] * 9])
        price = round(rng.lognormvariate(2, 1), 2)
        tags = "^".join(rng.sample("abcde", rng.randrange(4)))
        age = rng.choice(["unknown", *[rng.randrange(18, 80)] * 9])
        click = int(rng.random() < 0.1 + 0.4 * (city == "Lima") + 0.3 * (price > 8))
        price_text = rng.choice(["", *[price] * 9])
        yield f"{click},{city},{visits},{price_text},{rng.randrange(12):03},{tags},{age},x"


def generate_headerless(rng, row_count):
    for _ in range(row_count):
        user = rng.randrange(6)
        yield f"{'buy' if rng.random() < 0.1 + 0.1 * user else 'view'}\tu{user}\t{rng.gauss(0, 3):.2f}"


def generate_libffm(rng, row_count):
    for _ in range(row_count):
        user, size, tags = rng.randrange(6), round(rng.uniform(0, 9), 2), rng.sample(range(10, 16), 2)
        items = [f"1:{user}:1", f"2:7:{size}", *(f"4:{tag}:0.5" for tag in tags[: rng.randrange(3)])]
        yield " ".join([str(int(rng.random() < 0.1 + 0.1 * user + size / 40)), *items])


def generate_libsvm_by_position(rng, row_count):
    for _ in range(row_count):
        user, item = rng.randrange(6), rng.randrange(10, 15)
        yield f"{int(rng.random() < 0.1 + 0.1 * user)} {user}:1 {item}:1"


def generate_libsvm_by_index(rng, row_count):
    for _ in range(row_count):
        values = {
            index: round(rng.uniform(0, 9), 2) for index in sorted(rng.sample(range(1, 6), rng.randint(1, 4)))
        }
        label = int(rng.random() < 0.1 + values.get(2, 0) / 12)
        yield " ".join([str(label), *(f"{index}:{value}" for index, value in values.items())])


def generate_libsvm_as_one_field(rng, row_count):
    for _ in range(row_count):
        user, rare_indices = rng.randrange(6), sorted(rng.sample(range(10, 20_000), rng.randint(1, 4)))
        yield " ".join(
            [str(int(rng.random() < 0.1 + 0.1 * user)), *(f"{index}:1" for index in [user, *rare_indices])]
        )


def generate_records(rng, row_count):
    for _ in range(row_count):
        size = rng.randrange(3)
        tags = rng.sample(range(6), rng.randrange(3))
        yield {"click": rng.random() < 0.1 + 0.3 * size, "screen": {"size": size, "os": "a"}, "tags": tags}


# Each model's input file, its generator, its `train` options, and rows with out-of-vocabulary values.
SAVED_MODELS = {
    "table.csv": (generate_table, "", ["0,Quito,100000,-3.5,7,a^z,120,x", "1,Oslo,-1,1e9,999,,,x"]),
    "batch_norm.csv": (
        generate_table,
        "--batch-norm --dropout 0.1 --cin-bias --cin-relu --cin-split-half",
        [],
    ),
    "low_rank.tsv": (generate_headerless, "--positive buy --cin-rank 2", ["view\tu9\t1e6"]),
    "libffm.ffm": (generate_libffm, "--model deepfm", ["0 1:99:1 2:7:30 3:8:1"]),
    "libsvm_by_position.svm": (generate_libsvm_by_position, "", ["0 7:1 99:1"]),
    "libsvm_by_index.svm": (generate_libsvm_by_index, "", ["0 2:1000 9:1"]),
    "libsvm_as_one_field.svm": (generate_libsvm_as_one_field, "", ["0 3:2 50000:1"]),
    "nested.parquet": (
        generate_records,
        "--categorical screen",
        [{"click": True, "screen": None, "tags": [9]}],
    ),
}


def write_rows(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text("\n".join(rows) + "\n")


def record_saved_models(directory):
    rng = random.Random(0)
    for file_name, (generate_rows, options, unseen_rows) in SAVED_MODELS.items():
        path = directory / file_name
        model_directory = path.with_suffix("")
        write_rows(path, list(generate_rows(rng, 2000)))
        print(run_command("train", path, "--out", model_directory, *f"{MODEL_OPTIONS} {options}".split()))
        write_rows(path, [*generate_rows(rng, 40), *unseen_rows])
        path.with_suffix(".txt").write_text(run_command("predict", model_directory, path))


def randomize_parameters(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm1d):
            layer.running_mean.normal_()
            layer.running_var.uniform_(0.5, 2)
    return module.eval()


def record_modules(directory):
    """Return each pickle's (args, kwargs, output), by file name."""
    x0 = torch.randn(5, 4, 3)
    ids = torch.stack([torch.randint(size, (5,)) for size in FIELD_DIMS], dim=1)
    bags = torch.stack([ids, ids.flip(0)], dim=2), torch.rand(5, 4, 2)
    ragged = bags[0].flatten(), bags[1].flatten(), torch.full((5, 4), 2)
    modules = {
        "cin": (CIN(4, (6, 5), bias=True, activation="relu", split_half=True), (x0,), {}),
        "low_rank": (LowRankCIN(4, (6, 5), rank=2, bias=True, activation=nn.Tanh()), (x0,), {}),
        "xdeepfm": (XDeepFM(FIELD_DIMS, 3, (4, 4), (6, 5), fm=True, cin_fields=[0, 1, 3]), (ids,), {}),
        "batch_norm": (build_xdeepfm(FIELD_DIMS), ragged, {}),
        "functional": (FunctionalLayer(), (x0,), {}),
        "converted": (accelerate(FieldMajor(), strict=True), (x0,), {}),
        "converted_list": (
            accelerate(ListInput(), strict=True),
            (list(x0.split(1, dim=1)),),
            {"doubled": True},
        ),
        "converted_layer": (accelerate(SingleLayer(), strict=True), (x0.tanh(), x0), {}),
    }
    for module, _, _ in modules.values():
        randomize_parameters(module)
    for prefix, transform, names in (
        ("frozen", freeze, ("cin", "batch_norm", "converted")),
        ("fx", symbolic_trace, ("cin", "batch_norm", "functional", "converted")),
    ):
        modules |= {f"{prefix}_{name}": (transform(modules[name][0]), *modules[name][1:]) for name in names}

    cases = {}
    for name, (module, args, kwargs) in modules.items():
        # Call the module first, so that the pickle includes any state that it caches.
        cases[f"{name}.pickle"] = args, kwargs, module(*args, **kwargs).detach()
        torch.save(module, directory / f"{name}.pickle")
    for name in ("xdeepfm", "batch_norm"):
        torch.save(modules[name][0].state_dict(), directory / f"{name}.state")
    return cases


def record_program(directory):
    """Return an input, the program's output, and the gradient of the output's squared norm."""
    module, x0 = randomize_parameters(EveryStepKind()), torch.randn(5, 4, 32) / 4
    module(x0)
    program = torch.export.export(module, (x0,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it contains absolute paths
    torch.export.save(program, directory / "program.pt2")
    x0 = x0[:3].clone().requires_grad_()
    output = module(x0)
    (gradient,) = torch.autograd.grad(output.square().sum(), x0)
    return {"program": (x0.detach(), output.detach()), "program's gradient": gradient}


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir()
    torch.manual_seed(0)
    torch.save(
        record_modules(output_directory) | record_program(output_directory), output_directory / "expected.pt"
    )
    record_saved_models(output_directory)
