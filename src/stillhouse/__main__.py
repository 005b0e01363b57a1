"""`python -m stillhouse`, which is also how `torchrun -m` starts it."""

from stillhouse.cli import main

main()
