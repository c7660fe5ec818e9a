"""Replaces what Triton cannot load in a source's tree with converted files, and converts each content once.

The converted tree is recorded in place of the source's. So a later edit finds it on the volume like any source that
was pulled before. A conversion that has not been published waits in a folder of its own.
"""

import posixpath
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from triton_operator import release
from triton_operator.api.spec import Check, Spec
from triton_operator.cancellation import Cancellation
from triton_operator.conversion.detect import choice
from triton_operator.conversion.detect.mlflow import AS_PYFUNC, MLMODEL
from triton_operator.conversion.recipe import Proven, Recipe, cannot_convert
from triton_operator.conversion.tasks.registry import TASKS
from triton_operator.errors import Reason, StallingError, shortened
from triton_operator.formats import image
from triton_operator.formats.content import Content, content_of
from triton_operator.inspection.findings import Example
from triton_operator.limits import Limits
from triton_operator.prepare.conversion_files import (
    EARLIER,
    MAX_SETTINGS_BYTES,
    add_image_runtime,
    add_runtime,
    add_table_runtime,
    entries_in,
    readable_source,
)
from triton_operator.prepare.reuse import LocalCopies
from triton_operator.repository import files
from triton_operator.repository.cache import CacheFile
from triton_operator.repository.digest import has_digest, hash_value
from triton_operator.repository.record import Files, Origin, Revision
from triton_operator.repository.store import ModelStore
from triton_operator.repository.tree import Conversion, SourceTree
from triton_operator.sandbox.runner import Sandbox
from triton_operator.sandbox.tasks import WRITE_GRAPHS, Task
from triton_operator.sources.access import Access
from triton_operator.sources.checkpoint_files import SNAPSHOT
from triton_operator.sources.fetch import fetch_some
from triton_operator.sources.listing import Listing

_LIBRARIES = {
    "checkpoint": ("transformers", "sentence_transformers", "onnxscript", "PIL"),
    "program": ("onnxscript", "cloudpickle"),
    "table": ("sklearn", "xgboost", "lightgbm", "skops", "pandas"),
    "zipmap": ("onnx",),
    "MLflow": ("mlflow", "pandas"),
}
_SETTINGS = (".json", ".txt", ".model", ".py", ".codes", MLMODEL)
_RECEIPT, _FILES = "receipt.json", "files"
# What the sandbox reports is not trusted, and goes into the record.
_MAX_NOTES, _MAX_NOTE, _MAX_TOPICS = 8, 500, 256


@dataclass(frozen=True)
class _Receipt:
    """A finished conversion, whose files are in the model's folder for conversions."""

    conversion: Conversion
    files: Files


@dataclass(frozen=True)
class Converter:
    """Converts one model's source in the sandbox, or finds the result of doing so on the volume."""

    store: ModelStore
    spec: Spec
    limits: Limits
    published: Revision | None
    local: LocalCopies
    sandbox: Sandbox
    cancel: Cancellation

    def suits(self, tree: SourceTree) -> bool:
        """Says whether a tree that is on the volume is what this spec would make of its source."""
        if tree.conversion:
            return tree.conversion.choices == self._choices() and not tree.conversion.needs_proof
        return not choice.recipes_for(tree, self.spec, self.limits)

    def screen(self, listing: Listing, access: Access, verify: Callable[[Path, list[str]], None]) -> None:
        """Refuses a folder that cannot be converted, having pulled only its settings and its tokeniser.

        `verify` is given the folder and the paths of those files, before any of them is opened.
        """
        names = [file.path for file in listing.files]
        if listing.single_object or not choice.describes_itself(names, self.spec):
            return
        assert self.spec.source
        snapshots = tuple(f"{match[1]}/" for name in names if (match := SNAPSHOT.fullmatch(name)))
        small = [
            file
            for file in listing.files
            if file.path.endswith(_SETTINGS) and not file.path.startswith(snapshots)
            if file.size <= MAX_SETTINGS_BYTES
        ]
        root = fetch_some(
            self.spec.source,
            access,
            listing,
            small,
            self.store.staging / "settings",
            self.limits.max_unpacked_bytes,
            self.cancel,
        )
        verify(root, [file.path for file in small])
        recipe = choice.folder_recipe(root, names, self.spec)
        if recipe and recipe.converter == "checkpoint":
            self._require_means(recipe)
            self._run(Task(action="screen", model=self._readable(root, {}), recipe=recipe))

    def convert(self, tree: SourceTree, fingerprint: str) -> SourceTree:
        """Gives a downloaded tree as it is to be published. `fingerprint` is that of the source's listing."""
        recipes = choice.recipes_for(tree, self.spec, self.limits)
        if not recipes:
            return tree
        whole = choice.describes_itself(choice.model_files(tree), self.spec)
        consumed = (
            {name for name in tree.files if not name.endswith(".npz")}
            if whole
            else {each.path for each in recipes}
        )
        kept = {name: name for name in tree.files if name not in consumed or name in self._test_images}
        if (
            whole
            and not recipes[0].options
            and (path := recipes[0].path) in tree.files
            and content_of(tree.root / path) is Content.TORCHSCRIPT
        ):
            return self._compose(tree, kept | {"model.pt": path}, None)
        examples = tuple(map(Example.of, self.spec.example_inputs))
        recipes = [
            replace(each, examples=examples) if each.converter == "zipmap" else each for each in recipes
        ]
        # MLmodel has the time and the run, and the recipe holds all that matters of it.
        content = {name: tree.files[name].digest for name in consumed - {MLMODEL}}
        described = [asdict(replace(each, chose_task=False)) for each in recipes]
        key = hash_value([content, described, release.CONVERTER_VERSION, *self._precision])
        try:
            receipt = (
                self._unpublished(key) or self._published(key) or self._make(key, recipes, tree, fingerprint)
            )
        except StallingError as error:
            if MLMODEL in tree.files and error.reason is Reason.CONVERSION_FAILED:
                error.message += AS_PYFUNC
            raise
        return self._compose(tree, kept, receipt)

    @property
    def _precision(self) -> list[str]:
        """The precision as a digest holds it. The default is left out, so that stored digests stay valid."""
        return [] if self.spec.precision == "FP32" else [self.spec.precision]

    def _choices(self) -> str:
        spec = self.spec
        examples = [each.model_dump() for each in spec.example_inputs]
        examples += [{"prompts": spec.prompts}] if spec.prompts else []
        accepted = ["stock class"] if spec.accept_stock_class else []
        # A test's image must be among the tree's files, and needs a conversion that takes images.
        images = [self._test_images] if any(test.image for test in spec.tests) else []
        return hash_value(
            [spec.task, spec.format, spec.leaves_format_open, examples, *accepted, *images, *self._precision]
        )

    @property
    def _test_images(self) -> list[str]:
        """The paths in the source that spec.tests name as images."""
        tests = self.spec.tests
        return sorted({posixpath.normpath(test.image) for test in tests if test.image and not test.has_uri})

    def _require_means(self, recipe: Recipe) -> None:
        if Check.RUN in self.spec.skip_checks:
            raise cannot_convert(
                "The model must be converted, and that runs it. Remove Run from spec.skipChecks."
            )
        needed = (*_LIBRARIES[recipe.converter], *_LIBRARIES.get(recipe.library, ()))
        if missing := [name for name in needed if not find_spec(name)]:
            raise cannot_convert(
                f"The model must be converted, and {missing[0]} is not installed. Install the extra named convert, "
                "as in pip install '.[convert]', or use the operator's image, which has it."
            )

    @property
    def _receipts(self) -> CacheFile[_Receipt]:
        return CacheFile(self.store.conversion / _RECEIPT, _Receipt)

    def _unpublished(self, key: str) -> _Receipt | None:
        receipt = self._receipts.get(key)
        with suppress(OSError):
            return receipt if receipt and self._holds(receipt.files) else None
        return None

    def _published(self, key: str) -> _Receipt | None:
        for origin in self.published.origins.values() if self.published else ():
            if origin.conversion and origin.conversion.key == key:
                made, root = _converted_files(origin), self._emptied()
                with suppress(FileNotFoundError):
                    for name, entry in made.items():
                        (root / name).parent.mkdir(parents=True, exist_ok=True)
                        files.copy_file(self.local.path(entry.digest), root / name, self.cancel)
                    if self._holds(made):
                        return _Receipt(origin.conversion, made)
        return None

    def _earlier(self, fingerprint: str) -> Origin | None:
        """Finds what an earlier release made of the same source under the same spec, if its files are intact."""
        origin = self.published.origins.get(fingerprint) if self.published else None
        if not (origin and origin.conversion and origin.conversion.needs_proof):
            return None
        with suppress(OSError):
            digests = (entry.digest for entry in _converted_files(origin).values())
            intact = all(has_digest(self.local.path(each), each, self.cancel) for each in digests)
            return origin if intact and origin.conversion.choices == self._choices() else None
        return None

    def _holds(self, made: Files) -> bool:
        root = self.store.conversion / _FILES
        return all(has_digest(root / name, entry.digest, self.cancel) for name, entry in made.items())

    def _emptied(self) -> Path:
        self.store.discard(self.store.conversion)
        (self.store.conversion / _FILES).mkdir(parents=True)
        return self.store.conversion / _FILES

    def _make(self, key: str, recipes: Sequence[Recipe], tree: SourceTree, fingerprint: str) -> _Receipt:
        """Has the sandbox convert each recipe. It keeps an earlier release's files where those pass the proof."""
        root, earlier = self._emptied(), self._earlier(fingerprint)
        earlier_files = _converted_files(earlier) if earlier else {}
        source = self._readable(
            tree.root, {name: self.local.path(each.digest) for name, each in earlier_files.items()}
        )
        proofs, in_fp16 = (
            [],
            self.spec.precision == "FP16" and recipes[0].converter in WRITE_GRAPHS,
        )
        for recipe in recipes:
            self._require_means(recipe)
            files.require_space(root, sum(entry.size for entry in tree.files.values()))
            folder = posixpath.join(EARLIER, recipe.target) if earlier else None
            task = Task(
                action="convert", model=source, recipe=replace(recipe, earlier=folder), in_fp16=in_fp16
            )
            proven = self._run(task, root / recipe.target)
            if proven is None or not 0 <= proven.difference < float("inf"):
                raise cannot_convert(
                    "The process that converted the model gave no proof. Save the model again."
                )
            if proven.kept_earlier and earlier:
                for name in (
                    each for each in earlier_files if recipe.target in ("", posixpath.dirname(each))
                ):
                    (root / name).parent.mkdir(parents=True, exist_ok=True)
                    files.link_or_copy(source / EARLIER / name, root / name, self.cancel)
            elif recipe.converter == "table":
                add_table_runtime(root)
            elif TASKS[recipe.task].takes == "text":
                add_runtime(root, self.cancel)
            elif (root / image.SETTINGS).exists():
                add_image_runtime(root, self.cancel)
            proofs.append(proven)
        made, proof = entries_in(root, self.cancel), proofs[0]
        unused = (
            sorted(tree.files.keys() - choice.model_files(tree))
            if recipes[0].converter == "checkpoint"
            else []
        )
        notes = [
            *proof.notes[:_MAX_NOTES],
            *([f"The weights in {', '.join(unused)} are not used."] if unused else []),
        ]
        topics = list(proof.meaning.items())[:_MAX_TOPICS]
        conversion = Conversion(
            # Kept files keep their key, so that the next pull converts them with this release's code.
            earlier.conversion.key if earlier and earlier.conversion and proof.kept_earlier else key,
            "",
            tuple(made),
            proof.task or recipes[0].task,
            proof.difference,
            tuple(shortened(note, _MAX_NOTE) for note in notes),
            proof.preprocessing and shortened(proof.preprocessing, _MAX_NOTE),
            {shortened(topic, _MAX_NOTE): shortened(value, _MAX_NOTE) for topic, value in topics},
            release.CONVERTER_VERSION,
            in_fp16,
        )
        files.flush_tree(root)
        self._receipts.put(key, receipt := _Receipt(conversion, made))
        return receipt

    def _readable(self, source: Path, earlier: Mapping[str, Path]) -> Path:
        spare = self.store.staging / "readable"
        self.store.discard(spare)
        return readable_source(source, earlier, spare, self.cancel)

    def _run(self, task: Task, keep: Path | None = None) -> Proven | None:
        with self.sandbox.slot("conversion", self.cancel):  # one at a time, as each may take gigabytes
            return self.sandbox.convert(task, self.store.staging / "scratch", self.cancel, keep)

    def _compose(self, tree: SourceTree, kept: dict[str, str], receipt: _Receipt | None) -> SourceTree:
        root, made = self.store.download / "converted", receipt.files if receipt else {}
        self.store.discard(root)
        sources = {name: tree.root / path for name, path in kept.items()}
        for name, source in (
            sources | {name: self.store.conversion / _FILES / name for name in made}
        ).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            files.link_or_copy(source, root / name, self.cancel)
        entries = {name: tree.files[path] for name, path in kept.items()} | made
        done = replace(receipt.conversion, choices=self._choices()) if receipt else None
        return SourceTree(root, entries, (), tree.single_object and len(entries) == 1, done)


def _converted_files(origin: Origin) -> Files:
    return {name: origin.files[name] for name in (origin.conversion.files if origin.conversion else ())}
