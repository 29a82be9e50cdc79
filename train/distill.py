"""`draftsmith run`, for a launcher.

accelerate launch train/distill.py --recipe adaspec --target HuggingFaceTB/SmolLM2-360M-Instruct
"""

from draftsmith.cli import main

if __name__ == "__main__":
    main("run")
