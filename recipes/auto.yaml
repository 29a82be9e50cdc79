# The default. It picks the method for the target and the engine, and sizes it for the budget. docs/budgets.md says how.
extends: eagle3          # or mtp, dflash, distillspec, or the family of --draft
description: The method and the sizes that suit your target, engine and budget.
budget: auto             # ten minutes on a CPU, and an hour on a GPU
