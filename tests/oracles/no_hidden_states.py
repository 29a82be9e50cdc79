"""Lists the architectures that an engine implements without passing their hidden states to a drafter.

    python no_hidden_states.py [SGLANG_PACKAGE] > src/draftsmith/export/no_hidden_states.json

It runs in vLLM's environment, and asks vLLM's own classes. SGLang needs a GPU to import, so its source is read.
An architecture that cannot be judged is left out, and so is never refused.
"""

import ast
import json
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path

from transformers.models.auto import modeling_auto as auto

KNOWN = {*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(), *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values()}


def vllm_support():
    from vllm.model_executor.models import ModelRegistry
    from vllm.model_executor.models.interfaces import supports_eagle3

    support = {}
    for name in sorted(KNOWN & ModelRegistry.models.keys()):
        with suppress(Exception):  # Some import packages that are not installed.
            support[name] = supports_eagle3(ModelRegistry.models[name].load_model_cls())
    return support


def sglang_lacking(package, method):
    classes, served = {}, set()
    for path in Path(package, "srt").rglob("*.py"):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ClassDef):
                classes.setdefault(node.name, []).append(node)
            elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "EntryClass":
                served |= {name.id for name in ast.walk(node.value) if isinstance(name, ast.Name)}

    def may_have_it(name, seen=()):
        if name in ("Module", *seen):
            return False
        return name not in classes or any(
            method in ast.unparse(node)
            or "__getattr__" in ast.unparse(node)
            or any(may_have_it(ast.unparse(base).split(".")[-1], (*seen, name)) for base in node.bases)
            for node in classes[name]
        )

    return sorted(name for name in served & KNOWN if not may_have_it(name))


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        support = vllm_support()
    lists = {"vllm": [name for name, is_supported in support.items() if not is_supported]}
    for package in sys.argv[1:]:
        lists |= {
            f"sglang {kind}": sglang_lacking(package, f"set_{kind}_layers_to_capture") for kind in ("eagle3", "dflash")
        }
    print(json.dumps(lists, indent=1))
