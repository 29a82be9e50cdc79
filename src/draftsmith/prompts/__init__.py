"""Reads users' prompt files into conversations. This package does not import torch."""

from draftsmith.config.prompt_source import PromptSource
from draftsmith.prompts.conversation import Conversation, Message
from draftsmith.prompts.pool import PromptPool, select_prompts
from draftsmith.prompts.reader import print_prompts, read_prompts
from draftsmith.prompts.selection import Selection, files_digest
from draftsmith.prompts.shapes import prompt_as_conversation

__all__ = [
    "Conversation",
    "Message",
    "PromptPool",
    "PromptSource",
    "Selection",
    "files_digest",
    "print_prompts",
    "prompt_as_conversation",
    "read_prompts",
    "select_prompts",
]
