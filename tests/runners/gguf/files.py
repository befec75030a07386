"""The files that record.py had llama.cpp write, and changed copies of them."""

import lzma
from pathlib import Path

import gguf

RECORDED = Path(__file__).parent / "recorded"


def unpack(name, folder):
    (folder / name).write_bytes(lzma.decompress((RECORDED / f"{name}.xz").read_bytes()))
    return folder / name


def write_gguf(path, values, tensors=()):
    writer = gguf.GGUFWriter(path, values["general.architecture"])
    for key, value in values.items():
        if key.endswith("_token_id"):
            writer.add_uint32(key, value)
        elif not key.startswith(("GGUF.", "general.architecture")) and value not in (None, []):
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, data, kind in tensors:
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def rewritten(file, values=(), change=lambda *tensor: tensor):
    reader = gguf.GGUFReader(file)
    own = {name: field.contents() for name, field in reader.fields.items()}
    tensors = [change(each.name, each.data, each.tensor_type) for each in reader.tensors]
    return write_gguf(file.with_stem("rewritten"), own | dict(values), tensors)
