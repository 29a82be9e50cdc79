"""`draftsmith eval`, for a launcher.

python eval/benchmark.py --drafter runs/adaspec/drafter --policy tree:16 --out runs/tree-16
"""

from draftsmith.cli import main

if __name__ == "__main__":
    main("eval")
