"""Tiny random multimodal checkpoints with transformers' real processors, and prompts with images."""

import base64
import io

import numpy as np
import torch
import transformers as hf
from PIL import Image

from helpers import tiny

_TEXT = {
    "vocab_size": 120,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "bos_token_id": tiny.BOS,
    "eos_token_id": tiny.END,
    "pad_token_id": 3,
}
_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
_VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
_QWEN_VIT = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_VIT |= {"patch_size": 4}
_NAMED_TOKENS = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>", "video_token": "<|video|>"}
_NAMED_TOKENS |= {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
_OTHER_TOKENS = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<break>", "<|patch|>"]
IMAGE, BOI, EOI, VIDEO, PATCH = 100, 101, 102, 103, 111


def _template(placeholder):
    """Like those of real multimodal models, it takes lists of parts."""
    parts = "{% for p in m.content %}{{ p.text if p.type == 'text' else '" + placeholder + "' }}{% endfor %}"
    return tiny.CHATML.replace("{{ m.content }}", parts)


def _smolvlm(tokenizer):
    sizes = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 16}}
    processor = hf.Idefics3Processor(hf.Idefics3ImageProcessor(**sizes), tokenizer, 4, _template("<image>"))
    return "idefics3", {"model_type": "llama"}, _VIT | {"image_size": 16}, {}, processor


def _qwen(model_type, text, vision):
    def parts(tokenizer):
        images = hf.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1600})
        is_old = model_type == "qwen2_5_vl"
        videos = hf.Qwen2VLVideoProcessor() if is_old else hf.Qwen3VLVideoProcessor()
        processor_class = hf.Qwen2_5_VLProcessor if is_old else hf.Qwen3VLProcessor
        processor = processor_class(images, tokenizer, videos, _template("<boi><image><eoi>"))
        ids = {"video_token_id": VIDEO, "vision_start_token_id": BOI, "vision_end_token_id": EOI}
        return model_type, _MROPE | text, _QWEN_VIT | vision, ids, processor

    return parts


def _mistral3(tokenizer):
    images = hf.PixtralImageProcessor(size={"longest_edge": 32}, patch_size=4)
    processor = hf.PixtralProcessor(images, tokenizer, 4, 2, _template("<image>"), "<image>", "<break>", "<eoi>")
    vision = _VIT | {"model_type": "pixtral", "head_dim": 8, "image_size": 32}
    return "mistral3", {"model_type": "mistral"}, vision, {}, processor


def _gemma3(tokenizer):
    images = hf.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    processor = hf.Gemma3Processor(images, tokenizer, _template("<boi>"), image_seq_length=16)
    return "gemma3", _WINDOWS, _VIT | {"image_size": 16}, {"mm_tokens_per_image": 16}, processor


def _gemma4(tokenizer):
    images = hf.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70)
    audio, videos = hf.Gemma4AudioFeatureExtractor(), hf.Gemma4VideoProcessor()
    processor = hf.Gemma4Processor(audio, images, tokenizer, videos, _template("<image>"))
    text = _WINDOWS | {"global_head_dim": 32, "use_bidirectional_attention": "vision"}
    text |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 120}
    vision = _VIT | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 80}
    return "gemma4", text, vision, {}, processor


def _llama4(tokenizer):
    images = hf.Llama4ImageProcessor(size={"height": 16, "width": 16}, max_patches=1)
    tokenizer.add_tokens(["<|image|>", "<|image_start|>", "<|image_end|>"], special_tokens=True)
    processor = hf.Llama4Processor(images, tokenizer, 4, chat_template=_template("<|image|>"))
    text = {"attention_chunk_size": 12, "moe_layers": [], "intermediate_size_mlp": 64}
    vision = _VIT | {"image_size": 16, "intermediate_size": 64, "vision_output_dim": 16}
    vision |= {"projector_input_dim": 16, "projector_output_dim": 16}
    return "llama4", text, vision, {"image_token_id": PATCH}, processor


_DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
_QWEN35_ROPE = _MROPE["rope_parameters"] | {"partial_rotary_factor": 1.0}
MODELS = {
    "smolvlm": _smolvlm,
    "qwen2.5-vl": _qwen("qwen2_5_vl", {}, {"fullatt_block_indexes": [0]}),
    "qwen3-vl": _qwen("qwen3_vl", {}, {"deepstack_visual_indexes": [0]}),
    "qwen3.5": _qwen("qwen3_5", _DELTA | {"rope_parameters": _QWEN35_ROPE}, {}),
    "mistral3": _mistral3,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "llama4": _llama4,  # on transformers' own cache
}


def save(name, folder):
    """Return the model and its processor. Its responses keep to six letters, so that many drafts are accepted."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([*_NAMED_TOKENS.values(), *_OTHER_TOKENS], special_tokens=True)
    tokenizer.save_pretrained(folder)
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(folder, pad_token="<|unk|>", **_NAMED_TOKENS)
    model_type, text, vision, others, processor = MODELS[name](tokenizer)
    settings = {"image_token_id": IMAGE, "tie_word_embeddings": False, "pad_token_id": 3} | others
    text = _TEXT | text | {"tie_word_embeddings": False}
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(model_type, text_config=text, vision_config=vision, **settings)
    model = hf.AutoModelForImageTextToText.from_config(config).eval()
    for key, weight in model.named_parameters():
        if key.endswith("A_log"):
            weight.data.uniform_(-4, -2)
        elif weight.ndim > 1:
            weight.data.normal_(0, 1.0 if "multi_modal_projector" in key else 0.2)
    model.get_output_embeddings().weight.data[69:75] *= 8
    model.get_output_embeddings().weight.data[IMAGE:] = 0
    model.generation_config = hf.GenerationConfig(eos_token_id=tiny.END, pad_token_id=3)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, hf.AutoProcessor.from_pretrained(folder)  # Some model types impose a tokenizer class of their own.


def picture(seed, size=(24, 16)):
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def encoded(image, format="PNG", **options):
    content = io.BytesIO()
    image.save(content, format, **options)
    return content.getvalue()


def data_uri(image):
    return "data:image/png;base64," + base64.b64encode(encoded(image)).decode()


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def asking(*urls, text="What is this?"):
    return [{"role": "user", "content": [*map(image_part, urls), {"type": "text", "text": text}]}]
