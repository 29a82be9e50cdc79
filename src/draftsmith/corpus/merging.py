"""Puts finished corpora together. The result is an ordinary corpus, which no longer depends on them."""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import MANIFEST, PARTS, Manifest, shard_id, shard_path, write_table
from draftsmith.utils.files import atomic_write, file_checksum, fingerprint, go_on_hint, refuse_if_stale


class CorpusMerger:
    """The constructor refuses a folder that holds another corpus, and writes nothing."""

    def __init__(self, folder: Path, corpora: Sequence[Corpus]) -> None:
        self.folder = folder
        self.corpora = corpora
        manifests = [corpus.manifest for corpus in corpora]
        counts = sum((Counter(manifest.counts) for manifest in manifests), Counter())
        del counts["earlier_examples"]
        inputs = {key: manifests[0].inputs[key] for key in ("target", "tokenizer", "template")}
        inputs["corpus.max_new_tokens"] = max(manifest.inputs["corpus.max_new_tokens"] for manifest in manifests)
        inputs[PARTS] = [digest for corpus in corpora for digest in (corpus.digest, *corpus.parts)]
        self.manifest = Manifest(
            format_version=max(manifest.format_version for manifest in manifests),
            target=manifests[0].target,
            sources=list(dict.fromkeys(source for manifest in manifests for source in manifest.sources)),
            inputs=inputs,
            excluded=fingerprint([manifest.excluded for manifest in manifests]),
            corpus_id=fingerprint(inputs),
            shard_sizes=[size for corpus in corpora for size in corpus.shard_sizes],
            counts=dict(counts),
        )
        self.is_finished = folder.exists()
        if self.is_finished:
            stored = {"--corpus": Manifest.read(folder / MANIFEST).inputs.get(PARTS)}
            refuse_if_stale(folder, stored, {"--corpus": inputs[PARTS]}, go_on_hint(folder.parent))

    def run(self) -> None:
        with atomic_write(self.folder) as partial:
            paths = copy_shards(self.corpora, partial, self.manifest.corpus_id)
            self.manifest.shard_checksums = list(map(file_checksum, paths))
            self.manifest.write(partial / MANIFEST)


def copy_shards(corpora: Sequence[Corpus], folder: Path, corpus_id: str | None) -> list[Path]:
    """Make the shards of these corpora the first ones in `folder`, and return their paths. Those there are kept."""
    paths: list[Path] = []
    for corpus in corpora:
        if (corpus.folder / "images").is_dir():  # Each is named after its content.
            shutil.copytree(corpus.folder / "images", folder / "images", dirs_exist_ok=True)
        for index in range(len(corpus.shard_sizes)):
            path = shard_path(folder, len(paths))
            paths.append(path)
            if not path.exists():
                table = corpus.read_checked(index)
                metadata = table.schema.metadata | {b"id": shard_id(path, corpus_id)}
                write_table(table.replace_schema_metadata(metadata), path)
    return paths
