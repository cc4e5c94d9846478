"""What a job was set up with, beyond its command, for `compare` to say what changed."""

from gpuwatch.records.base import Record


class Settings(Record, tag=53, frozen=True):
    """The new and changed settings of one kind, such as "optimizer". The others stand."""

    kind: str
    values: dict[str, str]


class ModelSize(Record, tag=54, frozen=True):
    """All the models that a step calls. It replaces any earlier record."""

    parameters: int
    trainable_parameters: int
    dtypes: list[str]  # of the parameters, the commonest first
