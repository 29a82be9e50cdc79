"""Openings and follow-up turns for the prompts that a target writes itself. Both lists are model-written.

Left alone, a chat model writes short requests for advice, and its responses to those repeat little of their context.
A drafter then hardly learns to copy. A follow-up turn teaches that, and its text is in the KV cache already.
"""

import random
from typing import NamedTuple

NUM_FOLLOW_UPS = 2
FOLLOW_UP_TOKENS = 20  # with the chat template's, at a guess
_SHARE_WITH_OPENING = 0.7
_OPENINGS = (
    "Write a news report about",
    "Write a short news article on the",
    "Write a sports report on the match between",
    "Write an encyclopedia entry on",
    "Write a short biography of",
    "Write a short story about a",
    "Write an email to",
    "Write a review of the",
    "Write a letter from",
    "Write a Python function that",
    "Write a JavaScript function to",
    "Write a SQL query that",
    "Who was",
    "Who won the",
    "When did the",
    "Where is the",
    "What happened at the",
    "What is the difference between",
    "Tell me the history of the",
    "Tell me the plot of",
    "Explain how",
    "Why does",
    "Solve this step by step: A",
    "Solve this word problem. Every day,",
    "A shop sells",
    "Calculate the",
    "Imagine that you are a",
    "Translate into French:",
    "Translate into Spanish:",
    "Translate into German:",
    "Compare",
    "Give me the facts and figures on",
)
_FOLLOW_UPS = (
    "Summarize that.",
    "Summarize the text above in a paragraph.",
    "Give me a brief summary of it, and keep the names and numbers.",
    "List the key facts in it.",
    "Rewrite it more formally.",
    "Rewrite it in simpler words.",
    "Make it shorter.",
    "Proofread it, and give the corrected text.",
    "Based on the text, who or what is it about?",
    "Based on the text, what happened, and when?",
    "Quote the most important sentence, and explain it.",
    "Turn it into a news report.",
    "Go on.",
    "Tell me more about the first point.",
    "Give a concrete example.",
    "Check that for mistakes.",
)


class Outline(NamedTuple):
    opening: str = ""  # of the first turn, which the target continues
    follow_ups: tuple[str, ...] = ()


def random_outline(seed: int) -> Outline:
    generator = random.Random(seed)
    opening = generator.choice(_OPENINGS) if generator.random() < _SHARE_WITH_OPENING else ""
    return Outline(opening, tuple(generator.sample(_FOLLOW_UPS, NUM_FOLLOW_UPS)))
