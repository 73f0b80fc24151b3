"""`help()` documents every public name and each of its parameters."""

import inspect
import re

import pytest

import xdeepfm_kernels
from xdeepfm_kernels.lowrank import LowRankLayer
from xdeepfm_kernels.model import FM
from xdeepfm_kernels.training.predictor import Predictor


def collect_public_objects():
    """Return `__all__`, the classes that users reach through it, and their public functions, by name."""
    top_level = {name: getattr(xdeepfm_kernels, name) for name in xdeepfm_kernels.__all__}
    top_level |= {cls.__name__: cls for cls in (FM, LowRankLayer, Predictor)}
    public_objects = dict(top_level)
    del public_objects["Predictor"]  # only `load` calls its constructor
    for owner_name, owner in top_level.items():
        if not (inspect.isclass(owner) or inspect.ismodule(owner)):
            continue
        for name in vars(owner):
            member = getattr(owner, name)
            if not name.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)):
                public_objects[f"{owner_name}.{name}"] = member
    return public_objects


PUBLIC_OBJECTS = collect_public_objects()


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_mentions_every_parameter(name):
    public_object = PUBLIC_OBJECTS[name]
    docstring = public_object.__doc__  # `inspect.getdoc` would accept one inherited from `nn.Module`
    assert docstring, f"{name} has no docstring"
    parameters = inspect.signature(public_object).parameters if callable(public_object) else {}
    undocumented = set(parameters) - {"self"} - set(re.findall(r"\w+", docstring))
    assert not undocumented, f"the docstring of {name} omits {sorted(undocumented)}"
