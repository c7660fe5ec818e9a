"""Which axes of a model's inputs may have any size."""

from collections.abc import Collection, Iterator, Sequence
from itertools import combinations

from triton_operator.inspection.samples import Array, Shapes, altered
from triton_operator.inspection.subject import Subject

Axis = tuple[int, int]
"""The index of an input, and of one of its axes."""

_MAX_COMBINED = 4
_LABEL_TRIES, _LABEL_SCALE = 24, 1000


def variable_axes(subject: Subject, shapes: Shapes, candidates: Collection[Axis], batched: bool) -> set[Axis]:
    variable: set[Axis] = set()
    for size in sorted({shapes[tensor][axis] for tensor, axis in candidates}):
        equal = sorted(axis for axis in candidates if shapes[axis[0]][axis[1]] == size)
        for group in dict.fromkeys(_groups(equal)):
            if not variable.issuperset(group) and _resizes(subject, shapes, group, size, batched):
                variable.update(group)
    return variable


def _groups(equal: Sequence[Axis]) -> Iterator[tuple[Axis, ...]]:
    """Axes of equal size may be one axis, as with tokens and their mask, or equal by chance."""
    yield tuple(equal)
    for member in equal:
        yield tuple(axis for axis in equal if axis[1] == member[1])
    for count in range(1, len(equal) if len(equal) <= _MAX_COMBINED else 3):
        yield from combinations(equal, count)


def _resizes(subject: Subject, shapes: Shapes, group: Sequence[Axis], size: int, batched: bool) -> bool:
    """Two other sizes must work. They are no multiples, which a size baked into a view would let through."""
    answers = []
    for other in dict.fromkeys((min(size // 2 + 1, size - 1), size + size // 2 + 1, 2 * size + 3, size - 1)):
        if other < 1:
            continue
        resized = tuple(
            tuple(other if (tensor, axis) in group else length for axis, length in enumerate(shape))
            for tensor, shape in enumerate(shapes)
        )
        for inputs in _fillings(subject.sample(resized), group, other):
            if (answer := subject.try_run(inputs)) is not None:
                break
        else:
            continue
        if batched and any(len(array) != shapes[0][0] for array in answer):
            return False
        if not batched and _folds_rows(subject, group, size, answer):
            return False
        if other > size and any(_ignores_excess(subject, inputs, answer, axis, size) for axis in group):
            return False
        answers.append(answer)
        if len(answers) == 2:
            for accepted in answers:
                subject.note(accepted)
            return True
    return False


def _fillings(inputs: list[Array], group: Sequence[Axis], size: int) -> Iterator[list[Array]]:
    """One integer a row may be the row's length, past which a packed sequence is rightly not read."""
    resized = {tensor for tensor, _ in group}
    lengths = {
        i for i, a in enumerate(inputs) if a.dtype in ("int32", "int64") and a.size == len(a)
    } - resized
    if lengths:
        yield [array * 0 + size if index in lengths else array for index, array in enumerate(inputs)]
    yield inputs


def _ignores_excess(
    subject: Subject, inputs: Sequence[Array], answer: Sequence[Array], axis: Axis, size: int
) -> bool:
    """Tracing unrolls a loop, which then runs on a longer input without reading the rest of it."""

    def matters(start: int) -> bool:
        region = (*[slice(None)] * axis[1], slice(start, None))
        for values in _replacements(subject, inputs, axis[0]):
            changed = [array.copy() for array in inputs]
            changed[axis[0]][region] = values[region]
            other = subject.try_run(changed)
            if other is None or not subject.same(answer, other, tolerance=0):
                return True
        return False

    return not matters(size) and matters(0)


def _replacements(subject: Subject, inputs: Sequence[Array], tensor: int) -> Iterator[Array]:
    """Gives other values for an input. A label changes only for some, so a model that gives one gets many."""
    yield from (altered(inputs[tensor], direction) for direction in (1, -1))
    if subject.is_cheap and not any(array.dtype.kind == "f" for array in subject.answer):
        for seed in range(1, _LABEL_TRIES):
            values = subject.sample(tuple(array.shape for array in inputs), seed=seed)[tensor]
            yield values * _LABEL_SCALE if values.dtype.kind == "f" else values


def _folds_rows(subject: Subject, group: Sequence[Axis], size: int, answer: Sequence[Array]) -> bool:
    """Tracing bakes len(x) into a view, which then pours further rows into the next axis."""
    return (
        all(axis == 0 and len(subject.shapes[tensor]) > 1 for tensor, axis in group)
        and all(len(array) == size for array in answer)
        and any(before.shape != after.shape for before, after in zip(subject.answer, answer, strict=True))
    )
