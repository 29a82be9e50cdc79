"""A model in a folder or on the Hub: all that is known without its weights, and how to load them."""

import copy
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
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils.hub import cached_file

from draftsmith.errors import DraftsmithError
from draftsmith.models import hub_kernels
from draftsmith.models.hardware import Hardware
from draftsmith.models.introspection import Patch, UnsupportedModelError, find_decoder, find_layers, patched
from draftsmith.utils.files import fingerprint

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


class ModelSpec:
    """The name may be that of a causal language model, of a multimodal one, or of a LoRA adapter on one."""

    def __init__(self, name: str, hardware: Hardware) -> None:
        self.name = name
        self.hardware = hardware
        self._options: dict[str, Any] = {"trust_remote_code": hardware.runtime.trust_remote_code}
        adapter_file = find_file(name, "adapter_config.json")
        with _explain_loading_errors(name):
            self.base = json.loads(adapter_file.read_text())["base_model_name_or_path"] if adapter_file else name
        config_file = find_file(self.base, "config.json")
        if not config_file:
            raise DraftsmithError(
                f"No model found at {self.base!r}. Give a Hub id (and check the network, if it is not "
                "downloaded yet), or a folder that holds config.json."
            )
        self._folders = [file.parent for file in (config_file, adapter_file) if file]
        with _explain_loading_errors(name):
            self._whole_config = AutoConfig.from_pretrained(self.base, **self._options, **hub_kernels.config_options())
            self.config = self._whole_config.get_text_config()
            tokenizer_name = name if find_file(name, "tokenizer_config.json") else self.base
            self.tokenizer: Any = AutoTokenizer.from_pretrained(tokenizer_name, **self._options)
            # Older multimodal checkpoints keep their only template with the processor.
            if not self.tokenizer.chat_template and (path := find_file(tokenizer_name, "chat_template.json")):
                self.tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise DraftsmithError(f"{name} holds no tokenizer. Save the model's tokenizer beside its weights.")
        config_class = type(self._whole_config)
        is_multimodal = config_class in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        # Where both classes exist, the causal one may leave out the vision tower.
        has_causal_class = config_class in MODEL_FOR_CAUSAL_LM_MAPPING
        self._auto_class: Any = (
            AutoModelForImageTextToText if is_multimodal and not has_causal_class else AutoModelForCausalLM
        )

    @property
    def location(self) -> str:
        """The Hub id, or the absolute path, which holds from any working folder."""
        folder = Path(self.name)
        return str(folder.resolve()) if folder.is_dir() else self.name

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """Chat models often name their end-of-turn token in only one of three places, so all three count."""
        stated = [self.tokenizer.eos_token_id, getattr(self.config, "eos_token_id", None)]
        for name in {self.name, self.base}:
            if find_file(name, "generation_config.json"):
                with _explain_loading_errors(name):
                    stated.append(GenerationConfig.from_pretrained(name).eos_token_id)
        lists = [ids if isinstance(ids, list) else [ids] for ids in stated if ids is not None]
        return frozenset(token for ids in lists for token in ids)

    @cached_property
    def tokenizer_digest(self) -> str:
        return fingerprint(sorted(self.tokenizer.get_vocab().items()))

    @cached_property
    def revision(self) -> str:
        """Return the Hub commit, or a digest of a folder's model files. Either changes when the weights do."""
        return "+".join(map(revision_of, self._folders))

    @cached_property
    def signature(self) -> dict[str, int | str]:
        """A drafter that reads hidden states fits every target of one signature, such as a model's fine-tunes."""
        added = self.tokenizer.get_added_vocab()  # a fine-tune may add special tokens
        base_vocab = [(token, token_id) for token, token_id in self.tokenizer.get_vocab().items() if token not in added]
        return {
            "width": self.config.hidden_size,
            "layers": self.config.num_hidden_layers,
            "vocabulary": self.config.vocab_size,
            "tokenizer": fingerprint(sorted(base_vocab)),
        }

    @cached_property
    def takes_images(self) -> bool:
        is_multimodal = type(self._whole_config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        return is_multimodal and self.image_token_id is not None and self._processor_name is not None

    @property
    def image_token_id(self) -> int | None:
        return getattr(self._whole_config, "image_token_id", None)

    @cached_property
    def processor(self) -> Any:
        with _explain_loading_errors(f"the image processor of {self.name}"):
            return AutoProcessor.from_pretrained(self._processor_name, **self._options)

    @cached_property
    def _processor_name(self) -> str | None:
        names = (name for name in (self.name, self.base) for file in _PROCESSOR_FILES if find_file(name, file))
        return next(names, None)

    @cached_property
    def meta_model(self) -> Any:
        with _explain_loading_errors(self.name), torch.device("meta"):
            return self._auto_class.from_config(copy.deepcopy(self._whole_config), **self._options)

    @property
    def num_layers(self) -> int:
        """A config may count otherwise. LongCat's counts each layer twice, since each attends twice."""
        try:
            return len(find_layers(find_decoder(self.meta_model)))
        except UnsupportedModelError as error:
            raise DraftsmithError(f"Cannot read the hidden states of {self.name}: {error}.") from error

    @property
    def architectures(self) -> list[str]:
        return self._whole_config.architectures or []

    @property
    def parameter_count(self) -> int:
        return self.meta_model.num_parameters()

    def shares_tokenizer(self, other: "ModelSpec") -> bool:
        """Compare the tokens, not their number. A chat model may add special tokens after its base model's."""
        smaller, larger = sorted((self.tokenizer, other.tokenizer), key=len)
        smaller_vocab = smaller.get_vocab()
        larger_vocab = larger.get_vocab()
        extra_tokens = larger_vocab.keys() - smaller_vocab.keys()
        return smaller_vocab.items() <= larger_vocab.items() and extra_tokens <= larger.get_added_vocab().keys()

    def check_quantization(self) -> None:
        """transformers loads the weights of a method that it does not know without their scales, and only warns."""
        method = (getattr(self._whole_config, "quantization_config", None) or {}).get("quant_method")
        # bitsandbytes is listed once for each of its precisions.
        if method and method not in (*AUTO_QUANTIZER_MAPPING, "bitsandbytes"):
            raise DraftsmithError(
                f"{self.name} is quantized with {method}, which transformers cannot load. "
                "Give the unquantized model. A drafter that is trained for it also fits the quantized one."
            )

    def load_embeddings_and_head(self) -> Any:
        """Return the transformers model in its stored dtype, without its decoder layers, to save memory."""
        return self._load_without_layers(type(self.meta_model), "auto")

    def with_vision_encoder(self, model: Any) -> Any:
        """Return the multimodal model that shares the weights of `model`, which may have been loaded for text alone."""
        multimodal_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(self._whole_config)]
        if isinstance(model, multimodal_class):
            return model
        base = self if self.base == self.name else ModelSpec(self.base, self.hardware)
        whole = base._load_without_layers(multimodal_class, model.dtype).requires_grad_(False)
        names = {module: name for name, module in whole.named_modules()}
        whole.set_submodule(names[whole.get_output_embeddings()], model.get_output_embeddings())
        whole.set_submodule(names[find_decoder(whole)], find_decoder(model))
        return whole

    def _load_without_layers(self, whole_class: Any, dtype: torch.dtype | str) -> Any:
        def init_without_layers(model: Any, *args: Any, **kwargs: Any) -> None:
            whole_class.__init__(model, *args, **kwargs)
            layers = find_layers(find_decoder(model))
            num_kept = 0
            if self.base != self.name:  # peft refuses an adapter unless it finds its modules in some kind of layer
                kinds = [dict(layer.named_modules()).keys() for layer in layers]
                num_kept = 1 + max(map(kinds.index, kinds))
            del layers[num_kept:]

        # transformers finds a class's rules for renaming weights by its name and its module.
        attributes = {"__init__": init_without_layers, "__module__": whole_class.__module__}
        # It would list each weight of the missing layers as unexpected.
        with patched([Patch(logging.getLogger("transformers.modeling_utils"), "disabled", True)]):
            return self._load(type(whole_class.__name__, (whole_class,), attributes), dtype)

    def load(self, dtype: torch.dtype | str | None = None, spread: bool = False, adapter: Path | None = None) -> Any:
        """Return the unmodified transformers model, with its own adapter and then `adapter` merged in."""
        self.check_quantization()
        return self._load(self._auto_class, dtype, spread, adapter)

    def _load(
        self, model_class: Any, dtype: torch.dtype | str | None, spread: bool = False, adapter: Path | None = None
    ) -> Any:
        options = hub_kernels.config_options() | hub_kernels.quantization_options(self.name, self._whole_config)
        with _explain_loading_errors(self.name):
            loaded: Any = model_class.from_pretrained(
                self.base,
                dtype=dtype or self.hardware.dtype,
                device_map="auto" if spread else self.hardware.device,
                use_safetensors=None if self.hardware.runtime.allow_pickle else True,
                output_loading_info=True,
                **self._options | options,
            )
            model, loading_info = loaded
            if missing := sorted(loading_info["missing_keys"]):
                raise DraftsmithError(
                    f"{self.base} lacks {len(missing)} weight(s), such as {missing[0]}, which would be "
                    "left random. Give a whole causal language model."
                )
            if self.base != self.name:
                model = self._merge_adapter(model, self.name)
            if adapter:
                model = self._merge_adapter(model, str(adapter))
        if spread and {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()):
            raise DraftsmithError(f"{self.name} does not fit on the visible GPUs together. Add GPUs.")
        return model.eval()

    def _merge_adapter(self, model: Any, name: str) -> Any:
        from peft import PeftModel  # slow to import, and seldom needed

        if not (self.hardware.runtime.allow_pickle or find_file(name, "adapter_model.safetensors")):
            raise OSError("no adapter_model.safetensors")
        return PeftModel.from_pretrained(model, name).merge_and_unload()


def revision_of(folder: Path) -> str:
    if folder.parent.name == "snapshots":
        return folder.name
    # Each weight file is sampled in 256 places, because reading 140 GB at every start would take minutes.
    digest = hashlib.sha256()
    for pattern in ("config.json", "adapter_config.json", "*.safetensors", "*model*.bin", "medusa*.pt"):
        for path in sorted(folder.glob(pattern)):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(size // 256, 2**16)):
                    file.seek(offset)
                    digest.update(file.read(2**16))
    return digest.hexdigest()[:16]


def find_file(name: str, filename: str) -> Path | None:
    """Return a file of a model's folder or Hub repository, or None if it has no such file."""
    if Path(name).is_dir():
        path = Path(name, filename)
        return path if path.is_file() else None
    with _explain_loading_errors(name):
        found = cached_file(
            name, filename, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
        )
    return Path(found) if found else None


@contextmanager
def _explain_loading_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, ImportError, SafetensorError, UnsupportedModelError) as error:
        causes = (error, error.__cause__, error.__context__)
        text = str(error).strip()
        if any(isinstance(cause, GatedRepoError) for cause in causes):
            reason = f"it is gated. Ask for access at https://huggingface.co/{name}, then run `hf auth login`."
        elif any(isinstance(cause, RepositoryNotFoundError | HFValidationError) for cause in causes):
            reason = "no such folder or Hub model. Check the name; for a private model, run `hf auth login`."
        elif isinstance(error, ImportError) and "torchvision" in text.lower():
            reason = "it needs torchvision. Install the version that goes with your torch."
        elif "trust_remote_code" in text:
            reason = "it needs code from its repository. If you trust that, pass --trust-remote-code."
        elif isinstance(error, OSError) and "safetensors" in text:
            reason = "it has no safetensors weights. If you trust its pickled ones, pass --allow-pickle."
        else:
            reason = text.partition("\n")[0]
        raise DraftsmithError(f"Cannot load {name}: {reason}") from error
