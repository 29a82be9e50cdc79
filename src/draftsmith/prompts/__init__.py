"""Users' prompt files in, conversations out. Imports no torch."""

from draftsmith.prompts.conversation import Conversation, Message
from draftsmith.prompts.reader import print_prompts, read_prompts
from draftsmith.prompts.selection import Selection, select_prompts
from draftsmith.prompts.shapes import prompt_as_conversation
from draftsmith.prompts.source import Source

__all__ = [
    "Conversation",
    "Message",
    "Selection",
    "Source",
    "print_prompts",
    "prompt_as_conversation",
    "read_prompts",
    "select_prompts",
]
