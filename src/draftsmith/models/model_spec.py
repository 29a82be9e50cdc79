"""A model in a folder or on the Hub: all that is known without its weights, and how to load them."""

import copy
import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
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

from draftsmith.errors import DraftsmithError
from draftsmith.models import hub_kernels, introspection, quantization
from draftsmith.models.adapter import CONFIG_FILE as ADAPTER_CONFIG_FILE
from draftsmith.models.adapter import Adapter
from draftsmith.models.hardware import Hardware
from draftsmith.models.introspection import Patch, UnsupportedModelError, find_decoder, find_layers, patched
from draftsmith.models.model_files import (
    check_weight_file,
    explain_loading_errors,
    find_file,
    indexed_weight_files,
    revision_of,
    where_to_load,
)
from draftsmith.utils.files import fingerprint

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_MAX_LAYERS = 1024
# The settings of a generation config that we do not apply, each with the value at which it has no effect.
_IGNORED_SETTINGS = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "suppress_tokens": [], "bad_words_ids": []}


class ModelSpec:
    """The name may be that of a causal language model, of a multimodal one, or of a LoRA adapter on one."""

    def __init__(self, name: str, hardware: Hardware) -> None:
        self.name = name
        self.hardware = hardware
        self._options: dict[str, Any] = {"trust_remote_code": hardware.runtime.trust_remote_code}
        adapter_file = find_file(name, ADAPTER_CONFIG_FILE)
        self._adapter = Adapter(name, adapter_file, hardware.runtime.allow_pickle) if adapter_file else None
        self.base = self._adapter.base if self._adapter else name
        config_file = self._adapter.base_config_file() if self._adapter else find_file(name, "config.json")
        if not config_file:
            raise DraftsmithError(
                f"No model found at {name!r}. Give a Hub id (and check the network, if it is not "
                f"downloaded yet), or a folder that holds config.json or {ADAPTER_CONFIG_FILE}."
            )
        self._folders = [file.parent for file in (config_file, adapter_file) if file]
        with explain_loading_errors(name):
            _check_num_layers(name, json.loads(config_file.read_bytes()))
            self._whole_config = AutoConfig.from_pretrained(
                where_to_load(self.base), **self._options, **hub_kernels.config_options()
            )
            self.config = self._whole_config.get_text_config()
            tokenizer_name = name if find_file(name, "tokenizer_config.json") else self.base
            self.tokenizer: Any = AutoTokenizer.from_pretrained(where_to_load(tokenizer_name), **self._options)
            # Older multimodal checkpoints keep their only template with the processor.
            if not self.tokenizer.chat_template and (path := find_file(tokenizer_name, "chat_template.json")):
                self.tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise DraftsmithError(f"{name} holds no tokenizer. Save the model's tokenizer beside its weights.")
        if self._adapter and self._adapter.vocab_size:
            self.config.vocab_size = self._adapter.vocab_size
        config_class = type(self._whole_config)
        is_multimodal = config_class in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        # Where both classes exist, the causal one may leave out the vision tower.
        is_causal = config_class in MODEL_FOR_CAUSAL_LM_MAPPING
        if self._adapter and self._adapter.is_for_multimodal_class:
            is_causal = False
        self._auto_class: Any = AutoModelForImageTextToText if is_multimodal and not is_causal else AutoModelForCausalLM

    def on_hardware(self, hardware: Hardware) -> "ModelSpec":
        spec = copy.copy(self)
        spec.hardware = hardware
        return spec

    @property
    def location(self) -> str:
        """The Hub id, or the absolute path, which holds from any working folder."""
        folder = Path(self.name)
        return str(folder.resolve()) if folder.is_dir() else self.name

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """Chat models often name their end-of-turn token in only one of three places, so all three count."""
        stated = [self.tokenizer.eos_token_id, getattr(self.config, "eos_token_id", None)]
        stated += [config.eos_token_id for config in self._generation_configs]
        lists = [ids if isinstance(ids, list) else [ids] for ids in stated if ids is not None]
        return frozenset(token for ids in lists for token in ids)

    @property
    def ignored_settings(self) -> list[str]:
        """Return the settings of the generation config that change the logits, which Draftsmith's engine ignores."""
        return [
            setting
            for setting, neutral in _IGNORED_SETTINGS.items()
            if any(getattr(config, setting, None) not in (None, neutral) for config in self._generation_configs)
        ]

    @cached_property
    def _generation_configs(self) -> list[GenerationConfig]:
        configs = []
        for name in {self.name, self.base}:
            if find_file(name, "generation_config.json"):
                with explain_loading_errors(name):
                    configs.append(GenerationConfig.from_pretrained(where_to_load(name)))
        return configs

    @cached_property
    def tokenizer_digest(self) -> str:
        return fingerprint(sorted(self.tokenizer.get_vocab().items()))

    @cached_property
    def revision(self) -> str:
        """Return the Hub commit, or a digest of a folder's model files. Either changes when the weights do."""
        return "+".join(map(revision_of, self._folders))

    def keep_older_revision(self, recorded: object) -> None:
        """Older releases took the name of a folder under `snapshots/` for its revision, and their runs keep that."""
        if recorded == "+".join(
            each.name if each.parent.name == "snapshots" else revision_of(each) for each in self._folders
        ):
            self.revision = str(recorded)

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
        with explain_loading_errors(f"the image processor of {self.name}"):
            return AutoProcessor.from_pretrained(where_to_load(self._processor_name or self.name), **self._options)

    @cached_property
    def _processor_name(self) -> str | None:
        names = (name for name in (self.name, self.base) for file in _PROCESSOR_FILES if find_file(name, file))
        return next(names, None)

    @cached_property
    def meta_model(self) -> Any:
        with explain_loading_errors(self.name), torch.device("meta"):
            return self._auto_class.from_config(copy.deepcopy(self._whole_config), **self._options)

    @property
    def num_layers(self) -> int:
        """A config may count otherwise. LongCat's counts each layer twice, since each attends twice."""
        try:
            return len(find_layers(find_decoder(self.meta_model)))
        except UnsupportedModelError as error:
            raise DraftsmithError(f"Cannot read the hidden states of {self.name}: {error}.") from error

    @property
    def unsupported_layers(self) -> str | None:
        """Say why the model will be decoded on transformers' own cache, as far as that is known without its weights."""
        with suppress(DraftsmithError):
            if self.num_layers != self.config.num_hidden_layers:
                return "a layer of it attends twice"
        return introspection.unsupported_layers(self.config)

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
        with explain_loading_errors(self.name):
            quantization.check_quantization(self.name, self._whole_config)

    def load_embeddings_and_head(self) -> Any:
        """Return the transformers model in its stored dtype, without its decoder layers, to save memory."""
        spec = self
        if not self._adapter and quantization.is_only_in_layers(self.base, self._whole_config):
            spec = copy.copy(self)  # It then needs no support for the method, which perhaps only vLLM has.
            spec._whole_config = quantization.without_quantization(self._whole_config)
            spec._options = self._options | {"config": quantization.without_quantization(self.meta_model.config)}
        return spec._load_without_layers(type(self.meta_model), "auto")

    def load_layers(self, layer_ids: Sequence[int]) -> Any:
        """Return the transformers model with only these decoder layers, whose weights alone are read."""
        model = self._load_without_layers(type(self.meta_model), "auto", layer_ids)
        layers = find_layers(find_decoder(model))
        for layer_id in sorted(set(range(len(layers))) - set(layer_ids), reverse=True):
            del layers[layer_id]
        return model

    def with_vision_encoder(self, model: Any) -> Any:
        """Return the multimodal model that shares the weights of `model`, which may have been loaded for text alone."""
        multimodal_class: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(self._whole_config)]
        if isinstance(model, multimodal_class):
            return model
        base = ModelSpec(self.base, self.hardware) if self._adapter else self
        whole = base._load_without_layers(multimodal_class, model.dtype).requires_grad_(False)
        names = {module: name for name, module in whole.named_modules()}
        whole.set_submodule(names[whole.get_output_embeddings()], model.get_output_embeddings())
        whole.set_submodule(names[find_decoder(whole)], find_decoder(model))
        return whole

    def _load_without_layers(self, whole_class: Any, dtype: torch.dtype | str, kept: Sequence[int] = ()) -> Any:
        def init_without_layers(model: Any, *args: Any, **kwargs: Any) -> None:
            whole_class.__init__(model, *args, **kwargs)
            layers = find_layers(find_decoder(model))
            num_kept = 0
            if self._adapter:  # peft refuses an adapter unless it finds its modules in some kind of layer
                kinds = [dict(layer.named_modules()).keys() for layer in layers]
                num_kept = 1 + max(map(kinds.index, kinds))
            for layer_id in set(range(num_kept, len(layers))) - set(kept):
                layers[layer_id] = torch.nn.Identity()  # The others keep the indices that name their weights.
            del layers[max(num_kept, max(kept, default=-1) + 1) :]

        # transformers finds a class's rules for renaming weights by its name and its module.
        attributes = {"__init__": init_without_layers, "__module__": whole_class.__module__}
        # It would list each weight of the missing layers as unexpected.
        with patched([Patch(logging.getLogger("transformers.modeling_utils"), "disabled", True)]):
            return self._load(type(whole_class.__name__, (whole_class,), attributes), dtype, has_all_layers=False)

    def load(self, dtype: torch.dtype | str | None = None, spread: bool = False, adapter: Path | None = None) -> Any:
        """Return the unmodified transformers model, with its own adapter and then `adapter` merged in."""
        self.check_quantization()
        model = self._load(self._auto_class, dtype, spread)
        if getattr(model, "is_loaded_in_8bit", False):
            quantization.dequantize_bitsandbytes(model, "in 8 bits a token's logits depend on the rest of its batch")
        if adapter:
            with explain_loading_errors(str(adapter)):
                model = Adapter(str(adapter), adapter / ADAPTER_CONFIG_FILE, allow_pickle=False).merge_into(model)
        return model.eval()

    def _check_weight_files(self) -> None:
        allow_pickle = self.hardware.runtime.allow_pickle
        indices = ["model.safetensors.index.json", *["pytorch_model.bin.index.json"] * allow_pickle]
        if stated := getattr(self._whole_config, "transformers_weights", None):
            check_weight_file(self.base, str(stated), allow_pickle)
            indices += [stated] * stated.endswith(".json")
        for index_file in indices:
            indexed_weight_files(self.base, index_file, allow_pickle)

    def _load(
        self, model_class: Any, dtype: torch.dtype | str | None, spread: bool = False, has_all_layers: bool = True
    ) -> Any:
        self._check_weight_files()
        options = quantization.loading_options(self.name, self._whole_config)
        if "config" not in self._options:
            options |= hub_kernels.config_options()
        with explain_loading_errors(self.name):
            loaded: Any = model_class.from_pretrained(
                where_to_load(self.base),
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
            if self._adapter:
                model = self._adapter.merge_into(model, has_all_layers)
        lm_head_weight = getattr(model.get_output_embeddings(), "weight", None)
        if lm_head_weight is None or lm_head_weight.itemsize == 1:  # the loss multiplies by it directly
            raise DraftsmithError(f"The LM head of {self.name} is quantized. Give a checkpoint in which it is not.")
        if spread and {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()):
            raise DraftsmithError(f"{self.name} does not fit on the visible GPUs together. Add GPUs.")
        return model.eval()


def _check_num_layers(name: str, config: dict[str, Any]) -> None:
    """transformers would take hours to build the model, and some configs already list each layer."""
    for key, value in config.items():
        if isinstance(value, dict):
            _check_num_layers(name, value)
        elif re.fullmatch("num_(hidden_)?layers|n_layers?", key) and isinstance(value, int) and value > _MAX_LAYERS:
            raise DraftsmithError(f"{name} states {value:,} layers, over the limit of {_MAX_LAYERS:,}.")
