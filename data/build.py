"""`draftsmith corpus`, for a launcher.

python data/build.py --recipe distillspec --prompts prompts.jsonl --out runs/mine
"""

from draftsmith.cli import main

if __name__ == "__main__":
    main("corpus")
