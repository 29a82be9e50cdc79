"""`draftsmith publish`, for a launcher.

python export/publish.py runs/mine/drafter --repo OWNER/NAME --dry-run
"""

from draftsmith.cli import main

if __name__ == "__main__":
    main("publish")
