def pytest_addoption(parser):
    group = parser.getgroup("xdeepfm-kernels")
    group.addoption("--tiny", action="store_true", help="shrink every workload, to check that the cases run")
    group.addoption("--compiled", action="store_true", help="include the compiled baselines")
    group.addoption("--device", default="cpu", help="cpu, cuda or cuda:N")
    group.addoption("--dtype", default="float32", choices=("float32", "bfloat16", "float16"))
