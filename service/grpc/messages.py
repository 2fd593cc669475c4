"""The protocol's protobuf messages, built from a table.

Generated code would tie the service to one release of protobuf, and would clash with a client's
copy of the same messages in one process.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

PACKAGE = "inference"
MODEL = ("string name", "string version")
PARAMETERS = "map Parameter parameters"

# Each message's fields, numbered from 1 in this order. Only the numbers and types are on the wire.
MESSAGES = {
    "Empty": (),
    "ServerLiveResponse": ("bool live",),
    "ReadyResponse": ("bool ready",),
    "ServerMetadataResponse": ("string name", "string version", "repeated string extensions"),
    "ModelRequest": MODEL,
    "TensorMetadata": ("string name", "string datatype", "repeated int64 shape"),
    "ModelMetadataResponse": (
        *("string name", "repeated string versions", "string platform"),
        *("repeated TensorMetadata inputs", "repeated TensorMetadata outputs"),
    ),
    "Parameter": (
        *("oneof bool bool_param", "oneof int64 int64_param", "oneof string string_param"),
        *("oneof double double_param", "oneof uint64 uint64_param"),
    ),
    "Contents": (
        *("repeated bool bool_contents", "repeated int32 int_contents"),
        *("repeated int64 int64_contents", "repeated uint32 uint_contents"),
        *("repeated uint64 uint64_contents", "repeated float fp32_contents"),
        *("repeated double fp64_contents", "repeated bytes bytes_contents"),
    ),
    "Tensor": (
        *("string name", "string datatype", "repeated int64 shape"),
        *(PARAMETERS, "Contents contents"),
    ),
    "RequestedOutput": ("string name", PARAMETERS),
    "ModelInferRequest": (
        *("string model_name", "string model_version", "string id", PARAMETERS),
        *("repeated Tensor inputs", "repeated RequestedOutput outputs"),
        "repeated bytes raw_input_contents",
    ),
    "ModelInferResponse": (
        *("string model_name", "string model_version", "string id", PARAMETERS),
        *("repeated Tensor outputs", "repeated bytes raw_output_contents"),
    ),
}

FieldProto = descriptor_pb2.FieldDescriptorProto


def describe(message: Any, fields: tuple[str, ...]) -> None:
    for number, declaration in enumerate(fields, 1):
        *marks, kind, name = declaration.split()
        field = message.field.add(name=name, number=number, label=FieldProto.LABEL_OPTIONAL)
        if marks == ["map"]:  # a repeated pair of a string and this kind
            entry = message.nested_type.add(name=f"{name.title()}Entry")
            entry.options.map_entry = True
            describe(entry, ("string key", f"{kind} value"))
            marks, kind = ["repeated"], f"{message.name}.{entry.name}"
        if marks == ["repeated"]:
            field.label = FieldProto.LABEL_REPEATED
        if marks == ["oneof"]:
            field.oneof_index = 0
            if not message.oneof_decl:
                message.oneof_decl.add(name="choice")
        if kind.islower():
            field.type = getattr(FieldProto, f"TYPE_{kind.upper()}")
        else:
            field.type, field.type_name = FieldProto.TYPE_MESSAGE, f".{PACKAGE}.{kind}"


def build() -> dict[str, Any]:
    """Each message's class, by name."""
    file = descriptor_pb2.FileDescriptorProto(name="oip.proto", package=PACKAGE, syntax="proto3")
    for name, fields in MESSAGES.items():
        describe(file.message_type.add(name=name), fields)
    return dict(message_factory.GetMessages([file], descriptor_pool.DescriptorPool()))


CLASSES = {name.removeprefix(f"{PACKAGE}."): each for name, each in build().items()}
