"""The fields of W&B's protobuf records that trackhub reads.

The SDK's own classes know only the fields of their release, so an old SDK would misread a newer run.
They also take a second to import. A test compares the numbers here with those of the installed SDK.
"""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_ITEM = {"key": (1, "string"), "nested_key": (2, "string[]"), "value_json": (16, "string")}
MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "Record": {
        "history": (2, "History"),
        "summary": (3, "Summary"),
        "output": (4, "Output"),
        "config": (5, "Config"),
        "stats": (7, "Unread"),
        "artifact": (8, "Artifact"),
        "alert": (10, "Unread"),
        "metric": (12, "Metric"),
        "output_raw": (13, "Output"),
        "run": (17, "Run"),
        "exit": (18, "Exit"),
        "use_artifact": (25, "UsedArtifact"),
        "output_logger": (27, "LoggerOutput"),
    },
    "Unread": {},
    "History": {"item": (1, "HistoryItem[]"), "step": (2, "Step")},
    "Step": {"num": (1, "int64")},
    "HistoryItem": _ITEM
    | {
        "boolean": (4, "bool"),
        "integer": (5, "sint64"),
        "number": (6, "double"),
        "text": (7, "string"),
        "json": (8, "string"),
    },
    "Summary": {"update": (1, "SummaryItem[]"), "remove": (2, "SummaryItem[]")},
    "SummaryItem": _ITEM | {"latest_from_history": (3, "bool")},
    "Config": {"update": (1, "ConfigItem[]"), "remove": (2, "ConfigItem[]")},
    "ConfigItem": _ITEM,
    "Output": {"line": (3, "string")},
    "LoggerOutput": {"line": (1, "string")},
    "Metric": {"name": (1, "string"), "glob_name": (2, "string"), "step_metric": (4, "string")},
    "Run": {
        "run_id": (1, "string"),
        "project": (3, "string"),
        "config": (4, "Config"),
        "run_group": (6, "string"),
        "job_type": (7, "string"),
        "display_name": (8, "string"),
        "notes": (9, "string"),
        "tags": (10, "string[]"),
        "sweep_id": (12, "string"),
        "host": (13, "string"),
        "start_time": (17, "Time"),
        "resumed": (18, "bool"),
        "telemetry": (19, "Telemetry"),
        "git": (21, "Git"),
    },
    "Time": {"seconds": (1, "int64"), "nanos": (2, "int32")},
    "Telemetry": {"python_version": (4, "string")},
    "Git": {"commit": (2, "string")},
    "Exit": {
        "exit_code": (1, "int32"),
        "runtime": (2, "int32"),
        "not_complete": (3, "bool"),
        "relative_time_ms": (4, "int64"),
    },
    "Artifact": {
        "type": (4, "string"),
        "name": (5, "string"),
        "digest": (6, "string"),
        "metadata": (8, "string"),
        "aliases": (11, "string[]"),
        "manifest": (12, "Manifest"),
        "client_id": (15, "string"),
    },
    "UsedArtifact": {"type": (2, "string"), "name": (3, "string")},
    "Manifest": {"contents": (4, "Member[]")},
    "Member": {"path": (1, "string"), "digest": (2, "string"), "local_path": (6, "string")},
}


def _record_class() -> Any:
    file, kinds = descriptor_pb2.FileDescriptorProto(name="run_file"), descriptor_pb2.FieldDescriptorProto
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, declared) in fields.items():
            kind = declared.removesuffix("[]")
            label = kinds.LABEL_OPTIONAL if kind == declared else kinds.LABEL_REPEATED
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
            if name == "Record":
                field.oneof_index = 0
        if name == "Record":
            message.oneof_decl.add(name="record_type")
    # These messages have no Python module, so they need a pool of their own.
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())["Record"]


Record = _record_class()
