"""`python -m xdeepfm_kernels` is the `xdeepfm-kernels` command."""

from .cli import main

raise SystemExit(main())
