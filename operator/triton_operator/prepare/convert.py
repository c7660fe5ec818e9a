"""Replaces what Triton cannot load in a source's tree with converted files, and converts each content once.

The converted tree is recorded in place of the source's. So a later edit finds it on the volume like any source that
was pulled before. A conversion that has not been published waits in a folder of its own.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from triton_operator import conversion
from triton_operator.api.spec import Check, Spec
from triton_operator.cancellation import Cancellation
from triton_operator.conversion import choice, settings
from triton_operator.conversion.mlflow import MLMODEL
from triton_operator.conversion.recipe import Proven, Recipe, cannot_convert
from triton_operator.errors import shortened
from triton_operator.formats.content import Content, content_of
from triton_operator.inspection.findings import Example
from triton_operator.limits import Limits
from triton_operator.prepare.reuse import LocalCopies
from triton_operator.repository import files, network_folders
from triton_operator.repository.digest import FileEntry, has_digest, hash_file, hash_value
from triton_operator.repository.record import Files, Revision
from triton_operator.repository.store import ModelStore
from triton_operator.repository.tree import Conversion, SourceTree
from triton_operator.sandbox.runner import Sandbox
from triton_operator.sandbox.tasks import Task
from triton_operator.sources.access import Access
from triton_operator.sources.checkpoint_files import SNAPSHOT
from triton_operator.sources.fetch import fetch_some
from triton_operator.sources.listing import Listing

_LIBRARIES = {
    "checkpoint": ("transformers", "onnxscript", "PIL"),
    "program": ("onnxscript", "cloudpickle"),
    "zipmap": ("onnx",),
}
_SETTINGS = (".json", ".txt", ".model", ".py", ".codes", MLMODEL)
_RECEIPT, _FILES = "receipt.json", "files"
_MAX_NOTES, _MAX_NOTE = 6, 500


@dataclass(frozen=True)
class _Receipt:
    conversion: Conversion
    files: Files


@dataclass(frozen=True)
class Converter:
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
            return tree.conversion.choices == self._choices()
        return not choice.recipes_for(tree, self.spec, self.limits)

    def screen(self, listing: Listing, access: Access) -> None:
        """Refuses a folder that cannot be converted, having pulled only its settings and its tokeniser."""
        names = [file.path for file in listing.files]
        if listing.single_object or not choice.describes_itself(names, self.spec):
            return
        assert self.spec.source
        snapshots = tuple(f"{match[1]}/" for name in names if (match := SNAPSHOT.fullmatch(name)))
        small = [
            file
            for file in listing.files
            if file.path.endswith(_SETTINGS) and not file.path.startswith(snapshots)
            if file.size <= 4 * settings.MAX_BYTES
        ]
        root = fetch_some(
            self.spec.source, access, listing, small, self.store.staging / "settings", self.cancel
        )
        recipe = choice.folder_recipe(root, names, self.spec)
        if recipe and recipe.converter == "checkpoint":
            self._require_means(recipe)
            self._run(Task(action="screen", model=root, recipe=recipe))

    def convert(self, tree: SourceTree) -> SourceTree:
        """Gives a downloaded tree as it is to be published."""
        recipes = choice.recipes_for(tree, self.spec, self.limits)
        if not recipes:
            return tree
        whole = choice.describes_itself(tree.files, self.spec)
        consumed = (
            {name for name in tree.files if not name.endswith(".npz")}
            if whole
            else {each.path for each in recipes}
        )
        kept = {name: name for name in tree.files if name not in consumed}
        if (
            whole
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
        key = hash_value([content, list(map(asdict, recipes))])
        receipt = self._unpublished(key) or self._published(key) or self._make(key, recipes, tree)
        return self._compose(tree, kept, receipt)

    def _choices(self) -> str:
        spec = self.spec
        examples = [each.model_dump() for each in spec.example_inputs]
        return hash_value([spec.task, spec.format, spec.leaves_format_open, examples])

    def _require_means(self, recipe: Recipe) -> None:
        if Check.RUN in self.spec.skip_checks:
            raise cannot_convert(
                "The model must be converted, and that runs it. Remove Run from spec.skipChecks."
            )
        if missing := [name for name in _LIBRARIES[recipe.converter] if not find_spec(name)]:
            raise cannot_convert(
                f"The model must be converted, and {missing[0]} is not installed. Install the extra named convert, "
                "as in pip install '.[convert]', or use the operator's image, which has it."
            )

    def _unpublished(self, key: str) -> _Receipt | None:
        folder = self.store.conversion
        with suppress(OSError, ValidationError):
            receipt = TypeAdapter(_Receipt).validate_json((folder / _RECEIPT).read_bytes())
            if receipt.conversion.key == key and self._holds(receipt.files):
                return receipt
        return None

    def _published(self, key: str) -> _Receipt | None:
        for origin in self.published.origins.values() if self.published else ():
            if origin.conversion and origin.conversion.key == key:
                made, root = {name: origin.files[name] for name in origin.conversion.files}, self._emptied()
                with suppress(FileNotFoundError):
                    for name, entry in made.items():
                        (root / name).parent.mkdir(exist_ok=True)
                        files.copy_file(self.local.path(entry.digest), root / name, self.cancel)
                    if self._holds(made):
                        return _Receipt(origin.conversion, made)
        return None

    def _holds(self, made: Files) -> bool:
        root = self.store.conversion / _FILES
        return all(has_digest(root / name, entry.digest, self.cancel) for name, entry in made.items())

    def _emptied(self) -> Path:
        self.store.discard(self.store.conversion)
        (self.store.conversion / _FILES).mkdir(parents=True)
        return self.store.conversion / _FILES

    def _make(self, key: str, recipes: Sequence[Recipe], tree: SourceTree) -> _Receipt:
        root, proofs = self._emptied(), []
        for recipe in recipes:
            self._require_means(recipe)
            files.require_space(root, sum(entry.size for entry in tree.files.values()))
            proven = self._run(Task(action="convert", model=tree.root, recipe=recipe), root / recipe.target)
            if proven is None or not 0 <= proven.difference < float("inf"):
                raise cannot_convert(
                    "The process that converted the model gave no proof. Save the model again."
                )
            proofs.append(proven)
        if recipes[0].task.takes_text:
            self._add_runtime(root)
        made = self._entries(root)
        proof = proofs[0]
        notes = tuple(shortened(note, _MAX_NOTE) for note in proof.notes[:_MAX_NOTES])
        preprocessing = proof.preprocessing and shortened(proof.preprocessing, _MAX_NOTE)
        receipt = _Receipt(
            Conversion(key, "", tuple(made), recipes[0].task, proof.difference, notes, preprocessing), made
        )
        files.flush_tree(root)
        files.write_atomically(
            self.store.conversion / _RECEIPT, TypeAdapter(_Receipt).dump_json(receipt).decode()
        )
        return receipt

    def _entries(self, root: Path) -> Files:
        paths = sorted(filter(Path.is_file, root.rglob("*")))
        return {
            str(path.relative_to(root)): FileEntry(path.stat().st_size, hash_file(path, self.cancel))
            for path in paths
        }

    def _add_runtime(self, root: Path) -> None:
        """Adds the code that serves a text model, with the one library that Triton's image lacks."""
        ours, library = Path(conversion.__file__).parent, find_spec("tokenizers")
        assert library
        assert library.origin
        for path in (
            ours / "served/model.py",
            ours / "text_model.py",
            Path(library.origin).with_name("tokenizers.abi3.so"),
        ):
            (root / path.name).unlink(missing_ok=True)
            (root / path.name).write_bytes(path.read_bytes())
        (root / network_folders.NETWORK_ID).write_text(
            network_folders.id_of(self._entries(root)), encoding="utf-8"
        )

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
