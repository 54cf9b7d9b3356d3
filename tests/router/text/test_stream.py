from hypothesis import given, settings
from hypothesis import strategies as st

from shoal_router.text.stream import TextStream
from shoal_router.text.tokenizer import Tokenizer
from tests.support.text import model_file
from tests.support.vocabularies import bpe, sentencepiece

TOKENIZER = Tokenizer(model_file(bpe(corpus="abab aab bba é🐟a b🐟 ab", merges=20)))
TOKENS = {TOKENIZER.piece(token): token for token in range(TOKENIZER.size)}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)

# Few enough pieces that stop strings often match: lone bytes, merged pieces and a control token.
PIECES = [p for p in TOKENS if len(p) != 1 or p in "ab é🐟".encode() + b"\xff\xed"]
replies = st.lists(st.sampled_from(PIECES), max_size=12)
stops = st.lists(st.text("ab é🐟\ufffd", min_size=1, max_size=4), max_size=3)


def run(pieces, stop=()):
    stream = TextStream(TOKENIZER, stop)
    return [*(stream.push(TOKENS[piece]) for piece in pieces), stream.finish()], stream.stopped


@seeded
@given(replies)
def test_the_joined_stream_is_the_whole_reply(pieces):
    sent, stopped = run(pieces)
    assert ("".join(sent), stopped) == (b"".join(pieces).decode(errors="replace"), False)


@seeded
@given(replies, stops)
def test_nothing_leaks_past_a_stop_string_and_nothing_before_it_is_lost(pieces, stop):
    sent, stopped = run(pieces, stop)
    whole = b"".join(pieces).decode(errors="replace")
    text = "".join(sent)
    assert whole.startswith(text)
    assert not any(each in text for each in stop)
    assert stopped == any(each in whole for each in stop)
    assert whole[len(text) :].startswith(tuple(stop)) if stopped else text == whole


@seeded
@given(st.text("ab ", max_size=20), stops)
def test_only_the_beginning_of_a_stop_string_is_held_back(text, stop):
    stream, seen, sent = TextStream(TOKENIZER, stop), "", ""
    for token in TOKENIZER.encode(text):
        seen += TOKENIZER.piece(token).decode()
        sent += stream.push(token)
        held = seen.removeprefix(sent)
        assert stream.stopped or not held or any(each.startswith(held) for each in stop)


def test_a_character_waits_for_its_last_byte():
    pieces = [bytes([byte]) for byte in "🐟".encode()]
    assert run(pieces)[0] == ["", "", "", "🐟", ""]
    assert run(pieces[:3])[0] == ["", "", "", "\ufffd"]


def test_a_stop_string_may_start_and_end_inside_tokens():
    assert run([b"ab", b"ab", b"a"], ["ba"]) == (["a", "", "", ""], True)


def test_of_two_stop_strings_in_one_token_the_earlier_cuts():
    assert run([b" ", b"ab"], ["b", " ab"]) == (["", "", ""], True)


def test_a_near_match_at_the_end_is_released():
    assert run([b"b", b"ab"], ["abc", ""]) == (["b", "", "ab"], False)


def test_sentencepiece_keeps_a_replys_leading_space():
    metadata = sentencepiece()
    stream = TextStream(Tokenizer(model_file(metadata)), [])
    assert stream.push(metadata["tokenizer.ggml.tokens"].index("▁fish")) == " fish"
