"""`python -m clod_torch` is the `clod` command."""

from clod_torch.cli import main

raise SystemExit(main())
