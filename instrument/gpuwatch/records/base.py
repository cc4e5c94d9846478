"""What every struct of the record stream derives from.

Structs are encoded as arrays, so the order of fields is part of the format. Add a field at the
end, with a default; never reorder or remove one. `None` means unknown.
"""

import msgspec


class Part(msgspec.Struct, array_like=True, frozen=True):
    """A value inside a record."""


class Record(Part, frozen=True):
    """One item of the stream, told from the others by its tag."""
