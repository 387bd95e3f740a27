"""Variable trackers: what the tracer knows about each value. They hold data; behaviour lives in the tracer."""

from framejit.variables.containers import DictValue, ListValue, ObjectKey, SetValue, TupleValue
from framejit.variables.values import (
    ABSENT,
    FALSE,
    NONE,
    NOT_IMPLEMENTED,
    NULL,
    TRUE,
    Address,
    ClassValue,
    Constant,
    IteratorValue,
    Object,
    Scalar,
    TensorValue,
    Unread,
    Value,
)

__all__ = [
    "ABSENT",
    "FALSE",
    "NONE",
    "NOT_IMPLEMENTED",
    "NULL",
    "TRUE",
    "Address",
    "ClassValue",
    "Constant",
    "DictValue",
    "IteratorValue",
    "ListValue",
    "Object",
    "ObjectKey",
    "Scalar",
    "SetValue",
    "TensorValue",
    "TupleValue",
    "Unread",
    "Value",
]
