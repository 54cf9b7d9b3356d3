import json
import struct

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from shoal.convert import convert
from shoal.convert.quants import QUANTS
from shoal.convert.writer import PendingTensor, write_gguf
from shoal_core.errors import ModelError
from shoal_core.modelfile import ModelFile
from tests.support import checkpoints, vocabularies
from tests.support.checkpoints import BYTE_LEVEL, HEAD_SIZE, edit


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def converted(folder, quant=None):
    convert(folder, folder.with_suffix(".gguf"), quant)
    return ModelFile.open(folder.with_suffix(".gguf"))


def vocabulary(folder):
    return {k.removeprefix("tokenizer.ggml."): v for k, v in converted(folder).metadata.items()}


@pytest.mark.parametrize("shards", [1, 3])
def test_matrices_keep_their_precision_and_vectors_become_f32(folder, shards):
    weights = checkpoints.write(folder, shards=shards)
    tensors = converted(folder).tensors
    assert len(tensors) == len(weights)
    assert {(len(t.shape), t.type) for t in tensors.values()} == {(2, Type.F16), (1, Type.F32)}
    for ours, theirs in {
        "output": "lm_head",
        "blk.1.ffn_gate": "model.layers.1.mlp.gate_proj",
        "blk.0.ffn_norm": "model.layers.0.post_attention_layernorm",
    }.items():
        assert (tensors[f"{ours}.weight"].floats() == weights[f"{theirs}.weight"]).all()


@pytest.mark.parametrize("name", ["q.weight", "k.weight", "q.bias", "k.bias"])
def test_llama_rows_that_rotate_together_become_neighbours(folder, name):
    weights = checkpoints.write(folder, attention_bias=True, mlp_bias=True)
    theirs = weights[f"model.layers.1.self_attn.{name.replace('.', '_proj.')}"]
    ours = converted(folder).tensors[f"blk.1.attn_{name}"].floats()
    for head in range(0, len(theirs), HEAD_SIZE):
        first_half, second_half = np.split(theirs[head : head + HEAD_SIZE], 2)
        assert (ours[head : head + HEAD_SIZE : 2] == first_half).all()
        assert (ours[head + 1 : head + HEAD_SIZE : 2] == second_half).all()


@pytest.mark.parametrize(("family", "own"), [("qwen2", "q.bias"), ("qwen3", "q_norm.weight")])
def test_qwen_rows_stay_in_order(folder, family, own):
    weights = checkpoints.write(folder, family)
    model = converted(folder)
    assert model.architecture == family
    assert f"blk.0.attn_{own}" in model.tensors
    ours = model.tensors["blk.0.attn_q.weight"].floats()
    assert (ours == weights["model.layers.0.self_attn.q_proj.weight"]).all()


def test_a_tied_model_has_no_output_even_if_the_checkpoint_stores_one(folder):
    stored = {"lm_head.weight": np.zeros((512, 64), np.float16)}
    checkpoints.write(folder, tie_word_embeddings=True, tensors=stored)
    assert "output.weight" not in converted(folder).tensors


@pytest.mark.parametrize("quant", QUANTS)
def test_every_quant_is_close_to_the_source(folder, quant):
    weights = checkpoints.write(folder)
    tensor = converted(folder, quant.lower()).tensors["blk.0.ffn_down.weight"]
    source = weights["model.layers.0.mlp.down_proj.weight"].astype(np.float32)
    assert tensor.type.name == quant.removesuffix("_M")
    assert np.linalg.norm(tensor.floats() - source) < 0.1 * np.linalg.norm(source)


YARN = {"factor": 4, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    "options",
    [
        {"rope_theta": 500, "rope_scaling": {"type": "yarn", **YARN}},
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500, **YARN}},
    ],
)
def test_both_spellings_of_rope_scaling_are_read(folder, options):
    checkpoints.write(folder, **options)
    expected = {
        "llama.rope.freq_base": 500,
        "llama.rope.scaling.type": "yarn",
        "llama.rope.scaling.factor": 4,
        "llama.rope.scaling.original_context_length": 512,
        "llama.context_length": 2048,
    }
    assert expected.items() <= converted(folder).metadata.items()


def test_llama3_scaling_becomes_divisors(folder):
    scaling = {"rope_type": "llama3", "factor": 32, "original_max_position_embeddings": 8192}
    checkpoints.write(folder, head_dim=64, rope_theta=500000, rope_scaling=scaling)
    expected = []  # Llama 3.2's rule, in terms of wavelengths
    for pair in range(32):
        wavelength = 2 * np.pi * 500000 ** (pair / 32)
        smooth = min(max((8192 / wavelength - 1) / 3, 0), 1)
        expected.append(1 / ((1 - smooth) / 32 + smooth))
    divisors = converted(folder).tensors["rope_freqs.weight"].floats()
    np.testing.assert_allclose(divisors, expected, rtol=1e-6)


@pytest.mark.parametrize(("window", "context"), [(None, 1024), (256, 256)])
def test_mistral_is_a_llama_as_far_as_its_window_reaches(folder, window, context):
    checkpoints.write(folder, "mistral", sliding_window=window)
    assert converted(folder).metadata["llama.context_length"] == context


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_type": "mamba"}, "cannot convert mamba"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"hidden_act": "gelu"}, "hidden_act = gelu"),
        ({"hidden_size": "wide"}, "config.json: hidden_size"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type dynamic"),
        ({"rope_scaling": {"type": "yarn", "mscale": 0.7}}, "mscale = 0.7"),
        ({"vocab_size": 100}, "vocab_size is 100"),
        ({"intermediate_size": 128}, r"gate_proj.weight is \(256, 64\), not \(128, 64\)"),
        ({"tensors": {"lm_head.weight": None}}, "lm_head.weight is missing"),
        ({"tensors": {"model.extra": np.zeros(2, "f")}}, "no place for the tensor model.extra"),
        ({"tensors": {"model.norm.weight": np.zeros(64, "i1")}}, "norm.weight is I8"),
    ],
)
def test_what_gguf_cannot_say_is_refused_by_name(folder, options, cause):
    checkpoints.write(folder, **options)
    with pytest.raises(ModelError, match=rf"^.*{cause}.*\Z"):
        converted(folder)
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["cut", "pointer", "absent"])
def test_a_damaged_file_is_named(folder, name, damage):
    checkpoints.write(folder)
    data = (folder / name).read_bytes()
    (folder / name).unlink()
    if damage != "absent":
        pointer = b"version https://git-lfs.github.com/spec/v1\n"
        (folder / name).write_bytes(data[:-9] if damage == "cut" else pointer)
    with pytest.raises(ModelError, match=rf"^.*{name}: .*\Z"):
        converted(folder)


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def chunks():
        yield np.zeros(4, np.uint8)
        raise KeyboardInterrupt

    (path := tmp_path / "m.gguf").write_text("old")
    tensor = PendingTensor("t", Type.F32, (2,), chunks())
    with pytest.raises(KeyboardInterrupt):
        write_gguf(path, {"general.architecture": "llama"}, [tensor])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_bpe_vocabulary_is_typed_and_padded_to_the_embedding(folder):
    checkpoints.write(folder)
    edit(folder / "generation_config.json", eos_token_id=[0, 2, 1])
    keys, expected = vocabulary(folder), vocabularies.bpe()
    count = len(expected["tokenizer.ggml.tokens"])
    for key in ("tokens", "token_type", "merges"):
        assert keys[key][:count] == expected[f"tokenizer.ggml.{key}"]
    assert keys["token_type"][count:] == [TokenType.UNUSED] * (512 - count)
    assert [keys[f"{role}_token_id"] for role in ("bos", "eos", "eot", "eom")] == [0, 2, 0, 1]
    assert (keys["pre"], keys["add_bos_token"]) == ("gpt-2", False)


def test_bos_is_added_if_the_post_processor_adds_it(folder):
    checkpoints.write(folder)
    template = {"type": "TemplateProcessing", "single": [{"SpecialToken": {}}, {"Sequence": {}}]}
    edit(folder / "tokenizer.json", post_processor={"processors": [BYTE_LEVEL, template]})
    assert vocabulary(folder)["add_bos_token"] is True


def split(digits):
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [step, BYTE_LEVEL | {"use_regex": False}]


@pytest.mark.parametrize(
    ("steps", "whole_words", "name"),
    [
        ([{"type": "Digits", "individual_digits": True}, BYTE_LEVEL], False, "smollm"),
        (split(r"\p{N}{1,3}"), True, "llama-bpe"),
        (split(r"\p{N}{1,3}"), False, "smaug-bpe"),
        (split(r"\p{N}"), False, "qwen2"),
        (split(r"\p{N}+"), False, None),
        ([BYTE_LEVEL | {"add_prefix_space": True}], False, None),
        ([], False, None),
    ],
)
def test_a_pre_tokenizer_is_recognised_or_refused(folder, steps, whole_words, name):
    checkpoints.write(folder)
    path = folder / "tokenizer.json"
    model = json.loads(path.read_text())["model"] | {"ignore_merges": whole_words}
    edit(path, model=model, pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    if name:
        assert vocabulary(folder)["pre"] == name
    else:
        with pytest.raises(ModelError, match="pre-tokenizer"):
            vocabulary(folder)


def test_a_sentencepiece_model_gives_its_pieces_scores_and_types(folder):
    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    def piece(text, score, kind=b""):
        return field(1, field(1, text.encode()) + b"\x15" + struct.pack("<f", score) + kind)

    checkpoints.write(folder)
    (folder / "tokenizer.json").unlink()
    pieces = piece("<unk>", 0, b"\x18\x02") + piece("<s>", 0, b"\x18\x03") + piece("▁a", -2.5)
    trainer, normalizer = field(2, b"\x18\x02"), field(3, field(1, b"identity") + b"\x18\x00")
    (folder / "tokenizer.model").write_bytes(pieces + trainer + normalizer)
    edit(folder / "added_tokens.json", **{"<|im_end|>": 3})
    keys = vocabulary(folder)
    assert keys["tokens"][:4] == ["<unk>", "<s>", "▁a", "<|im_end|>"]
    assert (keys["token_type"][:4], keys["scores"][2]) == ([2, 3, 1, 3], -2.5)
    assert (keys["model"], keys["add_space_prefix"], keys["eos_token_id"]) == ("llama", False, 3)
    (folder / "tokenizer.model").write_bytes(pieces + field(2, b"\x18\x01") + normalizer)
    with pytest.raises(ModelError, match="unigram"):
        vocabulary(folder)


def test_without_a_sentencepiece_model_scores_follow_the_merges(folder):
    checkpoints.write(folder)
    ids = {text: i for i, text in enumerate(["<unk>", "<0x0A>", "▁", "a", "▁a", "aa"])}
    model = {"vocab": ids, "merges": [["a", "a"], ["▁", "a"]], "unk_token": "<unk>"}
    edit(
        folder / "tokenizer.json",
        model=model | {"byte_fallback": True},
        added_tokens=[],
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
    )
    keys = vocabulary(folder)
    assert keys["scores"][ids["aa"]] > keys["scores"][ids["▁a"]]
    assert (keys["token_type"][:3], keys["add_space_prefix"]) == ([2, 6, 1], True)


def test_files_saved_on_windows_convert_to_the_same_bytes(folder):
    checkpoints.write(folder)
    (folder / "chat_template.jinja").write_text("{{ a }}\n{{ b }}")
    clean = converted(folder)
    assert clean.metadata["tokenizer.chat_template"] == "{{ a }}\n{{ b }}"
    expected = clean.path.read_bytes()
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert converted(folder).path.read_bytes() == expected
