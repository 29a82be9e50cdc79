"""A model as it lies in a folder or on the Hub. All but `load` is known without its weights."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils.hub import cached_file

from draftsmith.errors import DraftsmithError
from draftsmith.models import hub_kernels
from draftsmith.models.hardware import Hardware
from draftsmith.models.introspection import patched


class ModelSpec:
    """A causal language model, or a LoRA adapter on one."""

    def __init__(self, name: str, hardware: Hardware) -> None:
        self.name, self.hardware = name, hardware
        self._options: dict[str, Any] = {"trust_remote_code": hardware.runtime.trust_remote_code}
        adapter = find_file(name, "adapter_config.json")
        with _explained(name):
            self.base = json.loads(adapter.read_text())["base_model_name_or_path"] if adapter else name
        if not (config := find_file(self.base, "config.json")):
            raise DraftsmithError(
                f"No model found at {self.base!r}. Give a Hub id (and check the network, if it is not "
                "downloaded yet), or a folder that holds config.json."
            )
        self._folders = [file.parent for file in (config, adapter) if file]
        with _explained(name):
            self._whole_config = self._read_config()
            self.config = self._whole_config.get_text_config()
            tokenizer = name if find_file(name, "tokenizer_config.json") else self.base
            self.tokenizer: Any = AutoTokenizer.from_pretrained(tokenizer, **self._options)
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise DraftsmithError(f"{name} holds no tokenizer. Save the model's tokenizer beside its weights.")

    @property
    def location(self) -> str:
        """Its name, good from any working folder."""
        return str(folder.resolve()) if (folder := Path(self.name)).is_dir() else self.name

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """Chat models often name their end of turn in only one of these places."""
        named = [self.tokenizer.eos_token_id, getattr(self.config, "eos_token_id", None)]
        for name in {self.name, self.base}:
            if find_file(name, "generation_config.json"):
                with _explained(name):
                    named.append(GenerationConfig.from_pretrained(name).eos_token_id)
        lists = [ids if isinstance(ids, list) else [ids] for ids in named if ids is not None]
        return frozenset(token for ids in lists for token in ids)

    @cached_property
    def tokenizer_digest(self) -> str:
        return _digest(json.dumps(sorted(self.tokenizer.get_vocab().items())).encode())

    @cached_property
    def revision(self) -> str:
        """Changes when the weights do: the Hub commit, or a digest of a folder's model files."""
        return "+".join(map(revision_of, self._folders))

    @cached_property
    def shape(self) -> dict[str, int | str]:
        """What a drafter that reads the model's states depends on. A fine-tune may add special tokens."""
        added = self.tokenizer.get_added_vocab()
        words = sorted(item for item in self.tokenizer.get_vocab().items() if item[0] not in added)
        return {
            "width": self.config.hidden_size,
            "layers": self.config.num_hidden_layers,
            "vocabulary": self.config.vocab_size,
            "tokenizer": _digest(json.dumps(words).encode()),
        }

    @cached_property
    def skeleton(self) -> Any:
        """The model's modules, without weights."""
        with _explained(self.name), torch.device("meta"):
            return AutoModelForCausalLM.from_config(self.config, **self._options)

    @property
    def parameter_count(self) -> int:
        return self.skeleton.num_parameters()

    def shares_tokenizer(self, other: "ModelSpec") -> bool:
        """Compares token maps, not sizes. A chat model may add special tokens after its base model's."""
        short, long = sorted((self.tokenizer, other.tokenizer), key=len)
        theirs, added = long.get_vocab(), long.get_added_vocab()
        ours = short.get_vocab()
        return ours.items() <= theirs.items() and theirs.keys() - ours.keys() <= added.keys()

    def load_ends(self) -> Any:
        """Its embeddings and head as they are stored, with a single layer between them to save memory."""
        config = self._read_config()
        text = config.get_text_config()
        text.num_hidden_layers = 1
        if "layer_types" in vars(text):
            text.layer_types = text.layer_types and text.layer_types[:1]
        # transformers would list each of the other layers' weights as unexpected.
        with patched([(logging.getLogger("transformers.modeling_utils"), "disabled", True)]):
            return self.load("auto", config=config)

    def load(
        self, dtype: torch.dtype | str | None = None, spread: bool = False, adapter: Path | None = None, **options: Any
    ) -> Any:
        """The stock transformers model, with its own adapter and then `adapter` merged in."""
        allow_pickle = self.hardware.runtime.allow_pickle
        options |= hub_kernels.config_options() | hub_kernels.quantization_options(self.name, self._whole_config)
        with _explained(self.name):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.base,
                dtype=dtype or self.hardware.dtype,
                device_map="auto" if spread else self.hardware.device,
                use_safetensors=None if allow_pickle else True,
                output_loading_info=True,
                **self._options | options,
            )
            model, report = loaded
            if missing := sorted(report["missing_keys"]):
                raise DraftsmithError(
                    f"{self.base} lacks {len(missing)} weight(s), such as {missing[0]}, which would be "
                    "left random. Give a whole causal language model."
                )
            own = [self.name] if self.base != self.name else []
            for name in [*own, str(adapter)] if adapter else own:
                from peft import PeftModel  # slow to import, and seldom needed

                if not (allow_pickle or find_file(name, "adapter_model.safetensors")):
                    raise OSError("no adapter_model.safetensors")
                model = PeftModel.from_pretrained(model, name).merge_and_unload()
        if {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()) and spread:
            raise DraftsmithError(f"{self.name} does not fit on the visible GPUs together. Add GPUs.")
        return model.eval()

    def _read_config(self) -> Any:
        return AutoConfig.from_pretrained(self.base, **self._options, **hub_kernels.config_options())


def revision_of(folder: Path) -> str:
    return folder.name if folder.parent.name == "snapshots" else _folder_digest(folder)


def find_file(name: str, filename: str) -> Path | None:
    """A file of a model's folder or Hub repository, if it has one."""
    if (folder := Path(name)).is_dir():
        return folder / filename if (folder / filename).is_file() else None
    with _explained(name):
        found = cached_file(
            name, filename, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
        )
    return Path(found) if found else None


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turns the loaders' many exceptions into one message with the mend."""
    try:
        yield
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        causes = (error, error.__cause__, error.__context__)
        text = str(error).strip()
        if any(isinstance(cause, GatedRepoError) for cause in causes):
            reason = f"it is gated. Ask for access at https://huggingface.co/{name}, then run `hf auth login`."
        elif any(isinstance(cause, RepositoryNotFoundError | HFValidationError) for cause in causes):
            reason = "no such folder or Hub model. Check the name; for a private model, run `hf auth login`."
        elif "trust_remote_code" in text:
            reason = "it needs code from its repository. If you trust that, pass --trust-remote-code."
        elif isinstance(error, OSError) and "safetensors" in text:
            reason = "it has no safetensors weights. If you trust its pickled ones, pass --allow-pickle."
        else:
            reason = text.partition("\n")[0]
        raise DraftsmithError(f"Cannot load {name}: {reason}") from error


def _folder_digest(folder: Path) -> str:
    """Samples each weight file in 256 places: reading 140 GB at every start would take minutes."""
    parts = []
    for pattern in ("config.json", "adapter_config.json", "*.safetensors", "*model*.bin", "medusa*.pt"):
        for path in sorted(folder.glob(pattern)):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(size // 256, 2**16)):
                    file.seek(offset)
                    parts.append(file.read(2**16))
    return _digest(b"".join(parts))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
