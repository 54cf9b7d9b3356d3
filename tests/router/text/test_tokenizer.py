import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal_core.errors import ModelError, RequestError
from shoal_router.text.pretokenizers import PRE_TOKENIZERS
from shoal_router.text.tokenizer import Tokenizer
from tests.support.text import PLAIN, TEXTS, VARIANTS, digest, model_file, vocabulary, written
from tests.support.vocabularies import bpe, sentencepiece

FAMILIES = list({family: name for name, family in PRE_TOKENIZERS.items()}.values())


def build(metadata, **changes):
    metadata = metadata | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return Tokenizer(model_file({k: v for k, v in metadata.items() if v is not None}))


def assert_matches(tokenizer, record):
    assert [written(tokenizer.encode(text)) for text in TEXTS] == record["texts"]
    assert written(tokenizer.encode_parts([PLAIN])) == record["plain"]
    assert sorted(tokenizer.end_tokens) == record["ends"]
    assert digest(map(tokenizer.piece, range(tokenizer.size))) == record["pieces"]
    assert digest(map(tokenizer.spelling, range(tokenizer.size))) == record["spellings"]


@pytest.mark.parametrize("name", [*VARIANTS, *PRE_TOKENIZERS])
def test_ids_pieces_and_end_tokens_equal_llama_cpp(name, recorded):
    assert_matches(build(vocabulary(name)), recorded[name])


def test_smollm2_equals_llama_cpp(smollm2_file, recorded):
    assert_matches(Tokenizer(smollm2_file), recorded["SmolLM2"])


def test_the_recorded_texts_tell_all_families_apart(recorded):
    names = [*FAMILIES, "spm", "spm-bare"]
    assert len({tuple(recorded[name]["texts"]) for name in names}) == len(names)


def test_bos_is_added_as_the_file_says_and_never_twice():
    adds, omits = build(sentencepiece()), build(sentencepiece(), add_bos_token=False)
    assert adds.encode("fish") == adds.encode("<s>fish") == [1, *omits.encode("fish")]
    assert omits.encode("") == []


def test_a_control_token_that_is_a_whole_word_is_not_reached_from_text():
    tokenizer = build(bpe(pre="llama-bpe", control=("<s>", "STOP")))
    assert tokenizer.encode("STOP") == [1]
    assert 1 not in tokenizer.encode_parts(["STOP"])


def test_the_longest_spelling_wins():
    tokenizer = build(bpe(control=("<a>", "<a>b", "<a>bcd", "<b>")))
    assert tokenizer.encode("<a>bcd<a>b<a><b>") == [2, 1, 0, 3]


def test_a_byte_without_a_token_is_refused_not_dropped(smollm2_file):
    tokens = [
        text.replace("<0x04>", "<0x04 >") for text in sentencepiece()["tokenizer.ggml.tokens"]
    ]
    for tokenizer in (
        build(bpe(without_bytes=b"\x04")),
        build(sentencepiece(), tokens=tokens),
        Tokenizer(smollm2_file),
    ):
        with pytest.raises(RequestError, match="byte 0x04"):
            tokenizer.encode("a\x04b")


def test_half_a_surrogate_pair_is_refused():
    with pytest.raises(RequestError, match=r"U\+D83D"):
        build(bpe()).encode("a\ud83db")


@pytest.mark.parametrize("name", ["spm", *FAMILIES])
def test_a_megabyte_of_one_character_is_quick_and_loses_nothing(name):
    tokenizer = build(vocabulary(name), add_space_prefix=False)
    for character in "a <":
        text = character * 2**20 + "x"
        start = time.thread_time()
        ids = tokenizer.encode(text)
        assert time.thread_time() - start < 5  # quadratic time would be hours
        assert "".join(tokenizer.piece(token).decode() for token in ids) == text
        assert len(ids) * tokenizer.longest_piece >= len(text)


def test_threads_share_a_tokenizer(recorded):
    tokenizer = build(vocabulary("qwen2"))
    with ThreadPoolExecutor(4) as pool:
        results = list(map(written, pool.map(tokenizer.encode, TEXTS * 20)))
    assert results == recorded["qwen2"]["texts"] * 20


@pytest.mark.parametrize(
    ("make", "changes", "cause"),
    [
        (bpe, {"model": "t5"}, "tokenizer 't5' is not supported"),
        (bpe, {"model": None}, "model is missing"),
        (bpe, {"pre": "new\nfamily"}, "pre-tokenizer .* is not supported"),
        (bpe, {"tokens": []}, "vocabulary is empty"),
        (bpe, {"tokens": [1, 2]}, "not a list of str"),
        (bpe, {"tokens": ["a" * 5000]}, "5,000 characters"),
        (bpe, {"token_type": [1]}, "1 items for 461 tokens"),
        (bpe, {"merges": None}, "merges is missing"),
        (bpe, {"merges": ["ab"]}, "not a pair"),
        (bpe, {"eos_token_id": "2"}, "str, not int"),
        (sentencepiece, {"scores": ["high"]}, "not a list of float"),
        (sentencepiece, {"token_type": [6] * 502}, "malformed"),
        (sentencepiece, {"tokens": ["a"], "bos_token_id": 7}, "adds a BOS token, but has none"),
    ],
)
def test_malformed_metadata_gets_one_line(make, changes, cause):
    with pytest.raises(ModelError, match=rf"\Atest.gguf: .*{cause}.*\Z"):
        build(make(), **changes)
