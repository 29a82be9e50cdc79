"""`draftsmith export`, for a launcher.

python export/package.py runs/mine/drafter --format vllm --out mine-vllm
"""

from draftsmith.cli import main

if __name__ == "__main__":
    main("export")
