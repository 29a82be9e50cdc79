"""Makes the package behave as a later release might."""

from draftsmith.config import loader
from draftsmith.config.recipe import CorpusSettings, DrafterSettings, EvalSettings, Recipe, TrainSettings
from draftsmith.config.yaml_file import read_recipe_file, write_recipe_file
from draftsmith.pipeline import run_prompts, run_record


class LaterCorpus(CorpusSettings):
    top_p: float = 0.5
    new_key: int = 0


class LaterDrafter(DrafterSettings):
    new_key: int | None = None


class LaterTrain(TrainSettings):
    max_grad_norm: float = 0.01
    new_key: int = 0


class LaterEval(EvalSettings):
    new_key: int = 0


class LaterRecipe(Recipe):
    new_key: int = 0
    corpus: LaterCorpus = LaterCorpus()
    drafter: LaterDrafter = LaterDrafter()
    train: LaterTrain = LaterTrain()
    stages: dict[str, LaterTrain] = {"draft": LaterTrain()}  # noqa: RUF012
    eval: LaterEval = LaterEval()


def change_recipes(monkeypatch, folder):
    """Change two defaults, add a key to most sections, and edit every built-in recipe."""
    paths = {}
    for name, path in loader.built_in_recipes().items():
        content = read_recipe_file(path)
        content["new_key"] = 7
        content["corpus"] |= {"top_k": 3, "new_key": 7}
        content["train"] |= {"learning_rate": 0.05, "new_key": 7}
        paths[name] = folder / f"{name}.yaml"
        write_recipe_file(paths[name], content)
    monkeypatch.setattr(loader, "built_in_recipes", lambda: paths)
    monkeypatch.setattr(loader, "Recipe", LaterRecipe)
    monkeypatch.setattr(run_record, "Recipe", LaterRecipe)


def change_prompt_choice(monkeypatch):
    """Sample other prompts for the corpus, and lose one of the evaluation prompts."""
    select_prompts = run_prompts.select_prompts
    evaluation_prompts = run_prompts.evaluation_prompts

    def select_others(sources, rows, seed, exclude):
        return select_prompts(sources, rows, seed + 1, exclude)

    def all_but_one(settings, seed):
        prompts, keys = evaluation_prompts(settings, seed)
        return prompts[1:], keys - {prompts[0].key}

    monkeypatch.setattr(run_prompts, "select_prompts", select_others)
    monkeypatch.setattr(run_prompts, "evaluation_prompts", all_but_one)
