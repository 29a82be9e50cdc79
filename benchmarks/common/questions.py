"""Short questions from prompt files, and the counts of a drafter that is replayed on the target's responses to them."""

from collections.abc import Collection, Sequence

from common.engines import PretrainedTarget
from draftsmith.drafters.base import Drafter
from draftsmith.engine.multi_turn import first_prompt_messages
from draftsmith.engine.replay import ReplayEngine, TargetTrace
from draftsmith.engine.request import Request, RequestOutput
from draftsmith.eval.statistics import count_prompt
from draftsmith.prompts import Conversation, PromptSource, select_prompts
from draftsmith.report.schema import PromptCounts

MAX_QUESTION_TOKENS = 72
MAX_NEW_TOKENS = 128


def short_questions(
    target: PretrainedTarget, files: Sequence[str], count: int, seed: int, exclude: Collection[int] = ()
) -> list[Request]:
    """Return a seeded sample of `count` short first turns from each file, without the prompt keys in `exclude`."""
    requests = []
    for file in files:
        prompts = []
        for conversation in select_prompts([PromptSource(path=file)], None, seed):
            question = Conversation(first_prompt_messages(conversation))
            token_ids = target.spec.tokenizer.encode(question.messages[-1]["content"], add_special_tokens=False)
            if len(token_ids) <= MAX_QUESTION_TOKENS and question.key not in exclude:
                prompts.append(target.encode(question))
        requests += [Request(prompt, MAX_NEW_TOKENS) for prompt in prompts[:count]]
    return requests


def replay(
    target: PretrainedTarget, outputs: Sequence[RequestOutput], drafter: Drafter, policy: str
) -> list[RequestOutput]:
    trace = TargetTrace.for_drafters(target.model, outputs, [drafter])
    return ReplayEngine(target.model, trace, target.engine(drafter, policy).config, drafter, batch_size=64).run()


def counts_of(outputs: Sequence[RequestOutput]) -> list[PromptCounts]:
    return [count_prompt([output], prompt_key=output.index) for output in outputs]
