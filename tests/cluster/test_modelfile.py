import pickle
import struct
import time

import gguf
import numpy as np
import pytest

from shoal_core.errors import ModelError
from shoal_core.modelfile import ModelFile

MATRIX = np.arange(128, dtype=np.float16).reshape(4, 32)


def write(path, tokens=("a", "é"), **splitting):
    writer = gguf.GGUFWriter(path, "llama", **splitting)
    writer.add_block_count(3)
    writer.add_bool("flag", True)
    writer.add_token_list(tokens)
    writer.add_token_scores([0.5] * len(tokens))
    for index in range(3):
        writer.add_tensor(f"matrix{index}", MATRIX + index)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "m.gguf")


def test_a_parsed_file_is_plain_data_that_can_be_sent(path):
    model = pickle.loads(pickle.dumps(ModelFile.open(path)))
    assert (model.architecture, model.size) == ("llama", 3 * MATRIX.nbytes)
    assert model.metadata["tokenizer.ggml.tokens"] == ["a", "é"]
    assert model.metadata["tokenizer.ggml.scores"] == [0.5, 0.5]
    np.testing.assert_array_equal(model.tensors["matrix2"].floats(), MATRIX + 2)


def test_a_read_stays_within_its_tensor(path):
    tensor = ModelFile.open(path).tensors["matrix0"]
    assert tensor.read(64, 128).tobytes() == MATRIX[1].tobytes()
    assert tensor.read(192, 9999).tobytes() == MATRIX[3].tobytes()


def test_keys_are_typed(path):
    model = ModelFile.open(path)
    assert repr(model.get("llama.block_count", float)) == "3.0"
    assert model.get("absent", int, 7) == 7
    with pytest.raises(ModelError, match=r"m\.gguf: the key absent is missing"):
        model.get("absent", int)
    with pytest.raises(ModelError, match=r"m\.gguf: the key flag is bool, not int"):
        model.get("flag", int, 7)


def test_any_part_opens_a_split_model_and_a_missing_part_is_named(tmp_path):
    write(tmp_path / "m.gguf", split_max_tensors=1)
    first, second, third = sorted(tmp_path.iterdir())
    model = ModelFile.open(second)
    assert (model.path, model.architecture) == (first, "llama")
    np.testing.assert_array_equal(model.tensors["matrix2"].floats(), MATRIX + 2)
    third.unlink()
    with pytest.raises(ModelError, match=r"m-00003-of-00003\.gguf: No such file"):
        ModelFile.open(first)
    with pytest.raises(ModelError, match="one of 3 parts"):
        ModelFile.open(first.rename(tmp_path / "renamed.gguf"))


def test_a_large_vocabulary_parses_quickly(tmp_path):
    path = write(tmp_path / "m.gguf", [f"token{i}" for i in range(262144)])
    start = time.process_time()
    assert ModelFile.open(path).metadata["tokenizer.ggml.tokens"][-1] == "token262143"
    assert time.process_time() - start < 1


def patched(data, after, skip, value):
    at = data.index(after) + len(after) + skip
    return data[:at] + value + data[at + len(value) :]


HUGE = struct.pack("<Q", 1 << 62)
DAMAGE = {
    "is empty": lambda data: b"",
    "Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "not a GGUF": lambda data: b"<!doctype html>",
    "big-endian": lambda data: patched(data, b"GGUF", 0, struct.pack(">I", 3)),
    "version 9": lambda data: patched(data, b"GGUF", 0, b"\x09"),
    "claims .* tensors": lambda data: patched(data, b"GGUF", 4, HUGE),
    "claims .* keys": lambda data: patched(data, b"GGUF", 12, HUGE),
    "claims .* items": lambda data: patched(data, b"ggml.tokens", 8, HUGE),
    "'matrix1' has the unknown type 200": lambda data: patched(data, b"matrix1", 20, b"\xc8"),
    "cut short": lambda data: data[:-1],
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_gets_one_line_with_its_name_and_the_cause(path, cause):
    path.write_bytes(DAMAGE[cause](path.read_bytes()))
    with pytest.raises(ModelError, match=rf"^m\.gguf: .*{cause}.*\Z"):
        ModelFile.open(path)


def test_a_file_cut_anywhere_is_cut_short(path):
    data = path.read_bytes()
    for length in range(4, len(data), 3):
        path.write_bytes(data[:length])
        with pytest.raises(ModelError, match="cut short"):
            ModelFile.open(path)


def test_no_damaged_header_byte_causes_a_traceback(path):
    data, header = path.read_bytes(), ModelFile.open(path).tensors["matrix0"].offset
    messages = []
    for at in range(header):
        path.write_bytes(data[:at] + b"\xff" + data[at + 1 :])
        try:
            ModelFile.open(path)
        except ModelError as error:
            messages.append(str(error))
    assert messages
    assert not any("\n" in message for message in messages)


def test_a_file_that_shrinks_after_parsing_is_reported(path):
    tensor = ModelFile.open(path).tensors["matrix2"]
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ModelError, match="cut short"):
        tensor.read()


def test_a_file_that_was_replaced_is_not_read_at_the_old_offsets(tiny, tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(tiny("llama").read_bytes())
    tensor = ModelFile.open(path).tensors["output_norm.weight"]
    path.write_bytes(tiny("llama-biases").read_bytes())
    with pytest.raises(ModelError, match=r"model\.gguf: the file has changed"):
        tensor.read()
