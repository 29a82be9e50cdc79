"""Uploads to the Hugging Face Hub in one commit. Only listed files go, and none that names a local path or a prompt."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, DatasetCardData, HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import httpx, validate_repo_id

from draftsmith.config.recipe import RuntimeSettings, TemplateSettings
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import MANIFEST, Manifest, read_shard, shard_path
from draftsmith.errors import DraftsmithError
from draftsmith.export import loading as disk
from draftsmith.export.converters.base import read_json
from draftsmith.export.model_card import card, find_measured
from draftsmith.models.hardware import choose_hardware
from draftsmith.models.model_spec import ModelSpec
from draftsmith.utils.templates import render

logger = logging.getLogger(__name__)

Files = dict[str, Path | bytes]

_CONFIGS = r"(generation_|tokenizer_|target_adapter/adapter_)?config\.json"
_DRAFTER_FILES = re.compile(
    rf"{_CONFIGS}|architecture\.json|tokenizer\.(json|model)|chat_template\.jinja|model\.safetensors\.index\.json"
    r"|(model(-\d+-of-\d+)?|acceptance_head|target_adapter/adapter_model)\.safetensors|model\.gguf"
)
_CORPUS_FILES = re.compile(r"shard-\d+\.parquet")
_CORPUS_DIGESTS = {"target", "tokenizer", "template", "stop_ids", "corpus.prompts"}


def publish_folder(
    folder: Path,
    repo: str,
    public: bool,
    report: Path | None,
    as_dataset: bool,
    dry_run: bool,
    runtime: RuntimeSettings,
) -> str:
    """Returns the repository's address. A dry run returns the files and the card."""
    try:
        validate_repo_id(repo)
        is_valid = "/" in repo
    except HFValidationError:
        is_valid = False
    if not is_valid:
        raise DraftsmithError(f"--repo is {repo!r}. Write OWNER/NAME, with letters, digits and single '-', '_' or '.'.")
    if as_dataset and report:
        raise DraftsmithError("A corpus's card quotes no report. Leave out --report.")
    files, page = _corpus_files(folder, repo) if as_dataset else _drafter_files(folder, repo, report, runtime)
    files["README.md"] = page.encode()
    if not dry_run:
        return _upload(files, repo, public, as_dataset)
    sizes = {name: len(file) if isinstance(file, bytes) else file.stat().st_size for name, file in files.items()}
    listing = "".join(f"{size:>15,}  {name}\n" for name, size in sorted(sizes.items()))
    return f"Would upload to the {'public' if public else 'private'} repository {repo} (bytes):\n{listing}\n{page}"


def _drafter_files(folder: Path, repo: str, report: Path | None, runtime: RuntimeSettings) -> tuple[Files, str]:
    disk.refuse_run_folder(name := str(folder))
    if (folder / MANIFEST).is_file():
        raise DraftsmithError(f"{folder} is a corpus. To upload its prompts and replies, pass --as-dataset.")
    if not folder.is_dir() or not (record := disk.read_record(name)):
        raise DraftsmithError(f"{folder} holds no {disk.RECORD}. Give a run's drafter, or an export.")
    if not record.target:
        raise DraftsmithError(f"{folder} does not record its target. Export it with --target, and publish that.")
    target = ModelSpec(record.target, choose_hardware(runtime))
    # Nothing that is damaged goes out. A grown drafter is read for its card.
    for file in record.side_files:
        disk.required_file(name, file)
    if not disk.family_of(name).reads_target:
        disk.read_model(ModelSpec(name, target.hardware))
    measured = find_measured(name, record.target_revision, report)
    if not measured:
        logger.warning("No report measured these weights, so the card has no figures. Pass --report to quote one.")
    public = record.model_copy()
    public.target, public.template = _hub_id(record.target, record.target_revision), _without_text(record.template)
    if not public.target:
        logger.warning("The target is a local folder, so the card names none. To name one, export with --target ID.")
    export = record.export or disk.Export(format="draftsmith")
    if (digest := disk.weights_digest(name)) != export.weights:
        export.weights, export.source_weights = digest, None
    public.export = export.model_copy(update={"measured": measured})
    files: Files = {disk.RECORD: public.model_dump_json(indent=2).encode()}
    for path in folder.rglob("*"):
        if re.fullmatch(_CONFIGS, file := path.relative_to(folder).as_posix()):
            files[file] = json.dumps(_without_paths(read_json(name, file), public.target), indent=2).encode()
        elif _DRAFTER_FILES.fullmatch(file):
            files[file] = path
    return files, card(folder, public, target, measured, repo)


def _corpus_files(folder: Path, repo: str) -> tuple[Files, str]:
    corpus = Corpus(folder)
    manifest, shards = corpus.manifest, [shard_path(corpus.folder, k) for k in range(len(corpus.shard_sizes))]
    for shard in shards:
        read_shard(shard)
    inputs = {key: value for key, value in manifest.inputs.items() if key in _CORPUS_DIGESTS or _is_number(value)}
    kept = manifest.model_dump(include={"excluded", "shard_sizes", "counts"})
    public = Manifest(target=_hub_id(manifest.target, inputs["target"]), sources=[], inputs=inputs, **kept)
    public.server = manifest.server and {key: form for key, form in manifest.server.items() if key != "model"}
    configs = [{"config_name": "default", "data_files": "shard-*.parquet"}]
    metadata = DatasetCardData(tags=["speculative-decoding", "draftsmith"], configs=configs).to_yaml()
    logger.warning("A corpus holds your prompts and the target's replies, as token ids that anyone can decode.")
    page = render(Path(__file__).with_name("corpus_card.md.jinja"), metadata=metadata, manifest=public, repo=repo)
    return {MANIFEST: public.model_dump_json(indent=2).encode(), **{shard.name: shard for shard in shards}}, page


def _upload(files: Files, repo: str, public: bool, as_dataset: bool) -> str:
    if not get_token():
        raise DraftsmithError("No Hugging Face token found. Run `hf auth login`, or set HF_TOKEN to a write token.")
    kind, record, ours = ("dataset", MANIFEST, _CORPUS_FILES) if as_dataset else ("model", disk.RECORD, _DRAFTER_FILES)
    api = HfApi()
    try:
        url = api.create_repo(repo, repo_type=kind, private=not public, exist_ok=True)
        info: Any = api.repo_info(repo, repo_type=kind)
        there = {sibling.rfilename for sibling in info.siblings or ()}
        if info.private == public:
            seen, mend = ("private", "Leave out --public") if public else ("public", "Pass --public")
            raise DraftsmithError(f"{repo} exists and is {seen}. {mend}, or change its visibility on the Hub.")
        if record not in there and there - {".gitattributes", "README.md"}:
            raise DraftsmithError(f"{repo} holds files that Draftsmith did not publish. Pass another --repo.")
        # An earlier upload in another format would leave files that contradict these.
        stale = [CommitOperationDelete(name) for name in sorted(there - files.keys()) if ours.fullmatch(name)]
        added = [CommitOperationAdd(name, file) for name, file in files.items()]
        api.create_commit(repo, [*stale, *added], commit_message="Publish with Draftsmith", repo_type=kind)
    except (httpx.HTTPError, OSError, RuntimeError, ValueError) as error:
        responses = [getattr(cause, "response", None) for cause in (error, error.__cause__)]
        if any(response is not None and response.status_code in (401, 403, 404) for response in responses):
            raise DraftsmithError(
                f"The Hub does not let this token write to {repo}. Check the owner with `hf auth whoami`, "
                "and that the token has write access."
            ) from error
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise DraftsmithError(f"The upload to {repo} failed ({reason}). Run the same command again.") from error
    return str(url)


def _hub_id(name: str, revision: str) -> str:
    """Empty for a local folder, whose revision is a short digest and not a commit."""
    return name if re.search("[0-9a-f]{40}$", revision) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) else ""


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _without_text(template: TemplateSettings) -> TemplateSettings:
    public = TemplateSettings(options={key: value for key, value in template.options.items() if _is_number(value)})
    if public != template:
        logger.warning("The system prompt and the template's text options are not uploaded.")
    return public


def _without_paths(config: dict[str, Any], target: str) -> dict[str, Any]:
    """Libraries note in their configs where they loaded a model or a file from."""
    public = {key: value for key, value in config.items() if key != "_name_or_path" and not key.endswith("_file")}
    for key, value in public.items():
        if key.endswith("name_or_path"):
            public[key] = target or None
        elif isinstance(value, dict):
            public[key] = _without_paths(value, target)
    return public
