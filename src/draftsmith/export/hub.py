"""A drafter or a corpus goes to the Hugging Face Hub in one commit, with no local path or prompt in its metadata."""

import json
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    DatasetCardData,
    HfApi,
    get_token,
)
from huggingface_hub.utils import httpx
from transformers.dynamic_module_utils import get_relative_import_files

from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import MANIFEST, Manifest, shard_path, write_table
from draftsmith.drafters.datastore import DATASTORE_FILE
from draftsmith.drafters.record import RECORD_FILE, DrafterRecord, Export, Measured, check_weights, weight_checksums
from draftsmith.errors import DraftsmithError
from draftsmith.export.engine_folder import read_json
from draftsmith.export.loading import family_of, read_draft_model, required_file, weights_digest
from draftsmith.export.model_card import CARD_FILE, find_measured, render_card
from draftsmith.models.model_files import check_links
from draftsmith.models.model_spec import ModelSpec
from draftsmith.utils.files import file_checksum
from draftsmith.utils.templates import render

logger = logging.getLogger(__name__)

# Only files with these names are uploaded, so that nothing else in a user's folder is.
_CONFIG_FILES = r"(generation_|tokenizer_|target_adapter/adapter_)?config\.json"
_DRAFTER_FILES = (
    rf"{_CONFIG_FILES}|architecture\.json|tokenizer\.(json|model)|chat_template\.jinja|model\.safetensors\.index\.json"
    r"|(model(-\d+-of-\d+)?|acceptance_head|target_adapter/adapter_model)\.safetensors|model\.gguf|adaptive\.json"
    r"|draft_vocab\.json"
)
_CORPUS_FILES = r"shard-\d+\.parquet"
# These inputs of a corpus are digests or token ids. Of the others, only numbers are uploaded.
_PUBLIC_INPUTS = {"target", "tokenizer", "template", "stop_ids", "corpus.prompts"}


class Upload(NamedTuple):
    repo_type: str
    files: dict[str, Path | bytes]  # by their names in the repository
    card: str
    record_file: str  # a repository that has this file was published by Draftsmith
    replaced_files: str  # a pattern for the files of an earlier upload, which this one replaces


def prepare_drafter(
    folder: Path, record: DrafterRecord, target: ModelSpec, repo: str, report: Path | None, with_datastore: bool
) -> Upload:
    name = str(folder)
    # Nothing damaged is uploaded. A feature drafter's tensors are checked when it is read for its card.
    check_weights(name, record)
    for filename in record.extra_files:
        required_file(name, filename)
    if not family_of(name).needs_hidden_states:
        read_draft_model(ModelSpec(name, target.hardware))

    measured = find_measured(name, record.target_revision, report)
    if not measured:
        logger.warning("No report measured these weights, so the card has no figures. Pass --report to quote one.")
    public = _public_record(record, weights_digest(name), measured)
    public.checksums = {key: crc for key, crc in weight_checksums(folder).items() if re.fullmatch(_DRAFTER_FILES, key)}
    public.has_datastore = with_datastore
    files: dict[str, Path | bytes] = {RECORD_FILE: public.model_dump_json(indent=2).encode()}
    if with_datastore:
        files[DATASTORE_FILE] = required_file(name, DATASTORE_FILE)
        logger.warning("The corpus's responses, and the ends of its prompts, can be recovered from the datastore.")
    elif record.has_datastore:
        logger.info("The datastore holds the corpus's text, so only --with-datastore uploads it.")
    for path in folder.rglob("*"):
        filename = path.relative_to(folder).as_posix()
        if re.fullmatch(_CONFIG_FILES, filename):
            files[filename] = json.dumps(_without_paths(read_json(name, filename), public.target), indent=2).encode()
        elif re.fullmatch(_DRAFTER_FILES, filename):
            files[filename] = path
    files |= {path.name: path for path in _model_code(folder)}
    card = render_card(folder, public, target, repo)
    replaced_files = f"{_DRAFTER_FILES}|{re.escape(DATASTORE_FILE)}"
    return Upload("model", files | {CARD_FILE: card.encode()}, card, RECORD_FILE, replaced_files)


def _model_code(folder: Path) -> set[Path]:
    """Return the Python files that the configs name, with those that they import. No other script is uploaded."""
    maps = [read_json(str(folder), name).get("auto_map") for name in ("config.json", "tokenizer_config.json")]
    named = {folder / f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', json.dumps(maps))}
    named = set(filter(Path.is_file, named))
    return named | {Path(imported) for path in named for imported in get_relative_import_files(path)}


def prepare_corpus(folder: Path, repo: str, scratch: Path) -> Upload:
    """A shard with categories is written again without them, into `scratch`."""
    corpus = Corpus(folder)
    check_links(str(corpus.folder))
    if corpus.manifest.counts.get("images"):
        raise DraftsmithError(f"The corpus in {corpus.folder} refers to images on this machine, so it is not uploaded.")
    public = _public_manifest(corpus.manifest)
    paths = [_without_categories(corpus, index, scratch) for index in range(len(corpus.shard_sizes))]
    public.shard_checksums = list(map(file_checksum, paths))
    files: dict[str, Path | bytes] = {MANIFEST: public.model_dump_json(indent=2).encode()}
    files |= {path.name: path for path in paths}
    logger.warning("A corpus holds your prompts and the target's responses, as token ids that anyone can decode.")
    configs = [{"config_name": "default", "data_files": "shard-*.parquet"}]
    metadata = DatasetCardData(tags=["speculative-decoding", "draftsmith"], configs=configs).to_yaml()
    card = render(Path(__file__).with_name("corpus_card.md.jinja"), metadata=metadata, manifest=public, repo=repo)
    return Upload("dataset", files | {CARD_FILE: card.encode()}, card, MANIFEST, _CORPUS_FILES)


def push(upload: Upload, repo: str, public: bool) -> str:
    """Commit the upload to a new or existing repository, and return that repository's address."""
    if not get_token():
        raise DraftsmithError("No Hugging Face token was found. Run `hf auth login`, or set HF_TOKEN to a write token.")
    try:
        return _push(upload, repo, public)
    except (httpx.HTTPError, OSError, RuntimeError, ValueError) as error:
        responses = [getattr(cause, "response", None) for cause in (error, error.__cause__)]
        if any(response is not None and response.status_code in (401, 403, 404) for response in responses):
            messages = (getattr(cause, "server_message", None) for cause in (error, error.__cause__))
            said = " ".join(next(filter(None, messages), "it gave no reason").split())[:300]
            raise DraftsmithError(
                f"The Hub refused to write to {repo} ({said}). If that is about access, check the owner with "
                "`hf auth whoami`, and that the token may write."
            ) from error
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise DraftsmithError(f"The upload to {repo} failed ({reason}). Run the same command again.") from error


def _push(upload: Upload, repo: str, public: bool) -> str:
    api = HfApi()
    url = api.create_repo(repo, repo_type=upload.repo_type, private=not public, exist_ok=True)
    info: Any = api.repo_info(repo, repo_type=upload.repo_type)
    if info.private and public:
        raise DraftsmithError(f"{repo} exists and is private. Leave out --public, or change its visibility on the Hub.")
    if not info.private and not public:
        raise DraftsmithError(f"{repo} exists and is public. Pass --public, or change its visibility on the Hub.")
    existing = {sibling.rfilename for sibling in info.siblings or ()}
    if upload.record_file not in existing and existing - {".gitattributes", CARD_FILE}:
        raise DraftsmithError(f"{repo} holds files that Draftsmith did not publish. Pass another --repo.")
    # An earlier upload in another format would leave files that contradict these.
    stale = [name for name in sorted(existing - upload.files.keys()) if re.fullmatch(upload.replaced_files, name)]
    operations: list[CommitOperation] = [CommitOperationDelete(name) for name in stale]
    operations += [CommitOperationAdd(name, content) for name, content in upload.files.items()]
    api.create_commit(repo, operations, commit_message="Publish with Draftsmith", repo_type=upload.repo_type)
    return str(url)


def _public_record(record: DrafterRecord, digest: str | None, measured: Measured | None) -> DrafterRecord:
    public = record.model_copy(deep=True)
    numeric_options = {key: value for key, value in record.template.options.items() if _is_number(value)}
    public.template = record.template.model_copy(update={"system": None, "options": numeric_options})
    if public.template != record.template:
        logger.warning("The system prompt and the template's text options are not uploaded.")
    if public.tuning:
        public.tuning.pop("fallbacks", None)  # Their messages may name local folders.
    public.target = _hub_id(record.target, record.target_revision)
    if not public.target:
        logger.warning("The target is a local folder, so the card names none. To name one, export with --target ID.")
    public.export = public.export or Export(format="draftsmith")
    if public.export.weights != digest:  # these are not the weights that an export wrote
        public.export.weights = digest
        public.export.source_weights = None
    public.export.measured = measured
    return public


def _without_categories(corpus: Corpus, index: int, scratch: Path) -> Path:
    """A category may be the name of a customer or a project. Nothing damaged is uploaded either."""
    table = corpus.read_checked(index)
    if table["category"].null_count == len(table):
        return shard_path(corpus.folder, index)
    table = table.set_column(table.column_names.index("category"), "category", pa.nulls(len(table), pa.string()))
    write_table(table, shard_path(scratch, index))
    return shard_path(scratch, index)


def _public_manifest(manifest: Manifest) -> Manifest:
    inputs = {key: value for key, value in manifest.inputs.items() if key in _PUBLIC_INPUTS or _is_number(value)}
    kept = manifest.model_dump(include={"excluded", "corpus_id", "shard_sizes", "counts"})
    public = Manifest(target=_hub_id(manifest.target, inputs["target"]), sources=[], inputs=inputs, **kept)
    if manifest.server is not None:
        public.server = {key: value for key, value in manifest.server.items() if key != "model"}
    return public


def _hub_id(name: str, revision: str) -> str:
    """Return `name` if it is a Hub id, and otherwise an empty string. A local folder's revision is not a commit."""
    is_commit = re.search("[0-9a-f]{40}$", revision)
    return name if is_commit and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) else ""


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _without_paths(config_json: dict[str, Any], target: str) -> dict[str, Any]:
    """Remove the keys in which libraries note where they loaded a model or a file from."""
    public: dict[str, Any] = {}
    for key, value in config_json.items():
        if key == "_name_or_path" or key.endswith("_file"):
            continue
        if key.endswith("name_or_path"):
            public[key] = target or None
        elif isinstance(value, dict):
            public[key] = _without_paths(value, target)
        else:
            public[key] = value
    return public
